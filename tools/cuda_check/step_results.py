"""What `cuda-check --steps` reports, as lines of JSON. Under emulation, every time and speed is None."""

import json
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Card:
    memory_bytes: int
    bandwidth: float | None  # Bytes a second, of a copy.
    rate: float | None  # Operations a second, of cuBLAS.


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    inner: int
    vocabulary: int
    like_phi: bool  # A parallel residual, LayerNorm, and GELU with no gate.


@dataclass(frozen=True)
class Load:
    sequences: int
    past: int
    tokens: int  # New ones of each sequence.

    @property
    def decodes(self) -> bool:
        return self.tokens == 1


@dataclass(frozen=True)
class Step:
    error: float | None  # None if a logit was NaN.
    seconds: float | None
    bytes: float  # The least that it must move.
    operations: float


@dataclass(frozen=True)
class Memory:
    graphs: int
    graph_bytes: int
    workspace_bytes: int


@dataclass
class Run:
    """Of one shape in one format."""

    steps: dict[Load, Step] = field(default_factory=dict)
    memory: Memory | None = None


@dataclass
class Results:
    card: Card | None = None
    shapes: dict[str, Shape] = field(default_factory=dict)
    runs: dict[str, dict[str, Run]] = field(default_factory=dict)  # By shape, and then by format.
    torch_seconds: dict[str, dict[Load, float]] = field(default_factory=dict)  # By shape.

    def read(self, line: str) -> None:
        record = json.loads(line)
        kind = record.pop("kind")
        if kind == "card":
            self.card = Card(**record)
        elif kind == "shape":
            self.shapes[record["name"]] = Shape(**record)
        else:
            run = self.runs.setdefault(record.pop("shape"), {}).setdefault(record.pop("format"), Run())
            if kind == "memory":
                run.memory = Memory(**record)
            else:
                load = Load(record.pop("sequences"), record.pop("past"), record.pop("tokens"))
                run.steps[load] = Step(**record)

    def loads(self) -> list[Load]:
        runs = [run for formats in self.runs.values() for run in formats.values()]
        return list(dict.fromkeys(load for run in runs for load in run.steps))
