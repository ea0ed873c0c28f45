"""Offline speed and peak memory beside another commit's: `python -m tools.benchmark.regression --against COMMIT`."""

import random
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from enum import Enum
from itertools import count, zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer

from .checkouts import THIS_CHECKOUT, Checkout, find_checkout
from .contenders import DYNAMIC, contender_of
from .environments import EngineError
from .measuring import AGAINST, TableFile, Threads, alternating, markdown_table, percentile, publish, yes_or_no
from .models import MODELS, PRECISIONS
from .worker import Worker
from .workloads import BATCH_JOB, WORKLOADS, Workload

TOLERANCE = 0.03
# Short beside the machine's drift, and long beside the cost of refilling the processor's caches.
SLICE_SECONDS = 0.25
TIME_SHARES = {WORKLOADS["prefill"]: 0.12, WORKLOADS["decode"]: 0.13, WORKLOADS["batch"]: 0.3, BATCH_JOB: 0.45}

WorkloadName = Enum("WorkloadName", {workload.name: workload.name for workload in TIME_SHARES})
Precision = Enum("Precision", {name: name for name in PRECISIONS})


@dataclass
class Measurement:
    """Of one checkout on one workload."""

    seconds: list[float] = field(default_factory=list)  # of each round
    peak_memory: int = 0
    cache_bytes: int = 0


def _time_round(workers: Sequence[Worker], **arguments: Any) -> list[float]:
    """The seconds that each worker ran to do the same generation, while they took turns."""
    runs = [worker.call_in_slices(SLICE_SECONDS, "time_generation", **arguments) for worker in workers]
    return [sum(slices) for slices in zip(*zip_longest(*runs, fillvalue=0.0), strict=True)]


def _measure(
    checkouts: Sequence[Checkout], workload: Workload, precision: str, threads: int, seconds: float
) -> list[Measurement]:
    """Each workload gets new processes, so that the peak memory is its own."""
    contender, checkpoint = contender_of(DYNAMIC, precision), MODELS["smollm2"].checkpoint()
    rng, warm_up = random.Random(workload.name), workload.warm_up()
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(contender, checkpoint, threads, each))) for each in checkouts]
        measurements = {worker: Measurement() for worker in workers}
        _time_round(workers, prompts=warm_up.draw_prompts(rng), new_tokens=warm_up.new_tokens)
        for number in count():
            order = alternating(workers, number)
            times = _time_round(order, prompts=workload.draw_prompts(rng), new_tokens=workload.new_tokens)
            for worker, taken in zip(order, times, strict=True):
                measurements[worker].seconds.append(taken)
            progress = " and ".join(f"{each.seconds[-1]:.3f} s" for each in measurements.values())
            print(f"{workload.name}, round {number + 1}: {progress}", file=sys.stderr)
            seconds -= sum(times)
            if seconds < sum(times):
                break
        for worker, measurement in measurements.items():
            measurement.peak_memory = worker.call("peak_memory")
            measurement.cache_bytes = worker.call("describe")["cache_bytes_used"]
    return list(measurements.values())


def speed_row(workload: Workload, ours: Measurement, other: Measurement) -> list[str]:
    ratios = [theirs / own for own, theirs in zip(ours.seconds, other.seconds, strict=True)]
    speeds = (f"{workload.counted_tokens / statistics.median(each.seconds):,.1f}" for each in (ours, other))
    spreads = (f"{percentile(ratios, edge):.3f} to {percentile(ratios, 100 - edge):.3f}" for edge in (25, 0))
    ratio = statistics.median(ratios)
    return [workload.name, str(len(ratios)), *speeds, f"{ratio:.3f}", *spreads, yes_or_no(ratio >= 1 - TOLERANCE)]


def memory_row(workload: Workload, ours: Measurement, other: Measurement) -> list[str]:
    sizes = (f"{each.peak_memory / 1e6:,.0f} ({each.cache_bytes / 1e6:,.0f})" for each in (ours, other))
    ratio = ours.peak_memory / other.peak_memory
    return [workload.name, *sizes, f"{ratio:.3f}", yes_or_no(ratio <= 1 + TOLERANCE)]


def _report(results: list[tuple[Workload, Measurement, Measurement]], labels: Sequence[str]) -> list[str]:
    verdict = f"Within {TOLERANCE:.0%}"
    speed_headings = ("Workload", "Rounds", *labels, "Ratio", "Quartiles", "Range", verdict)
    return [
        "Median tokens/s, and the median and spread of the rounds' ratios. Above 1, this checkout is faster.",
        markdown_table(speed_headings, (speed_row(*each) for each in results), (0, -1)),
        "Peak memory in MB, loading included. In brackets, the part of the cache that was written to.",
        markdown_table(("Workload", *labels, "Ratio", verdict), (memory_row(*each) for each in results), (0, -1)),
    ]


def main(
    against: Annotated[str, AGAINST],
    only: Annotated[list[WorkloadName] | None, typer.Option(help="A workload to run. May be repeated.")] = None,
    seconds: Annotated[
        float, typer.Option(min=0, help="Time for all rounds together, without loading. A workload gets at least one.")
    ] = 280,
    precision: Annotated[Precision, typer.Option(help="Of SmolLM2's weights.")] = Precision["int8"],
    threads: Threads = 2,
    output: TableFile = Path("build/benchmark/regression.md"),
) -> None:
    """Compare the speed and peak memory of `Engine.generate` with another commit's."""
    shares = {each: share for each, share in TIME_SHARES.items() if not only or WorkloadName[each.name] in only}
    results = []
    try:
        THIS_CHECKOUT.require_ops()
        checkouts = (THIS_CHECKOUT, find_checkout(against))
        for workload, share in shares.items():
            allowed = seconds * share / sum(shares.values())
            results.append((workload, *_measure(checkouts, workload, precision.value, threads, allowed)))
    except EngineError as error:
        print(f"The benchmark failed: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    finally:
        if results:  # An interrupted run keeps what it finished.
            setting = f"SmolLM2, {precision.value}. Threads: {threads}."
            publish(output, setting, *_report(results, [each.label for each in checkouts]))


if __name__ == "__main__":
    typer.run(main)
