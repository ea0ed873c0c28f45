"""The command line."""

import sys
from dataclasses import replace
from enum import Enum
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

import typer

from ..environments import EngineError
from ..measuring import Repeats, TableFile, Threads, publish
from ..models import MODELS
from ..workloads import RAGGED_LENGTHS, WORKLOADS
from .throughput import measure_throughput


class Part(str, Enum):
    THROUGHPUT = "throughput"
    SOAK = "soak"


def main(
    only: Annotated[Part | None, typer.Option(help="Run one of the two parts.")] = None,
    clients: Annotated[int, typer.Option(min=1, max=256, help="Clients at once.")] = len(RAGGED_LENGTHS),
    requests: Annotated[int, typer.Option(min=50, help="For the soak. With fewer, memory may not settle.")] = 2000,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            resolve_path=True,
            help="In place of SmolLM2: a folder with a chat template, 2,048 positions and 49,000 tokens or more.",
        ),
    ] = None,
    repeats: Repeats = 5,
    threads: Threads = 2,
    output: TableFile = Path("build/benchmark/serving.md"),
) -> None:
    """Time `paddle-infer serve` against `Engine.generate`, then soak it in good, bad and abandoned requests.

    The exit status is 1 if a check of the soak is not met.
    """
    checkpoint = checkpoint or MODELS["smollm2"].checkpoint()
    sections, is_sound = [], True
    try:
        if only is not Part.SOAK:
            workload = replace(WORKLOADS["batch"], prompt_lengths=tuple(islice(cycle(RAGGED_LENGTHS), clients)))
            sections += measure_throughput(checkpoint, workload, repeats, threads)
        if only is not Part.THROUGHPUT:
            from .soak import soak  # It imports Paddle, which the timed client does without.

            findings, is_sound = soak(checkpoint, requests, clients, threads)
            sections += findings
    except EngineError as error:
        print(f"The benchmark could not be set up: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    finally:
        if sections:  # A soak that breaks off does not lose the timings.
            publish(output, *sections)
    if not is_sound:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
