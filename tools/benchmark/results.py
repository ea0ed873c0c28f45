"""What a run measured, as stored in results.json."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Machine:
    processor: str
    threads: int
    bandwidth: float  # bytes a second
    float32: float  # operations a second, a multiply-add counting as two
    bfloat16: float  # 0 where the processor has no such instruction
    int8: float


@dataclass
class Row:
    """One contender on one model."""

    label: str
    engine: str
    is_ours: bool
    samples: dict[str, list[float]] = field(default_factory=dict)  # workload -> tokens/s of each repeat
    peak_memory: int | None = None  # bytes, over loading and the workloads
    kl: float | None = None
    perplexity: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    unsupported: str | None = None  # why it was not tried
    error: str | None = None  # why it stopped

    def speed(self, workload: str) -> float | None:
        samples = self.samples.get(workload)
        return statistics.median(samples) if samples else None


@dataclass
class Comparison:
    """One model in one precision class."""

    model: str
    precision: str
    limits: dict[str, float]  # workload -> tokens/s; empty where only quality is measured
    rows: list[Row]

    def best_peer_speed(self, workload: str) -> float | None:
        return max(filter(None, (row.speed(workload) for row in self.rows if not row.is_ours)), default=None)


@dataclass
class Results:
    machine: Machine
    repeats: int
    comparisons: list[Comparison] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        stored = json.loads(path.read_text())
        comparisons = [
            Comparison(**{**comparison, "rows": [Row(**row) for row in comparison["rows"]]})
            for comparison in stored["comparisons"]
        ]
        return cls(Machine(**stored["machine"]), stored["repeats"], comparisons)
