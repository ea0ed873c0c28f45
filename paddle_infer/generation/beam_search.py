"""Beam search over log-probabilities. It takes each beam's best next tokens, and picks the beams that go on."""

from dataclasses import dataclass

from paddle_infer.generation.continuation import Continuation
from paddle_infer.generation.resolved import ResolvedParams
from paddle_infer.query import BARRED_SCORE, Logprobs, Scoring


@dataclass(frozen=True)
class Beam:
    continuation: Continuation
    score: float = 0.0  # The summed log-probability, after penalties.
    parent: int = 0  # Its index among the beams of the step before.


class BeamSearch:
    def __init__(self, resolved: ResolvedParams, start: Continuation) -> None:
        self._resolved = resolved
        self._finished: list[tuple[float, Continuation]] = []
        self.live = [Beam(start)]
        params = resolved.params
        highest_bias = max(dict(params.logit_bias or ()).values(), default=0)
        self._can_rise = params.frequency_penalty < 0 or params.presence_penalty < 0 or highest_bias > 0

    def best(self) -> list[Continuation]:
        return [continuation for _, continuation in self._finished]

    def scoring(self, beam: Beam) -> Scoring:
        """What `advance` must know of a live beam's next distribution."""
        resolved, params = self._resolved, self._resolved.params
        # Spare candidates replace those that turn out to complete a stop string or the grammar.
        width = params.num_beams * (2 if resolved.stop_strings or resolved.has_grammar else 1) + len(resolved.stop_ids)
        edits = beam.continuation.edits() if len(beam.continuation.token_ids) < resolved.edited_tokens else None
        return Scoring(resolved.stop_ids, params.top_logprobs, width, edits)

    def advance(self, logprobs: list[Logprobs]) -> None:
        """Takes what each live beam's scoring found. The search is over when no beam is left."""
        resolved, params, parents = self._resolved, self._resolved.params, self.live
        length = len(parents[0].continuation.token_ids) + 1
        candidates = []
        for index, (beam, found) in enumerate(zip(parents, logprobs, strict=True)):
            if resolved.has_grammar:
                # Half, because float32 rounds the score.
                tokens = [token for token, score in found.candidates.items() if score > BARRED_SCORE / 2]
            else:
                tokens = [token for token in found.candidates if token not in resolved.stop_ids]
                tokens += resolved.stop_ids if length > params.min_new_tokens else ()
            candidates += [(beam.score + found.candidates[token], index, token) for token in tokens]

        self.live = []
        for rank, (score, index, token) in enumerate(sorted(candidates, key=lambda candidate: -candidate[0])):
            stops = parents[index].continuation.stops_at(token)
            if stops and resolved.stops_only_among_best and rank >= params.num_beams:
                continue
            ends = stops or length == resolved.token_limit
            if not (self._would_be_kept(score, length) if ends else len(self.live) < params.num_beams):
                continue
            child = parents[index].continuation.fork()
            child.append(token, logprobs[index])
            if child.finish_reason:
                self._keep(self._final_score(score, length), child)
            else:
                self.live.append(Beam(child, score, index))
        if self.live and not self._can_improve(self.live[0].score, length):
            self.live = []

    def _keep(self, final_score: float, finished: Continuation) -> None:
        ranked = sorted([*self._finished, (final_score, finished)], key=lambda entry: -entry[0])
        if self._resolved.has_grammar:
            # A grammar may leave little choice but to spell the same text with other tokens.
            best_of_text: dict[str, tuple[float, Continuation]] = {}
            for entry in ranked:
                best_of_text.setdefault(entry[1].settled_text(), entry)
            ranked = list(best_of_text.values())
        self._finished = ranked[: self._resolved.params.n]

    def _final_score(self, score: float, length: int) -> float:
        return float(score / length**self._resolved.params.length_penalty)

    def _would_be_kept(self, score: float, length: int) -> bool:
        return len(self._finished) < self._resolved.params.n or self._final_score(score, length) > self._finished[-1][0]

    def _can_improve(self, score: float, length: int) -> bool:
        # Unless an edit can raise it, a score only falls, so its best final score is at the next length or the last.
        return self._can_rise or any(
            self._would_be_kept(score, end) for end in (length + 1, self._resolved.token_limit)
        )
