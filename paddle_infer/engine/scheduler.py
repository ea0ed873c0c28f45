"""Decides what each step computes. It touches no tensor."""

from collections import OrderedDict
from typing import NamedTuple

from paddle_infer.batch import Run
from paddle_infer.engine.blocks import BlockManager
from paddle_infer.engine.sequence import Sequence

# A step this small waits on memory, so drafted tokens ride along almost free. In a larger one they would not.
_DRAFT_STEP_TOKENS = 24


class Scheduled(NamedTuple):
    sequence: Sequence
    tokens: int  # Not counting the draft.
    wanted: int  # Nor does this.

    def run(self) -> Run:
        sequence = self.sequence
        tokens = sequence.tokens[sequence.computed : sequence.computed + self.tokens] + sequence.draft
        wanted = self.wanted + len(sequence.draft)
        return Run(tokens, sequence.computed, sequence.blocks, wanted, sequence.inputs)


class Scheduler:
    """First come, first served. When blocks run out, the latest sequence gives up its own and is recomputed.

    Each sequence must fit the cache by itself. The earliest can then always go on, so none starves.
    """

    def __init__(self, blocks: BlockManager, step_tokens: int, step_rows: int) -> None:
        self.blocks = blocks
        self.preemptions = 0
        self._step_tokens = step_tokens
        self._step_rows = step_rows
        self._running: list[Sequence] = []
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None

    def fork(self, parent: Sequence) -> Sequence:
        """A sequence that shares the parent's blocks and its place in line."""
        child = parent.fork()
        if parent.blocks:
            self.blocks.share(child)
            self._running.insert(self._running.index(parent) + 1, child)
        else:
            self._wait_first(child)
        return child

    def remove(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self._running.remove(sequence)
            self.blocks.release(sequence)
        self._waiting.pop(sequence, None)

    def schedule(self) -> list[Scheduled]:
        """Empty only if no sequence has work."""
        step: list[Scheduled] = []
        tokens, rows = self._step_tokens, self._step_rows
        index = 0
        while tokens > 0 and rows > 0 and (index < len(self._running) or self._admit(bool(step))):
            index = min(index, len(self._running) - 1)
            sequence = self._running[index]
            index += 1
            if sequence.has_work and self._make_room(sequence):
                start = sequence.computed
                first_wanted = max(start, sequence.next_wanted)
                # A bidirectional prefix is never split, even if it overruns the step.
                end = max(min(len(sequence.tokens), start + tokens, first_wanted + rows), sequence.inputs.prefix_length)
                step.append(Scheduled(sequence, end - start, max(0, end - first_wanted)))
                tokens, rows = tokens - step[-1].tokens, rows - step[-1].wanted
        self._fit_drafts(step, min(tokens, rows, _DRAFT_STEP_TOKENS - (self._step_tokens - tokens)))
        return step

    def commit(self, step: list[Scheduled]) -> None:
        """Records that the step has run."""
        for sequence, tokens, wanted in step:
            sequence.computed += tokens
            sequence.next_wanted += wanted
            self.blocks.publish(sequence)

    def _admit(self, step_has_work: bool) -> bool:
        sequence = next(iter(self._waiting), None)
        if sequence is None:
            return False
        while not self.blocks.admit(sequence):
            if step_has_work:
                return False
            # All that hold blocks are beams that wait for a sibling, so waiting would never end.
            self._preempt_latest()
        del self._waiting[sequence]
        self._running.append(sequence)
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        while sequence.blocks:
            if self.blocks.reserve(sequence, len(sequence.tokens)):
                return True
            self._preempt_latest()
        return False

    def _preempt_latest(self) -> None:
        sequence = self._running.pop()
        self.blocks.release(sequence)
        self.preemptions += 1
        if sequence.has_work:
            self._wait_first(sequence)

    def _wait_first(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)

    def _fit_drafts(self, step: list[Scheduled], room: int) -> None:
        for sequence, _, wanted in step:
            if sequence.draft:
                del sequence.draft[max(room, 0) if wanted else 0 :]
                if not self.blocks.reserve(sequence, len(sequence.tokens) + len(sequence.draft)):
                    sequence.draft = []
                room -= len(sequence.draft)
