"""Requests that generate: by drawing tokens, greedily or at random, or by beam search."""

import hashlib
import secrets
from collections import deque
from dataclasses import dataclass, replace

from paddle_infer.engine.requests.base import Request
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Sequence
from paddle_infer.generation.beam_search import BeamSearch
from paddle_infer.generation.continuation import Continuation
from paddle_infer.generation.logprobs import logprobs_of, non_finite_logits
from paddle_infer.generation.prompt_lookup import MAX_DRAFT_LENGTH, PromptLookup
from paddle_infer.generation.resolved import ResolvedParams
from paddle_infer.generation.results import Chunk, Result
from paddle_infer.processing.prompt import EncodedPrompt
from paddle_infer.query import MAX_TEMPERATURE, Answers, Draw, Logprobs, Query, Scoring


class GenerationRequest(Request[Result]):
    def __init__(self, prompt: EncodedPrompt, resolved: ResolvedParams) -> None:
        length = len(prompt.lead)
        super().__init__(prompt, first_logit_position=length - 1, longest=length + resolved.token_limit - 1)
        self.resolved, self.streamed = resolved, resolved.streamed
        self.continuations: list[Continuation] = []  # The samples as they grow; at the end, those that were chosen.
        self.generated = 0  # The tokens of all samples, or of the beams that were chosen.

    def _finish_with(self, continuations: list[Continuation], scheduler: Scheduler) -> None:
        self.continuations = continuations
        results = [continuation.result() for continuation in continuations]
        self.finish(replace(results[0], candidates=results) if self.resolved.params.n > 1 else results[0], scheduler)


@dataclass
class _Sample:
    number: int
    continuation: Continuation
    lookup: PromptLookup | None

    def draft(self, tokens: list[int], limit: int) -> list[int]:
        """What a grammar forces is a draft that cannot be wrong. Elsewhere the prompt gives a guess."""
        assert self.lookup
        constraint = self.continuation.constraint
        if not constraint:
            return self.lookup.draft(tokens, limit)
        forced = constraint.forced_tokens()[: min(limit, MAX_DRAFT_LENGTH)]
        return constraint.check_draft(forced or self.lookup.draft(tokens, limit))


class SamplingRequest(GenerationRequest):
    """Runs the prompt once, and forks it for each sample."""

    def __init__(self, prompt: EncodedPrompt, resolved: ResolvedParams, start: Continuation) -> None:
        super().__init__(prompt, resolved)
        params = resolved.params
        self._seed = secrets.randbits(64) if params.seed is None else params.seed
        self._scoring = Scoring(top=params.top_logprobs) if resolved.needs_logprobs else None
        self._samples = [
            _Sample(number, start.fork(), PromptLookup() if params.speculate else None)
            for number in range(params.samples)
        ]
        self._samples_of = {self.root: self._samples}
        self.continuations = [sample.continuation for sample in self._samples]
        self._chunks: deque[Chunk] | None = None
        self._streamed_characters = self._streamed_tokens = 0

    def collect_chunks(self) -> deque[Chunk]:
        """From now on, each step adds the first sample's new text here."""
        self._chunks = deque()
        return self._chunks

    def ask(self, sequence: Sequence, rows: range, query: Query) -> None:
        resolved, params, samples = self.resolved, self.resolved.params, self._samples_of[sequence]
        generated = samples[0].continuation.token_ids
        for drafted, row in enumerate(rows):
            if self._scoring:
                query.scorings[row] = self._scoring
            if len(generated) + drafted < resolved.edited_tokens:
                query.edits[row] = samples[0].continuation.edits(sequence.draft[:drafted])
        if params.temperature == 0:
            query.draws.extend(map(Draw, rows))
            return
        filters = (
            min(params.temperature, MAX_TEMPERATURE),
            min(params.top_k, resolved.vocab_size),
            params.top_p,
            params.min_p,
        )
        for sample in samples:
            for position, row in enumerate(rows, len(generated)):
                query.draws.append(Draw(row, *filters, self._uniform(sample.number, position)))

    def _uniform(self, sample: int, position: int) -> float:
        """A function of nothing else, so batching, pre-emption and speculation cannot change a draw."""
        digest = hashlib.blake2b(f"{self._seed} {sample} {position}".encode(), digest_size=8).digest()
        return (int.from_bytes(digest, "big") >> 11) / 2**53

    def advance(
        self, sequence: Sequence, rows: range, drawn: list[int], answers: Answers, scheduler: Scheduler
    ) -> None:
        first, *others = self._samples_of[sequence]
        if others:
            self._samples_of[sequence] = [first]
            for sample in reversed(others):
                child = self._fork(sequence, scheduler)
                self._samples_of[child] = [sample]
                self._extend(child, sample, rows, [drawn[sample.number]], answers, scheduler)
        self._extend(sequence, first, rows, drawn[: len(rows)], answers, scheduler)
        if self._chunks is not None:
            self._emit(self._chunks, first.continuation)
        if not self.sequences:
            continuations = self.continuations[:]
            if len(continuations) > self.resolved.params.n:
                continuations.sort(key=lambda continuation: -continuation.total_logprob)
            self._finish_with(continuations[: self.resolved.params.n], scheduler)

    def _extend(
        self,
        sequence: Sequence,
        sample: _Sample,
        rows: range,
        drawn: list[int],
        answers: Answers,
        scheduler: Scheduler,
    ) -> None:
        """Each drawn token after the first counts only if the draft before it was right."""
        continuation, draft = sample.continuation, sequence.draft
        for row, token in enumerate(drawn):
            if token < 0:
                raise non_finite_logits()
            continuation.append(token, logprobs_of(answers, rows[row]) if self._scoring else None)
            self.generated += 1
            if continuation.finish_reason or row == len(draft) or token != draft[row]:
                break
        sequence.extend(draft[:row], token)
        if continuation.finish_reason:
            self._drop(sequence, scheduler)
        elif sample.lookup:
            sample.lookup.record(len(draft), accepted=row)
            seen = sequence.source.tokens + sequence.tokens if sequence.source else sequence.tokens
            sequence.draft = sample.draft(seen, self.longest - len(sequence.tokens))

    def _emit(self, chunks: deque[Chunk], continuation: Continuation) -> None:
        text = continuation.settled_text()[self._streamed_characters :]
        result = continuation.result() if continuation.finish_reason else None
        chunks.append(Chunk(text, continuation.token_ids[self._streamed_tokens :], result))
        self._streamed_characters += len(text)
        self._streamed_tokens = len(continuation.token_ids)


class BeamRequest(GenerationRequest):
    """Each step forks the beams that go on and drops the old ones, which moves block tables and no cache."""

    def __init__(self, prompt: EncodedPrompt, resolved: ResolvedParams, start: Continuation) -> None:
        super().__init__(prompt, resolved)
        self._search = BeamSearch(resolved, start)
        self._beams = {self.root: self._search.live[0]}
        self._logprobs_of: dict[Sequence, Logprobs] = {}

    def ask(self, sequence: Sequence, rows: range, query: Query) -> None:
        query.scorings[rows[0]] = self._search.scoring(self._beams[sequence])

    def advance(
        self, sequence: Sequence, rows: range, drawn: list[int], answers: Answers, scheduler: Scheduler
    ) -> None:
        self._logprobs_of[sequence] = logprobs_of(answers, rows[0])
        if len(self._logprobs_of) < len(self._beams):
            return
        parents, self._beams = list(self._beams), {}
        self._search.advance([self._logprobs_of.pop(parent) for parent in parents])
        for beam in self._search.live:
            child = self._fork(parents[beam.parent], scheduler)
            child.extend((), beam.continuation.token_ids[-1])
            self._beams[child] = beam
        for parent in parents:
            self._drop(parent, scheduler)
        if not self._beams:
            best = self._search.best()
            self.generated = sum(len(continuation.token_ids) for continuation in best)
            self._finish_with(best, scheduler)
