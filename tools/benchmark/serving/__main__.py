"""The command line."""

import sys
from dataclasses import replace
from enum import Enum
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

import typer

from ..checkouts import THIS_CHECKOUT, find_checkout
from ..environments import EngineError
from ..measuring import AGAINST, Repeats, TableFile, Threads, publish
from ..models import MODELS
from ..workloads import RAGGED_LENGTHS, WORKLOADS
from .mixed import measure_mixed_load
from .throughput import measure_throughput


class Part(str, Enum):
    THROUGHPUT = "throughput"
    MIXED = "mixed"
    SOAK = "soak"


def main(
    only: Annotated[Part | None, typer.Option(help="Run one of the three parts.")] = None,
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
    against: Annotated[str | None, AGAINST] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Of the mixed load, for each server.")] = 6,
    round_seconds: Annotated[float, typer.Option(min=1, help="How long requests arrive in each round.")] = 30,
) -> None:
    """Time `paddle-infer serve` against `Engine.generate` and under a mixed load, then soak it.

    The soak sends good, bad and abandoned requests. The exit status is 1 if one of its checks is not met.
    """
    parts = [only] if only else list(Part)
    if against and Part.MIXED not in parts:
        raise typer.BadParameter("only the mixed load is run against another commit", param_hint="--against")
    checkpoint = checkpoint or MODELS["smollm2"].checkpoint()
    sections, is_sound = [], True
    try:
        THIS_CHECKOUT.require_ops()
        checkouts = [THIS_CHECKOUT, find_checkout(against)] if against else [THIS_CHECKOUT]
        if Part.THROUGHPUT in parts:
            workload = replace(WORKLOADS["batch"], prompt_lengths=tuple(islice(cycle(RAGGED_LENGTHS), clients)))
            sections += measure_throughput(checkpoint, workload, repeats, threads)
        if Part.MIXED in parts:
            sections += measure_mixed_load(checkpoint, checkouts, rounds, round_seconds, threads)
        if Part.SOAK in parts:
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
