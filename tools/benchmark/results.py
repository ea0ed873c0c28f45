"""What was measured, as stored in results.json. Several runs add up to one set."""

import fcntl
import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any


class ResultsError(Exception):
    """Stored results cannot be read, or cannot take a run's."""


@dataclass(frozen=True)
class Machine:
    processor: str
    threads: int
    bandwidth: float  # bytes a second
    float32: float  # operations a second, a multiply-add counting as two
    bfloat16: float  # 0 where the processor has no such instruction
    int8: float
    int4: float

    def best_with(self, other: "Machine") -> "Machine":
        """Noise only lowers a peak, so the highest of two probes is the truer."""
        if (self.processor, self.threads) != (other.processor, other.threads):
            raise ResultsError(
                f"the stored speeds are from {self.threads} threads of {self.processor}; choose another --output"
            )
        peaks = {name: peak for name, peak in asdict(other).items() if name not in ("processor", "threads")}
        return replace(self, **{name: max(peak, getattr(self, name)) for name, peak in peaks.items()})


@dataclass
class Timing:
    """One contender on one workload."""

    samples: list[float]  # tokens/s of each repeat
    peak_memory: int = 0  # bytes, from loading to the end of this workload
    held_memory: int | None = None  # our weights and the cache in use, by then


@dataclass
class Row:
    """One contender on one model."""

    label: str
    engine: str
    weights: str
    is_ours: bool = False
    is_baseline: bool = False  # another commit of this project: neither judged, nor a peer
    timings: dict[str, Timing] = field(default_factory=dict)  # by workload
    kl: float | None = None
    perplexity: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    unsupported: str | None = None  # why it was not tried
    error: str | None = None  # why it stopped

    @property
    def is_peer(self) -> bool:
        return not (self.is_ours or self.is_baseline)

    def speed(self, workload: str) -> float | None:
        timing = self.timings.get(workload)
        return statistics.median(timing.samples) if timing else None

    def update(self, newer: "Row") -> None:
        self.timings |= newer.timings
        self.details = newer.details or self.details
        self.unsupported, self.error = newer.unsupported, newer.error
        if newer.kl is not None:
            self.kl, self.perplexity = newer.kl, newer.perplexity


@dataclass
class Comparison:
    """One model in one precision class."""

    model: str
    precision: str
    rows: list[Row]

    @property
    def workloads(self) -> set[str]:
        return {workload for row in self.rows for workload in row.timings}

    def best_peer_speed(self, workload: str) -> float | None:
        return max(filter(None, (row.speed(workload) for row in self.rows if row.is_peer)), default=None)

    def update(self, newer: "Comparison") -> None:
        """Speeds compare only within the same turns, so a workload that was timed again loses all its old ones."""
        rows, timed_again = {row.label: row for row in self.rows}, newer.workloads
        for row in self.rows:
            row.timings = {name: timing for name, timing in row.timings.items() if name not in timed_again}
        for row in newer.rows:
            rows.setdefault(row.label, row).update(row)
        self.rows = list(rows.values())


@dataclass
class Results:
    machine: Machine | None = None  # None until something is timed
    comparisons: list[Comparison] = field(default_factory=list)

    def add_probe(self, machine: Machine) -> None:
        self.machine = self.machine.best_with(machine) if self.machine else machine

    def add(self, newer: Comparison) -> None:
        for comparison in self.comparisons:
            if (comparison.model, comparison.precision) == (newer.model, newer.precision):
                comparison.update(newer)
                return
        self.comparisons.append(newer)

    @classmethod
    @contextmanager
    def editing(cls, path: Path) -> Iterator["Results"]:
        """Loads the file and saves it whole, under a lock, as runs for quality may go side by side."""
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield (results := cls.load(path))
            draft = path.with_suffix(".partial")
            draft.write_text(json.dumps(asdict(results), indent=1) + "\n")
            draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        """An empty set, if there is no such file."""
        if not path.exists():
            return cls()
        try:
            stored = json.loads(path.read_text())
            comparisons = [
                Comparison(**{**each, "rows": list(map(_read_row, each["rows"]))}) for each in stored["comparisons"]
            ]
            return cls(stored["machine"] and Machine(**stored["machine"]), comparisons)
        except (KeyError, TypeError, ValueError) as error:
            raise ResultsError(
                f"{path} is damaged or from an older benchmark ({error!r}); remove it, or choose another --output"
            ) from None


def _read_row(stored: dict[str, Any]) -> Row:
    return Row(**{**stored, "timings": {name: Timing(**each) for name, each in stored["timings"].items()}})
