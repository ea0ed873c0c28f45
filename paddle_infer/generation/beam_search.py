"""Beam search over log-probabilities. It is told each beam's best next tokens, and says which beams go on."""

from dataclasses import dataclass

from paddle_infer.generation.continuation import Continuation, Goal
from paddle_infer.generation.penalties import edits_of, has_penalties
from paddle_infer.query import Logprobs, Scoring


@dataclass(frozen=True)
class Beam:
    continuation: Continuation
    score: float = 0.0  # The summed log-probability, after penalties.
    parent: int = 0  # Its index among the beams of the step before.


class BeamSearch:
    def __init__(self, goal: Goal, start: Continuation) -> None:
        self._goal = goal
        self._finished: list[tuple[float, Continuation]] = []
        self.live = [Beam(start)]

    def best(self) -> list[Continuation]:
        return [continuation for _, continuation in self._finished]

    def scoring(self, beam: Beam) -> Scoring:
        """What `advance` must know of a live beam's next distribution."""
        goal, params = self._goal, self._goal.params
        # Spare candidates replace those that turn out to complete a stop string.
        width = params.num_beams * (2 if goal.stop_strings else 1) + len(goal.stop_ids)
        edits = edits_of(params, goal.prompt_ids, beam.continuation.token_ids) if has_penalties(params) else None
        return Scoring(goal.stop_ids, params.top_logprobs, width, edits)

    def advance(self, logprobs: list[Logprobs]) -> None:
        """Takes what each live beam's scoring found. The search is over when no beam is left."""
        goal, params, parents = self._goal, self._goal.params, self.live
        length = len(parents[0].continuation.token_ids) + 1
        candidates = []
        for index, (beam, found) in enumerate(zip(parents, logprobs, strict=True)):
            tokens = [token for token in found.candidates if token not in goal.stop_ids]
            tokens += goal.stop_ids if length > params.min_new_tokens else ()
            candidates += [(beam.score + found.candidates[token], index, token) for token in tokens]

        self.live = []
        for score, index, token in sorted(candidates, key=lambda candidate: -candidate[0]):
            ends = token in goal.stop_ids or length == goal.most_tokens
            if not (self._would_place(score, length) if ends else len(self.live) < params.num_beams):
                continue
            child = parents[index].continuation.fork()
            child.append(token, logprobs[index])
            if child.finish_reason:
                self._finished.append((self._rank(score, length), child))
                self._finished = sorted(self._finished, key=lambda entry: -entry[0])[: params.n]
            else:
                self.live.append(Beam(child, score, index))
        if self.live and not self._can_improve(self.live[0].score, length):
            self.live = []

    def _rank(self, score: float, length: int) -> float:
        return float(score / length**self._goal.params.length_penalty)

    def _would_place(self, score: float, length: int) -> bool:
        return len(self._finished) < self._goal.params.n or self._rank(score, length) > self._finished[-1][0]

    def _can_improve(self, score: float, length: int) -> bool:
        params = self._goal.params
        # Unless a penalty is a reward, a score only falls, and its best rank is at one end of the lengths left.
        rewarded = params.frequency_penalty < 0 or params.presence_penalty < 0
        return rewarded or any(self._would_place(score, end) for end in (length + 1, self._goal.most_tokens))
