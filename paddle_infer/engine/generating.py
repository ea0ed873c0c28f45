"""Requests that generate: by drawing tokens, greedily or at random, or by beam search."""

import hashlib
import secrets
from collections import deque
from dataclasses import dataclass, replace

from paddle_infer.batch import Array, Draw
from paddle_infer.engine.request import Request
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Sequence
from paddle_infer.generation.beam_search import BeamSearch
from paddle_infer.generation.continuation import Continuation, Goal
from paddle_infer.generation.logprobs import check_finite, log_softmax, non_finite_logits
from paddle_infer.generation.penalties import has_penalties, penalize
from paddle_infer.generation.prompt_lookup import PromptLookup
from paddle_infer.generation.results import Chunk, Result
from paddle_infer.processing.prompt import EncodedPrompt

# Finite, so that the check for non-finite logits still means what it says.
_BARRED = -1e38
_HOTTEST = 1e30  # Any hotter, and a barred token could be drawn.


class GenerationRequest(Request[Result]):
    def __init__(self, prompt: EncodedPrompt, goal: Goal) -> None:
        length = len(prompt.token_ids)
        super().__init__(prompt, first_wanted=length - 1, longest=length + goal.most_tokens - 1)
        self._goal = goal

    def _finish_with(self, continuations: list[Continuation], scheduler: Scheduler) -> None:
        results = [continuation.result() for continuation in continuations]
        self.finish(replace(results[0], candidates=results) if self._goal.params.n > 1 else results[0], scheduler)


@dataclass
class _Sample:
    number: int
    continuation: Continuation
    lookup: PromptLookup | None


class SamplingRequest(GenerationRequest):
    """Runs the prompt once, and forks it for each sample."""

    def __init__(self, prompt: EncodedPrompt, goal: Goal, start: Continuation, streamed: bool) -> None:
        super().__init__(prompt, goal)
        params = goal.params
        self._seed = secrets.randbits(64) if params.seed is None else params.seed
        self._edits_logits = has_penalties(params) or params.min_new_tokens > 0
        self._samples = [
            _Sample(number, start.fork(), PromptLookup() if params.speculate else None)
            for number in range(params.samples)
        ]
        self._samples_of = {self.root: self._samples}
        self._logprobs_of: dict[Sequence, Array] = {}
        self.chunks: deque[Chunk] | None = deque() if streamed else None
        self._streamed_characters = self._streamed_tokens = 0

    def draws(self, sequence: Sequence, logits: Array, first_row: int) -> list[Draw]:
        goal, params, samples = self._goal, self._goal.params, self._samples_of[sequence]
        generated = samples[0].continuation.token_ids
        if goal.needs_logprobs:
            check_finite(logits)
            self._logprobs_of[sequence] = log_softmax(logits)
        for row, scores in enumerate(logits if self._edits_logits else ()):
            penalize(scores, params, goal.prompt_ids, generated + sequence.draft[:row])
            if len(generated) + row < params.min_new_tokens:
                scores[list(goal.stop_ids)] = _BARRED
        if params.temperature == 0:
            return [Draw(first_row + row) for row in range(len(logits))]
        filters = (min(params.temperature, _HOTTEST), min(params.top_k, logits.shape[1]), params.top_p, params.min_p)
        return [
            Draw(first_row + row, *filters, self._uniform(sample.number, len(generated) + row))
            for sample in samples
            for row in range(len(logits))
        ]

    def _uniform(self, sample: int, position: int) -> float:
        """A function of nothing else, so batching, pre-emption and speculation cannot change a draw."""
        digest = hashlib.blake2b(f"{self._seed} {sample} {position}".encode(), digest_size=8).digest()
        return (int.from_bytes(digest, "big") >> 11) / 2**53

    def advance(self, sequence: Sequence, logits: Array, drawn: list[int], scheduler: Scheduler) -> None:
        logprobs = self._logprobs_of.pop(sequence, None)
        first, *others = self._samples_of[sequence]
        if others:
            self._samples_of[sequence] = [first]
            for sample in reversed(others):
                child = self._fork(sequence, scheduler)
                self._samples_of[child] = [sample]
                self._extend(child, sample, [drawn[sample.number]], logprobs, scheduler)
        self._extend(sequence, first, drawn[: len(logits)], logprobs, scheduler)
        if self.chunks is not None:
            self._emit(self.chunks, first.continuation)
        if not self.sequences:
            continuations = [sample.continuation for sample in self._samples]
            if len(continuations) > self._goal.params.n:
                continuations.sort(key=lambda continuation: -continuation.total_logprob)
            self._finish_with(continuations[: self._goal.params.n], scheduler)

    def _extend(
        self,
        sequence: Sequence,
        sample: _Sample,
        drawn: list[int],
        logprobs: Array | None,
        scheduler: Scheduler,
    ) -> None:
        """Each drawn token after the first counts only if the draft before it was right."""
        continuation, draft = sample.continuation, sequence.draft
        for row, token in enumerate(drawn):
            if token < 0:
                raise non_finite_logits()
            continuation.append(token, None if logprobs is None else logprobs[row])
            if continuation.finish_reason or row == len(draft) or token != draft[row]:
                break
        sequence.extend(draft[:row], token)
        if continuation.finish_reason:
            self._drop(sequence, scheduler)
        elif sample.lookup:
            sample.lookup.record(len(draft), accepted=row)
            sequence.draft = sample.lookup.draft(sequence.tokens, self.longest - len(sequence.tokens))

    def _emit(self, chunks: deque[Chunk], continuation: Continuation) -> None:
        text = continuation.settled_text()[self._streamed_characters :]
        result = continuation.result() if continuation.finish_reason else None
        chunks.append(Chunk(text, continuation.token_ids[self._streamed_tokens :], result))
        self._streamed_characters += len(text)
        self._streamed_tokens = len(continuation.token_ids)


class BeamRequest(GenerationRequest):
    """Each step forks the beams that go on and drops the old ones, which moves block tables and no cache."""

    def __init__(self, prompt: EncodedPrompt, goal: Goal, start: Continuation) -> None:
        super().__init__(prompt, goal)
        self._search = BeamSearch(goal, start)
        self._beams = [self.root]
        self._logprobs_of: dict[Sequence, Array] = {}

    def advance(self, sequence: Sequence, logits: Array, drawn: list[int], scheduler: Scheduler) -> None:
        check_finite(logits)
        self._logprobs_of[sequence] = log_softmax(logits[0])
        if len(self._logprobs_of) < len(self._beams):
            return
        parents, self._beams = self._beams, []
        self._search.advance([self._logprobs_of.pop(parent) for parent in parents])
        for beam in self._search.live:
            self._beams.append(self._fork(parents[beam.parent], scheduler))
            self._beams[-1].extend((), beam.continuation.token_ids[-1])
        for parent in parents:
            self._drop(parent, scheduler)
        if not self._beams:
            self._finish_with(self._search.best(), scheduler)
