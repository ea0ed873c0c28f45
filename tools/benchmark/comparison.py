"""Runs the contenders of one model and precision class in turns."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .contenders import Contender
from .environments import EngineError
from .limits import limit_tokens_per_second
from .models import Model
from .quality import QualityJudge
from .results import Comparison, Machine, Row
from .storage import scratch_folder
from .worker import Worker
from .workloads import Workload

# A peer is not timed again once its best repeat is both this long and this far behind the best peer.
SLOW_SECONDS = 3.0
FAR_BEHIND = 1.5


@dataclass(frozen=True)
class Settings:
    machine: Machine
    workloads: Sequence[Workload]
    repeats: int
    repeat_slow_peers: bool


def compare(
    model: Model,
    precision: str,
    contenders: Sequence[Contender],
    settings: Settings,
    judge: QualityJudge | None,
) -> Comparison:
    workloads = [workload for workload in settings.workloads if workload.name in model.workloads]
    limits = {
        workload.name: limit_tokens_per_second(settings.machine, model.shape, precision, workload)
        for workload in workloads
    }
    rows = [
        Row(
            each.label,
            each.engine.name,
            each.engine.is_ours,
            unsupported=each.engine.unsupported.get(model.name),
        )
        for each in contenders
    ]
    comparison = Comparison(model.name, precision, limits, rows)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(scratch_folder()))
        entrants = []
        for contender, row in zip(contenders, rows, strict=True):
            if row.unsupported:
                continue
            _progress(comparison, f"loading {row.label}")
            with _recording_failure(row):
                worker = Worker(contender, contender.prepare(model, scratch), settings.machine.threads)
                entrants.append((row, stack.enter_context(closing(worker))))
        for workload in workloads:
            _time_in_turns(comparison, entrants, workload, settings)
        for row, worker in entrants:
            if row.error:
                continue
            with _recording_failure(row):
                # Before the quality pass, whose logits alone take 200 MB.
                row.peak_memory = worker.call("peak_memory") if workloads else None
                row.details = worker.call("describe")
                if judge:
                    _progress(comparison, f"scoring {row.label}")
                    row.kl, row.perplexity = judge.judge(worker)
            worker.close()
    return comparison


def _time_in_turns(
    comparison: Comparison, entrants: list[tuple[Row, Worker]], workload: Workload, settings: Settings
) -> None:
    """A machine's speed drifts, so each repeat visits every engine, with the same prompts."""
    rng = random.Random(workload.name)
    repeats = settings.repeats * workload.turns
    for repeat in range(repeats + 1):
        work = workload if repeat else workload.warm_up()
        prompts = work.draw_prompts(rng)
        for row, worker in rng.sample(entrants, len(entrants)):  # nobody always goes first
            if row.error or (not settings.repeat_slow_peers and _is_outclassed(comparison, row, workload)):
                continue
            with _recording_failure(row):
                seconds = worker.call("time_generation", prompts=prompts, new_tokens=work.new_tokens)
                if repeat:
                    speed = workload.counted_tokens / seconds
                    row.samples.setdefault(workload.name, []).append(speed)
                    turn = f"{workload.name} {repeat}/{repeats}"
                    _progress(comparison, f"{turn}  {row.label:<26}{speed:8.1f} tokens/s")


def _is_outclassed(comparison: Comparison, row: Row, workload: Workload) -> bool:
    samples, best_peer = row.samples.get(workload.name), comparison.best_peer_speed(workload.name)
    if row.is_ours or not samples or not best_peer:
        return False
    return workload.counted_tokens / max(samples) > SLOW_SECONDS and max(samples) * FAR_BEHIND < best_peer


@contextmanager
def _recording_failure(row: Row) -> Iterator[None]:
    """One engine's failure goes into the report, and the others carry on."""
    try:
        yield
    except EngineError as error:
        row.error = str(error)
        print(f"{row.label} failed with {error}", file=sys.stderr)


def _progress(comparison: Comparison, message: str) -> None:
    print(f"{comparison.model} {comparison.precision}: {message}", file=sys.stderr)
