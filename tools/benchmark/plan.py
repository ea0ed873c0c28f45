"""Who is measured on what."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from .checkouts import Checkout
from .contenders import CONTENDERS, Contender, baseline_of
from .models import Model
from .workloads import WORKLOADS

QUALITY = "quality"
MEASUREMENTS = (*WORKLOADS, QUALITY)


@dataclass(frozen=True)
class Cell:
    """One model in one precision class: a table of the report."""

    model: Model
    precision: str
    entries: list[tuple[Contender, set[str]]]  # each with its measurements

    @property
    def is_timed(self) -> bool:
        return any(measurements - {QUALITY} for _, measurements in self.entries)


@dataclass(frozen=True)
class Skip:
    """Takes a measurement, or all, from the contenders whose label has these words."""

    words: str
    measurement: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Skip":
        words, _, measurement = (part.strip() for part in text.partition(":"))
        skip = cls(words, measurement or None)
        if measurement and measurement not in MEASUREMENTS:
            raise ValueError(f"{measurement!r} is not one of {', '.join(MEASUREMENTS)}")
        if not words or not any(skip.names(each) for contenders in CONTENDERS.values() for each in contenders):
            raise ValueError(f"no row's label has {words!r}")
        return skip

    def names(self, contender: Contender) -> bool:
        return self.words.casefold() in contender.label.casefold()


@dataclass(frozen=True)
class Selection:
    models: Sequence[Model]
    precisions: Sequence[str]
    engines: Collection[str]
    measurements: Collection[str]
    skips: Sequence[Skip] = ()
    baseline: Checkout | None = None

    def cells(self) -> Iterator[Cell]:
        for model in self.models:
            for precision in (each for each in self.precisions if each in model.precisions):
                contenders = [each for each in CONTENDERS[precision] if each.engine.name in self.engines]
                contenders += [baseline_of(self.baseline, precision)] if self.baseline else []
                if entries := [(each, wanted) for each in contenders if (wanted := self._measurements(model, each))]:
                    yield Cell(model, precision, entries)

    def _measurements(self, model: Model, contender: Contender) -> set[str]:
        if not model.workloads and not contender.engine.is_ours:  # there only to check our own quantisation
            return set()
        possible = set(model.workloads if contender.engine.is_timed else ()) | (
            {QUALITY} if model.is_trained else set()
        )
        for skip in self.skips:
            if skip.names(contender):
                possible = possible - {skip.measurement} if skip.measurement else set()
        return possible.intersection(self.measurements)
