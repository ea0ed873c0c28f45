"""Times a workload's contenders in turns."""

import random
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from .contenders import Contender
from .models import HasCheckpoint
from .worker import Worker

FAR_BEHIND = 2  # a peer that another outruns by this factor is not timed again


class Course(HasCheckpoint, Protocol):
    """What a race needs of a workload."""

    @property
    def inputs(self) -> int:
        """How many a run gets through."""

    def warm_up(self, worker: Worker) -> None: ...

    def run(self, worker: Worker) -> tuple[float, Any]:
        """The seconds, and the outputs."""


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


def race(workload: Course, entrants: Sequence[Entrant], threads: int, repeats: int, exports: Path) -> None:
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
                entrant.speeds.append(workload.inputs / seconds)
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


def peer_versions(entrants: Sequence[Entrant]) -> str:
    peers = (each for each in entrants if not each.contender.engine.is_ours)
    return ", ".join(dict.fromkeys(f"{each.contender.engine.name} {each.details['version']}" for each in peers))


def shared_start(tokens: Sequence[int], reference: Sequence[int]) -> int:
    """How many of the reference's tokens come before the first difference."""
    return next((place for place, token in enumerate(reference) if tokens[place] != token), len(reference))
