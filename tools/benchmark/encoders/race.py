"""Times a workload's contenders in turns, and writes their table."""

import random
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..contenders import Contender
from ..measuring import format_speed, markdown_table, yes_or_no
from ..worker import Worker
from .workloads import Workload

TARGET = 1.3
FAR_BEHIND = 2  # a peer that another outruns by this factor is not timed again


@dataclass
class Entrant:
    precision: str
    contender: Contender
    speeds: list[float] = field(default_factory=list)
    outputs: Any = None
    details: dict[str, Any] = field(default_factory=dict)
    peak_memory: int = 0

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)


def race(workload: Workload, entrants: Sequence[Entrant], threads: int, repeats: int, exports: Path) -> None:
    """Fills in the entrants. All are in memory together, and nobody always goes first."""
    rng = random.Random(0)
    with ExitStack() as stack:
        runners = []
        for entrant in entrants:
            path = entrant.contender.prepare(workload, exports)
            worker = stack.enter_context(closing(Worker(entrant.contender, path, threads)))
            workload.warm_up(worker)
            runners.append((entrant, worker))
        for repeat in range(1, repeats + 1):
            for entrant, worker in rng.sample(runners, len(runners)):
                if repeat > 1 and _is_outclassed(entrant, entrants):
                    continue
                seconds, entrant.outputs = workload.run(worker)
                entrant.speeds.append(len(workload.lengths) / seconds)
                print(f"{repeat}/{repeats}  {entrant.contender.label:<32}{seconds:6.2f} s", file=sys.stderr)
        for entrant, worker in runners:
            entrant.details, entrant.peak_memory = worker.call("describe"), worker.call("peak_memory")


def fastest_rival(entrant: Entrant, entrants: Sequence[Entrant]) -> Entrant:
    """Of the peers in its class or a wider one, as nobody would give up precision to be slower."""
    classes = list(dict.fromkeys(each.precision for each in entrants))
    allowed = classes[: classes.index(entrant.precision) + 1]
    peers = (each for each in entrants if each.precision in allowed and not each.contender.engine.is_ours)
    return max(peers, key=lambda each: each.speed)


def _is_outclassed(entrant: Entrant, entrants: Sequence[Entrant]) -> bool:
    is_peer = not entrant.contender.engine.is_ours
    return is_peer and max(entrant.speeds) * FAR_BEHIND < fastest_rival(entrant, entrants).speed


def render(workload: Workload, entrants: Sequence[Entrant]) -> str:
    headings = ("Engine", workload.unit, "Range", "To the fastest peer", f"At least {TARGET}")
    rows = []
    for entrant in entrants:
        is_ours, label = entrant.contender.engine.is_ours, entrant.contender.label
        ratio = entrant.speed / fastest_rival(entrant, entrants).speed
        extremes = min(entrant.speeds), max(entrant.speeds)
        rows.append(
            [
                f"**{label}**" if is_ours else label,
                format_speed(entrant.speed),
                " to ".join(map(format_speed, extremes)) if len(entrant.speeds) > 1 else "One run",
                f"{ratio:.2f}",
                yes_or_no(ratio >= TARGET) if is_ours else "",
                *workload.quality_cells(entrant.outputs, entrants[0].outputs),
                f"{entrant.peak_memory / 1e6:,.0f}",
            ]
        )
    table = markdown_table((*headings, *workload.quality_headings, "Peak memory (MB)"), rows, text_columns=(0, 4))
    products = [
        f"{each.contender.label}: {each.details['products']}" for each in entrants if "products" in each.details
    ]
    peers = (each for each in entrants if not each.contender.engine.is_ours)
    versions = dict.fromkeys(f"{each.contender.engine.name} {each.details['version']}" for each in peers)
    notes = f"Arithmetic, as each reports it: {'; '.join(products)}. Versions: {', '.join(versions)}."
    return "\n\n".join([workload.describe(), table, notes])
