"""What all kinds of request have in common."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Sequence
from paddle_infer.processing.prompt import EncodedPrompt
from paddle_infer.query import Answers, Query

T = TypeVar("T")


class Request(ABC, Generic[T]):
    """Owns some sequences, and reads an outcome from their logits. Only the stepping thread changes it."""

    def __init__(self, prompt: EncodedPrompt, first_wanted: int, longest: int) -> None:
        self.root = Sequence(prompt.token_ids[:], first_wanted, prompt.inputs, owner=self)
        self.longest = longest  # The most tokens that one of its sequences can have in the cache.
        self.sequences = {self.root}
        self.outcome: T | Exception | None = None

    @abstractmethod
    def ask(self, sequence: Sequence, rows: range, query: Query) -> None:
        """Adds what it wants from the sequence's rows. It must change nothing else: the step may be run again."""

    @abstractmethod
    def advance(
        self, sequence: Sequence, rows: range, drawn: list[int], answers: Answers, scheduler: Scheduler
    ) -> None:
        """Takes the tokens of the sequence's own draws, and the whole step's answers."""

    def finish(self, outcome: T | Exception, scheduler: Scheduler) -> None:
        """Frees its blocks. Only the first outcome counts."""
        for sequence in list(self.sequences):
            self._drop(sequence, scheduler)
        if self.outcome is None:
            self.outcome = outcome

    def _fork(self, parent: Sequence, scheduler: Scheduler) -> Sequence:
        child = scheduler.fork(parent)
        self.sequences.add(child)
        return child

    def _drop(self, sequence: Sequence, scheduler: Scheduler) -> None:
        scheduler.remove(sequence)
        self.sequences.remove(sequence)
        sequence.owner = None  # Without the cycle, the outcome is freed as soon as the caller drops it.
