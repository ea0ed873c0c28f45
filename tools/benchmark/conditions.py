"""Start-up, large jobs, a busy machine and an idle one: `python -m tools.benchmark.conditions`."""

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from .contenders import EXPORTED, Contender, contender_of
from .limits import limit_tokens_per_second
from .machine import measure_machine
from .measuring import TableFile, Threads, markdown_table, publish
from .models import MODELS
from .results import Machine
from .storage import scratch_folder
from .worker import Worker
from .workloads import RAGGED_LENGTHS, WORKLOADS, Workload

MODEL = MODELS["smollm2"]
LARGE_JOBS = (
    (WORKLOADS["prefill"], Workload("5,120-token prompt", (5120,), 1, counts_prompt=True)),
    (WORKLOADS["batch"], Workload("320-prompt batch", RAGGED_LENGTHS * 10, 48)),
)
FIRST_TOKEN = """
import sys, time, paddle
start = time.perf_counter()
from paddle_infer import Engine, SamplingParams
engine = Engine.from_pretrained(sys.argv[1], threads=int(sys.argv[2]), device="cpu")
engine.generate("Once upon", SamplingParams(max_new_tokens=1))
print(time.perf_counter() - start)
"""
IDLE_SECONDS = 2

Findings = Iterator[tuple[str, str]]


def _speed(worker: Worker, workload: Workload) -> float:
    prompts = workload.draw_prompts(random.Random())
    return workload.counted_tokens / worker.call("time_generation", prompts=prompts, new_tokens=workload.new_tokens)


def _first_token(export: Path, threads: int, repeats: int) -> Findings:
    command = [sys.executable, "-c", FIRST_TOKEN, str(export), str(threads)]
    runs = [float(subprocess.run(command, capture_output=True, check=True).stdout) for _ in range(repeats)]
    yield "First token after `import paddle`", f"{statistics.median(runs):.2f} s"


@contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _shared_machine(worker: Worker, repeats: int) -> Findings:
    shares = []
    for _ in range(repeats):
        alone = _speed(worker, WORKLOADS["decode"])
        with _busy_process():
            shares.append(_speed(worker, WORKLOADS["decode"]) / alone)
    yield "Decode beside a busy process, share of its speed alone", f"{statistics.median(shares):.0%}"
    yield f"Processor time while idle for {IDLE_SECONDS} s", f"{worker.call('idle', seconds=IDLE_SECONDS) * 1e3:.1f} ms"


def _large_jobs(worker: Worker, machine: Machine, precision: str) -> Findings:
    def share_of_limit(workload: Workload) -> float:
        return _speed(worker, workload) / limit_tokens_per_second(machine, MODEL.shape, precision, workload)

    for usual, large in LARGE_JOBS:
        _speed(worker, large)  # The first run pays for the cache's fresh pages.
        before, share, after = share_of_limit(usual), share_of_limit(large), share_of_limit(usual)
        yield (
            f"{large.name}: share of its limit (of the {usual.name} workload's)",
            (f"{share:.0%} ({(before + after) / 2:.0%})"),
        )
        info = worker.call("describe")
        rest = worker.call("peak_memory") - info["weight_bytes"] - info["cache_bytes_used"]
        yield f"{large.name}: peak memory besides weights and cache", f"{rest / 1e6:.0f} MB"


def _measure(contender: Contender, precision: str, machine: Machine, repeats: int) -> Findings:
    with scratch_folder() as scratch:
        export = contender.prepare(MODEL, Path(scratch))
        yield from _first_token(export, machine.threads, repeats)
        with closing(Worker(contender, export, machine.threads)) as worker:
            _speed(worker, WORKLOADS["decode"].warm_up())
            yield from _shared_machine(worker, repeats)
            yield from _large_jobs(worker, machine, precision)


def main(
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each short measurement.")] = 3,
    threads: Threads = 2,
    output: TableFile = Path("build/benchmark/conditions.md"),
) -> None:
    """Measure an exported SmolLM2 at start-up, on large jobs, beside a busy process and while idle."""
    machine = measure_machine(threads)
    rows: dict[str, list[str]] = {}
    precisions = ("16-bit", "int8")
    for precision in precisions:
        start = time.monotonic()
        exported = contender_of(EXPORTED, precision)
        for name, value in _measure(exported, precision, machine, repeats):
            rows.setdefault(name, []).append(value)
        print(f"{precision}: measured in {time.monotonic() - start:.0f} s", file=sys.stderr)
    publish(output, markdown_table(["", *precisions], ([name, *values] for name, values in rows.items())))


if __name__ == "__main__":
    typer.run(main)
