"""Decides what each step computes, by the rules in policy.py. It touches no tensor."""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, count
from typing import NamedTuple

from paddle_infer.batch import Run, blocks_for
from paddle_infer.engine import policy
from paddle_infer.engine.blocks import BlockManager
from paddle_infer.engine.policy import Budget, Demand
from paddle_infer.engine.sequence import Group, Sequence, Source

# A step this small waits on memory, so drafted tokens ride along almost free. In a larger one they would not.
_DRAFT_STEP_TOKENS = 24


class Scheduled(NamedTuple):
    sequence: Sequence
    tokens: int  # Without draft tokens.
    logit_rows: int  # Without draft tokens.

    def run(self) -> Run:
        sequence = self.sequence
        tokens = sequence.tokens[sequence.computed : sequence.computed + self.tokens] + sequence.draft
        rows, source = self.logit_rows + len(sequence.draft), sequence.source
        if source:
            return Run(
                tokens, sequence.computed, sequence.blocks, rows, sequence.inputs, source.blocks, len(source.tokens)
            )
        return Run(tokens, sequence.computed, sequence.blocks, rows, sequence.inputs)


class Scheduler:
    """Groups share each step. Within a group, sequences are served first come, first served.

    When blocks run out, a group's latest sequence gives up its own and is recomputed later. So is a sequence
    that grows past `rotary_switch` tokens, with the long rotary table.

    A source is encoded whole, in the step that first runs one of its sequences, and counts among that step's tokens.
    """

    def __init__(
        self, blocks: BlockManager, step_tokens: int, step_rows: int, rotary_switch: int | None = None
    ) -> None:
        self.blocks = blocks
        self.preemptions = 0
        self.step_tokens = step_tokens
        self._step_rows = step_rows
        self._rotary_switch = rotary_switch
        self._arrivals = count()
        self._line: OrderedDict[Group, None] = OrderedDict()  # The groups, in the order of their turns.
        self._oldest: Group | None = None  # As of the last shared step.
        self._blocked: Group | None = None  # The oldest group, while it waits for blocks.

    @property
    def waiting(self) -> int:
        return sum(len(group.waiting) for group in list(self._line))  # A copy, as any thread may ask.

    def sequences(self) -> Iterator[Sequence]:
        return chain.from_iterable(chain(group.running, group.waiting) for group in self._line)

    def add(self, sequence: Sequence, group: Group) -> None:
        sequence.group, sequence.arrival = group, next(self._arrivals)
        self._choose_table(sequence)
        group.waiting[sequence] = self._line[group] = None

    def fork(self, parent: Sequence) -> Sequence:
        """A sequence that shares the parent's blocks and its place in the group."""
        child, group = parent.fork(), parent.group
        assert group is not None
        if parent.blocks:
            self.blocks.share(child)
            group.running.insert(group.running.index(parent) + 1, child)
        else:
            group.wait_first(child)
        return child

    def remove(self, sequence: Sequence) -> None:
        if (group := sequence.group) is None:
            return
        if sequence.blocks:
            group.running.remove(sequence)
            self.blocks.release(sequence)
        group.waiting.pop(sequence, None)
        if not group.running and not group.waiting and group in self._line:
            del self._line[group]
            if group is self._blocked:
                self._blocked = None

    def schedule(self) -> list[Scheduled]:
        """May be empty while there is work, if the group whose turn it was has to wait for blocks."""
        if self._rotary_switch:
            self._restart_outgrown()
        step: list[Scheduled] = []
        whole = Budget(self.step_tokens, self._step_rows)
        if len(self._line) > 1:
            step = self._shared_step(whole)
            used = Budget(sum(each.tokens for each in step), sum(each.logit_rows for each in step))
        elif self._line:
            used = self._fill(step, next(iter(self._line)), whole)
        else:
            return step
        room = min(min(whole.tokens, _DRAFT_STEP_TOKENS) - used.tokens, whole.logit_rows - used.logit_rows)
        self._fit_drafts(step, room)
        return step

    def commit(self, step: list[Scheduled]) -> None:
        """Records that the step has run."""
        for sequence, tokens, logit_rows in step:
            sequence.computed += tokens
            sequence.next_logit_position += logit_rows
            self.blocks.publish(sequence)

    def _tokens_before_switch(self, sequence: Sequence) -> int:
        """How many more it can take with its rotary table. Negative once it has outgrown the short one."""
        if self._rotary_switch is None or sequence.inputs.long_rotary:
            return sys.maxsize
        return self._rotary_switch - len(sequence.tokens)

    def _choose_table(self, waiting: Sequence) -> None:
        if self._tokens_before_switch(waiting) < 0:
            waiting.take_long_rotary()

    def _restart_outgrown(self) -> None:
        for group in self._line:
            for sequence in [each for each in reversed(group.running) if self._tokens_before_switch(each) < 0]:
                group.running.remove(sequence)
                self.blocks.release(sequence)
                sequence.take_long_rotary()
                group.wait_first(sequence)

    def _shared_step(self, whole: Budget) -> list[Scheduled]:
        step: list[Scheduled] = []
        demands = {group: self._demand(group) for group in self._line}
        head, self._oldest = next(iter(demands)), policy.oldest(demands)
        reserved, (spare_tokens, spare_rows) = policy.divide_step(whole, demands)
        for group, own in reserved:
            budget, preemptions = Budget(own.tokens + spare_tokens, own.logit_rows + spare_rows), self.preemptions
            used = self._fill(step, group, budget)
            spare_tokens, spare_rows = max(0, budget.tokens - used.tokens), max(0, budget.logit_rows - used.logit_rows)
            if self.preemptions > preemptions:
                step = [scheduled for scheduled in step if scheduled.sequence.blocks]
            if policy.goes_to_back(group is head, demands[group], used):
                self._line.move_to_end(group)
        return step

    def _demand(self, group: Group) -> Demand:
        """Counts only as far as a step could reach."""
        tokens = rows = decoding = 0
        counted: set[Source] = set()
        for sequence in chain(group.running, group.waiting):
            if tokens >= self.step_tokens:
                break
            if sequence.has_work:
                computed = sequence.computed if sequence.blocks else self.blocks.cached_tokens(sequence)
                tokens += len(sequence.tokens) - computed
                if sequence.source:
                    tokens += _tokens_to_encode(sequence.source, counted)
                rows += len(sequence.tokens) - sequence.next_logit_position
                decoding += bool(sequence.blocks) and len(sequence.tokens) - computed == 1
        return Demand(tokens, rows, decoding)

    def _fill(self, step: list[Scheduled], group: Group, budget: Budget) -> Budget:
        """Adds the group's sequences to the step, in order, and returns what they take."""
        running, (tokens, rows) = group.running, budget
        index = 0
        counted: set[Source] = set()
        while tokens > 0 and rows > 0 and (index < len(running) or self._admit(group, tokens < budget.tokens)):
            index = min(index, len(running) - 1)
            sequence = running[index]
            index += 1
            if sequence.has_work and self._make_room(sequence):
                start = sequence.computed
                first_row = max(start, sequence.next_logit_position)
                # A bidirectional prefix is never split, even if it overruns the step.
                end = max(min(len(sequence.tokens), start + tokens, first_row + rows), sequence.inputs.prefix_length)
                step.append(Scheduled(sequence, end - start, max(0, end - first_row)))
                tokens, rows = tokens - step[-1].tokens, rows - step[-1].logit_rows
                if sequence.source:
                    tokens -= _tokens_to_encode(sequence.source, counted)
        return Budget(budget.tokens - tokens, budget.logit_rows - rows)

    def _admit(self, group: Group, is_in_step: bool) -> bool:
        sequence = next(iter(group.waiting), None)
        if sequence is None:
            return False
        self._choose_table(sequence)  # A beam may have grown while it held no blocks.
        may_start = self._blocked in (None, group)
        while not (may_start and self.blocks.admit(sequence)):
            if is_in_step:
                return False
            if group.running:  # These are all beams that wait for a sibling, so waiting would never end.
                self._preempt_latest(group)
            elif may_start and self._fits_by_preempting(sequence):
                self._preempt_latest(policy.group_to_preempt(self._line))
            else:
                if group is self._oldest and may_start:
                    self._blocked = group
                return False
        self._blocked = None
        del group.waiting[sequence]
        group.running.append(sequence)
        return True

    def _fits_by_preempting(self, sequence: Sequence) -> bool:
        needed = blocks_for(len(sequence.tokens)) + sequence.source_blocks
        return needed + policy.protected_blocks(self._line) <= self.blocks.capacity

    def _make_room(self, sequence: Sequence) -> bool:
        while sequence.blocks:
            if self.blocks.reserve(sequence, len(sequence.tokens)):
                return True
            self._preempt_latest(policy.group_to_preempt(self._line))
        return False

    def _preempt_latest(self, group: Group) -> None:
        sequence = group.running.pop()
        self.blocks.release(sequence)
        self.preemptions += 1
        if sequence.has_work:
            group.wait_first(sequence)
        if not group.running:
            self._line.move_to_end(group)  # Or it could stay the head for ever, starting one prompt over and over.

    def _fit_drafts(self, step: list[Scheduled], room: int) -> None:
        for sequence, _, logit_rows in step:
            if sequence.draft:
                most = min(room, self._tokens_before_switch(sequence))
                del sequence.draft[max(most, 0) if logit_rows else 0 :]
                if not self.blocks.reserve(sequence, len(sequence.tokens) + len(sequence.draft)):
                    sequence.draft = []
                room -= len(sequence.draft)


def _tokens_to_encode(source: Source, counted: set[Source]) -> int:
    """Counts each source once, however many sequences share it."""
    if source.is_encoded or source in counted:
        return 0
    counted.add(source)
    return len(source.tokens)
