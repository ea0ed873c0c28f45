"""What all kinds of request have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

from paddle_infer.batch import ONLY_TOKENS
from paddle_infer.engine.requests.images import PromptImage
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Group, Sequence, Source
from paddle_infer.processing.prompt import EncodedPrompt
from paddle_infer.query import Answers, Query

T = TypeVar("T")


class BaseRequest(ABC, Generic[T]):
    """Work that ends in an outcome. Once it is submitted, only the stepping thread changes it."""

    def __init__(self, images: Iterable[PromptImage]) -> None:
        self.images = tuple(images)  # Until it starts or ends.
        self.outcome: T | Exception | None = None

    @abstractmethod
    def start(self, scheduler: Scheduler, group: Group) -> None:
        """Called once its images are encoded."""

    def start_or_fail(self, scheduler: Scheduler, group: Group) -> None:
        """Does nothing if it has ended."""
        if self.outcome is None:
            try:
                self.start(scheduler, group)
            except Exception as error:  # Such as no memory to join the features.
                self.finish(error, scheduler)

    def finish(self, outcome: T | Exception, scheduler: Scheduler) -> None:
        """Only the first outcome counts."""
        self.images = ()
        if self.outcome is None:
            self.outcome = outcome


class ImagesRequest(BaseRequest[tuple[PromptImage, ...]]):
    """Only has images encoded."""

    def start(self, scheduler: Scheduler, group: Group) -> None:
        for image in self.images:
            image.drop_tiles()
        self.finish(self.images, scheduler)


class Request(BaseRequest[T]):
    """Owns some sequences, and reads an outcome from their logits."""

    streamed = False  # Someone sees each token as it comes.

    def __init__(self, prompt: EncodedPrompt, first_logit_position: int, longest: int) -> None:
        super().__init__(map(PromptImage, prompt.images))
        if prompt.decoder_ids:
            source = Source(prompt.token_ids, prompt.inputs)
            self.root = Sequence(prompt.decoder_ids[:], first_logit_position, owner=self, source=source)
        else:
            self.root = Sequence(prompt.token_ids[:], first_logit_position, prompt.inputs, owner=self)
        self.longest = longest  # The most tokens that one of its sequences can have in the cache, beside a source.
        self.sequences = {self.root}
        self.reply = prompt.reply

    def start(self, scheduler: Scheduler, group: Group) -> None:
        if self.images:
            prompt = self.root.source or self.root
            prompt.inputs = prompt.inputs.with_images([image.rows() for image in self.images])
            self.images = ()
        scheduler.add(self.root, group)

    @abstractmethod
    def ask(self, sequence: Sequence, rows: range, query: Query) -> None:
        """Adds what it wants from the sequence's rows. It must change nothing else: the step may be run again."""

    @abstractmethod
    def advance(
        self, sequence: Sequence, rows: range, drawn: list[int], answers: Answers, scheduler: Scheduler
    ) -> None:
        """Takes the tokens of the sequence's own draws, and the whole step's answers."""

    def finish(self, outcome: T | Exception, scheduler: Scheduler) -> None:
        """Frees its blocks."""
        for sequence in list(self.sequences):
            self._drop(sequence, scheduler)
        super().finish(outcome, scheduler)

    def _fork(self, parent: Sequence, scheduler: Scheduler) -> Sequence:
        child = scheduler.fork(parent)
        self.sequences.add(child)
        return child

    def _drop(self, sequence: Sequence, scheduler: Scheduler) -> None:
        scheduler.remove(sequence)
        self.sequences.remove(sequence)
        sequence.owner = None  # Without the cycle, the outcome is freed as soon as the caller drops it.
        sequence.inputs = ONLY_TOKENS  # A call keeps its finished requests until the last, but not their features.
