"""Runs the contenders of one model and precision class: in turns for speed, and one at a time for quality."""

import random
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .checkouts import THIS_CHECKOUT
from .contenders import CALIBRATED, REFERENCE, Contender
from .environments import EngineError
from .models import Model
from .plan import QUALITY, Cell
from .quality import QualityJudge
from .results import Comparison, Row, Timing
from .worker import Worker
from .workloads import WORKLOADS, Workload

# A peer is not timed again once its best repeat is both this long and this far behind the best peer.
SLOW_SECONDS = 3.0
FAR_BEHIND = 1.5
# A large model's prompt takes seconds: a short one warms it up, and one turn of a long one is steady enough.
LARGE_WARM_UP_TOKENS = 64

START = time.monotonic()


@dataclass(frozen=True)
class Settings:
    threads: int
    repeats: int
    repeat_slow_peers: bool
    exports: Path
    calibrated_exports: Path


def time_speeds(cell: Cell, settings: Settings) -> Comparison:
    """All its contenders are in memory together."""
    comparison = Comparison(cell.model.name, cell.precision, [])
    with ExitStack() as stack:
        entrants = []
        for contender, measurements in cell.entries:
            if not measurements - {QUALITY}:
                continue
            comparison.rows.append(row := _empty_row(contender, cell.model))
            if not row.unsupported:
                _progress(comparison, f"loading {row.label}")
                with _recording_failure(row):
                    worker = stack.enter_context(closing(_start(contender, cell.model, settings)))
                    entrants.append((row, worker, measurements))
        for workload in WORKLOADS.values():
            runners = [(row, worker) for row, worker, measurements in entrants if workload.name in measurements]
            _time_in_turns(comparison, runners, workload, cell.model, settings)
            for row, worker in runners:
                if not row.error:
                    with _recording_failure(row):
                        _record_memory(row, worker, workload)
    return comparison


def score_quality(cell: Cell, settings: Settings) -> Iterator[Comparison]:
    """Yields each row as it is scored. Nothing is timed, so the machine may be busy."""
    for contender in (each for each, measurements in cell.entries if QUALITY in measurements):
        row = _empty_row(contender, cell.model)
        comparison = Comparison(cell.model.name, cell.precision, [row])
        _progress(comparison, f"scoring {row.label}")
        with _recording_failure(row):
            judge = QualityJudge(cell.model, settings.threads)
            if contender is REFERENCE:
                row.kl, row.perplexity = judge.judge_reference()
            else:
                with closing(_start(contender, cell.model, settings)) as worker:
                    row.details = worker.call("describe")
                    row.kl, row.perplexity = judge.judge(worker)
            _progress(comparison, f"{row.label} has a KL of {row.kl:.4f}")
        yield comparison


def _empty_row(contender: Contender, model: Model) -> Row:
    engine, is_baseline = contender.engine, contender.baseline is not None
    return Row(
        contender.label,
        engine.name,
        contender.weights,
        is_ours=engine.is_ours and not is_baseline,
        is_baseline=is_baseline,
        unsupported=engine.unsupported.get(model.name),
    )


def _start(contender: Contender, model: Model, settings: Settings) -> Worker:
    exports = settings.calibrated_exports if contender.engine is CALIBRATED else settings.exports
    return Worker(contender, contender.prepare(model, exports), settings.threads, contender.baseline or THIS_CHECKOUT)


def _time_in_turns(
    comparison: Comparison, entrants: Sequence[tuple[Row, Worker]], workload: Workload, model: Model, settings: Settings
) -> None:
    """A machine's speed drifts, so each repeat visits every engine, with the same prompts."""
    rng = random.Random(workload.name)
    repeats = settings.repeats * (1 if model.is_large else workload.turns)
    warm_up = workload.warm_up(LARGE_WARM_UP_TOKENS) if model.is_large else workload.warm_up()
    for repeat in range(repeats + 1):
        work = workload if repeat else warm_up
        prompts = work.draw_prompts(rng)
        for row, worker in rng.sample(entrants, len(entrants)):  # nobody always goes first
            if row.error or (not settings.repeat_slow_peers and _is_outclassed(comparison, row, workload)):
                continue
            with _recording_failure(row):
                seconds = worker.call("time_generation", prompts=prompts, new_tokens=work.new_tokens)
                if repeat:
                    speed = workload.counted_tokens / seconds
                    row.timings.setdefault(workload.name, Timing([])).samples.append(speed)
                    turn = f"{workload.name} {repeat}/{repeats}"
                    _progress(comparison, f"{turn}  {row.label:<28}{speed:8.1f} tokens/s")


def _record_memory(row: Row, worker: Worker, workload: Workload) -> None:
    timing = row.timings[workload.name]
    timing.peak_memory, row.details = worker.call("peak_memory"), worker.call("describe")
    if not row.is_peer:
        timing.held_memory = row.details["weight_bytes"] + row.details["cache_bytes_used"]


def _is_outclassed(comparison: Comparison, row: Row, workload: Workload) -> bool:
    timing, best_peer = row.timings.get(workload.name), comparison.best_peer_speed(workload.name)
    if not row.is_peer or not timing or not best_peer:
        return False
    best = max(timing.samples)
    return workload.counted_tokens / best > SLOW_SECONDS and best * FAR_BEHIND < best_peer


@contextmanager
def _recording_failure(row: Row) -> Iterator[None]:
    """One engine's failure goes into the report, and the others carry on."""
    try:
        yield
    except EngineError as error:
        row.error = str(error)
        print(f"{row.label} failed with {error}", file=sys.stderr)


def _progress(comparison: Comparison, message: str) -> None:
    print(f"{time.monotonic() - START:5.0f} s  {comparison.model} {comparison.precision}: {message}", file=sys.stderr)
