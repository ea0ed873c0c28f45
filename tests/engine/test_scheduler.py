"""The scheduler and the block manager, against a cache whose slots record what they were computed from."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from paddle_infer.batch import BLOCK_TOKENS, ModelInputs
from paddle_infer.engine.blocks import BlockManager
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Group, Sequence, Source

LONGEST = 3 * BLOCK_TOKENS


@dataclass(eq=False)
class Job:
    """A request. Its sequences end at `length` tokens; beams wait for each other after each token."""

    length: int
    beams: int
    drafts: bool
    sequences: list = field(default_factory=list)


def source_values(source):
    whole = hash(tuple(token if token >= 0 else float(source.inputs.embeds[-1 - token, 0]) for token in source.tokens))
    return [whole + position for position in range(len(source.tokens))]


def slot_values(sequence, tokens):
    """For each position, a hash of all that it attends to."""
    inputs = [token if token >= 0 else float(sequence.inputs.embeds[-1 - token, 0]) for token in tokens]
    attended = source_values(sequence.source)[0] if sequence.source else None
    value, values = hash((attended, sequence.inputs.long_rotary, *inputs[: sequence.inputs.prefix_length])), []
    for each in inputs:
        values.append(value := hash((value, each)))
    return values


class Scheduling(RuleBasedStateMachine):
    @initialize(
        capacity=st.sampled_from([3, 4, 6, 30]),
        step_tokens=st.sampled_from([11, 40, 512]),
        step_rows=st.sampled_from([2, 16]),
        prefix_caching=st.sampled_from([True, True, False]),
        switch=st.sampled_from([None, None, 33, 64]),
        random=st.randoms(use_true_random=True),
        has_encoder=st.sampled_from([False, False, True]),
    )
    def start(self, capacity, step_tokens, step_rows, prefix_caching, switch, random, has_encoder):
        self.has_encoder = has_encoder
        capacity += 2 * has_encoder  # The longest source.
        self.blocks = BlockManager(capacity, prefix_caching)
        self.scheduler = Scheduler(self.blocks, step_tokens, step_rows, switch)
        self.switch = switch or LONGEST + 1
        self.step_tokens, self.step_rows, self.random = step_tokens, step_rows, random
        self.cache = [[None] * BLOCK_TOKENS for _ in range(capacity)]
        self.jobs = []
        self.wide_groups = [Group(), Group()]
        self.empty_steps = 0

    @property
    def sequences(self):
        return [sequence for job in self.jobs for sequence in job.sequences]

    @rule(
        size=st.sampled_from([1, 30, 32, 33, 62, 64, 65, 85]),
        changed=st.sampled_from([None, None, 0, 31, 35, 60]),
        new=st.integers(0, 10),
        kind=st.sampled_from(["plain", "drafts", "beams", "scores"]),
        prefix=st.sampled_from([0, 0, 0, 20, 40, 64]),
        embedding=st.sampled_from([None, None, 0.25, 0.5]),
        group=st.sampled_from([None, None, 0, 0, 1]),
    )
    def add(self, size, changed, new, kind, prefix, embedding, group):
        tokens, embeds = [int(index == changed) for index in range(size)], None
        if embedding:
            tokens[size // 2], embeds = -1, np.array([[embedding]], np.float32)
        job = Job(size + new, 3 if kind == "beams" else 0, kind == "drafts")
        first_logit_position = max(0, size - 7) if kind == "scores" and not prefix else size - 1
        job.sequences.append(Sequence(tokens, first_logit_position, ModelInputs(embeds, min(prefix, size)), owner=job))
        if self.has_encoder:
            source = job.sequences[0].source = Source([2] * self.random.choice([1, 33, 64]))
            if self.random.random() < 0.3:
                source.tokens[-1], source.inputs = -1, ModelInputs(np.float32([[self.random.randrange(2)]]))
        self.jobs.append(job)
        self.scheduler.add(job.sequences[0], Group() if group is None else self.wide_groups[group])

    @precondition(lambda self: self.jobs)
    @rule()
    def cancel(self):
        for sequence in self.random.choice(self.jobs).sequences[:]:
            self.drop(sequence)

    @precondition(lambda self: self.blocks.held)
    @rule()
    def preempt(self):
        self.scheduler._preempt_latest(self.random.choice([each.group for each in self.sequences if each.blocks]))

    @rule(count=st.integers(1, 6))
    def run(self, count):
        for _ in range(count):
            self.step()

    def step(self):
        step = self.scheduler.schedule()
        # A step is lost only while turns go round the groups that wait for blocks: once to free some, once to use them.
        self.empty_steps = self.empty_steps + 1 if self.jobs and not step else 0
        assert self.empty_steps <= 2 * len({sequence.group for sequence in self.sequences})
        while self.blocks.copies:
            source, target = self.blocks.copies.pop(0)
            self.cache[target] = self.cache[source][:]
        self.books_balance()
        runs = [scheduled.run() for scheduled in step]
        assert sum(run.logit_rows for run in runs) <= self.step_rows
        if all(run.past_length >= run.inputs.prefix_length for run in runs):
            assert sum(len(run.token_ids) for run in runs) <= self.step_tokens
        holders = self.holders()
        for (sequence, _, _), run in zip(step, runs, strict=True):
            if source := sequence.source:
                assert (run.cross_blocks, run.cross_length) == (source.blocks, len(source.tokens))
                for position, value in enumerate(() if source.is_encoded else source_values(source)):
                    block = source.blocks[position // BLOCK_TOKENS]
                    assert holders[block] == 1
                    self.cache[block][position % BLOCK_TOKENS] = value
                source.is_encoded = True
            assert run.token_ids
            for length in (len(sequence.tokens), len(sequence.tokens) + len(sequence.draft)):
                assert run.inputs.long_rotary == (length > self.switch)
            assert not 0 < run.past_length < run.inputs.prefix_length <= run.past_length + len(run.token_ids)
            assert run.past_length + len(run.token_ids) >= run.inputs.prefix_length
            values = slot_values(sequence, sequence.tokens[: run.past_length] + run.token_ids)
            for position in range(run.past_length, len(values)):
                block, slot = run.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS
                assert holders[block] == 1
                self.cache[block][slot] = values[position]
        self.scheduler.commit(step)
        for sequence, _, wanted in step:
            if wanted and sequence in sequence.owner.sequences and not sequence.has_work:
                self.advance(sequence)

    def advance(self, sequence):
        job, random = sequence.owner, self.random
        if job.beams:
            if not any(beam.has_work for beam in job.sequences):
                parents = job.sequences[:]
                for _ in range(job.beams if len(sequence.tokens) < job.length else 0):
                    self.fork(random.choice(parents))
                for parent in parents:
                    self.drop(parent)
            return
        if not job.drafts and len(sequence.tokens) < job.length and len(job.sequences) < 3 and random.random() < 0.3:
            self.fork(sequence)
        sequence.extend(sequence.draft[: random.randint(0, len(sequence.draft))], random.randrange(2))
        if len(sequence.tokens) > job.length:
            self.drop(sequence)
        elif job.drafts:
            sequence.draft = random.choices([0, 1], k=min(5, job.length - len(sequence.tokens)))

    def fork(self, parent):
        child = self.scheduler.fork(parent)
        child.extend((), self.random.randrange(2))
        parent.owner.sequences.append(child)

    def drop(self, sequence):
        self.scheduler.remove(sequence)
        sequence.owner.sequences.remove(sequence)
        if not sequence.owner.sequences:
            self.jobs.remove(sequence.owner)

    @property
    def sources(self):
        return {sequence.source for sequence in self.sequences if sequence.source}

    def holders(self):
        return Counter(block for holder in (*self.sequences, *self.sources) for block in holder.blocks)

    @invariant()
    def books_balance(self):
        blocks, holders = self.blocks, self.holders()
        in_use = Counter(sequence.source for sequence in self.sequences if sequence.blocks)
        for source in self.sources:
            assert source.holders == in_use[source] and bool(source.blocks) == bool(source.holders)
            if source.is_encoded:
                cached = [value for block in source.blocks for value in self.cache[block]]
                assert cached[: len(source.tokens)] == source_values(source)
        assert holders == blocks._holders
        assert sorted([*holders, *blocks._empty, *blocks._idle]) == list(range(blocks.touched))
        assert blocks.touched <= blocks.capacity
        for sequence in self.sequences:
            cached = [value for block in sequence.blocks for value in self.cache[block]]
            assert cached[: sequence.computed] == slot_values(sequence, sequence.tokens)[: sequence.computed]

    def teardown(self):
        """Every job ends, even though newer ones keep coming, in new groups and in old ones."""
        if not hasattr(self, "jobs"):
            return
        old = set(self.jobs)
        # At worst, each token of each sequence costs a whole recomputation, in turns with three newer jobs.
        for _ in range(4 * len(old) * 3 * 11 * (LONGEST // self.step_tokens + 1) + 1):
            if not old & set(self.jobs):
                break
            while len(set(self.jobs) - old) < 3:
                size, kind = self.random.choice([1, 8, 33, 85]), self.random.choice(["plain", "beams", "scores"])
                self.add(size, self.random.randrange(size), 3, kind, 0, None, self.random.choice([None, 0, 1]))
            self.step()
        assert not old & set(self.jobs)
        while self.jobs:
            self.cancel()
        assert (self.blocks.held, self.scheduler.waiting, self.scheduler.schedule()) == (0, 0, [])
        assert not self.scheduler._line


TestScheduling = Scheduling.TestCase
# Shrinking a failure takes many minutes.
TestScheduling.settings = settings(max_examples=150, stateful_step_count=30, phases=[Phase.generate])
