"""The settings of one request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from paddle_infer.errors import RequestError
from paddle_infer.generation.sampler_names import parse_sampler
from paddle_infer.validation import check_flag, check_integer, check_number

_MAX_SEQUENCES = 4096

_NUMBER_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("a number of at least 0", lambda value: value >= 0),
    "top_p": ("a number above 0 and at most 1", lambda value: 0 < value <= 1),
    "min_p": ("a number from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("a number from 1e-6 to 1e6", lambda value: 1e-6 <= value <= 1e6),
    "frequency_penalty": ("a number from -1e12 to 1e12", lambda value: abs(value) <= 1e12),
    "presence_penalty": ("a number from -1e12 to 1e12", lambda value: abs(value) <= 1e12),
    "length_penalty": ("a number from -20 to 20", lambda value: abs(value) <= 20),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. The defaults are greedy decoding. See docs/decoding.md."""

    max_new_tokens: int = 128
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    n: int = 1
    best_of: int | None = None
    num_beams: int = 1
    length_penalty: float = 0.0
    speculate: bool = False

    def __post_init__(self) -> None:
        self._check_each()
        self._check_together()

    @classmethod
    def from_sampler(cls, sampler: str, **others: Any) -> "SamplingParams":
        """Takes a sampler's name, such as "greedy" or "nucleus(0.9, t=0.8)", and any other fields."""
        named: dict[str, Any] = parse_sampler(sampler)
        if repeated := sorted(named.keys() & others.keys()):
            raise RequestError(f"sampler {sampler!r} already sets {' and '.join(repeated)}. Set it in one place only.")
        return cls(**others | named)

    @property
    def samples(self) -> int:
        """How many continuations are drawn."""
        return self.best_of or self.n

    def _check_each(self) -> None:
        def normalize(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name, lowest in (("max_new_tokens", 1), ("min_new_tokens", 0), ("top_k", 0), ("top_logprobs", 0)):
            normalize(name, check_integer(name, getattr(self, name), lowest))
        for name in ("n", "num_beams") if self.best_of is None else ("n", "num_beams", "best_of"):
            normalize(name, check_integer(name, getattr(self, name), 1, _MAX_SEQUENCES))
        if self.seed is not None:
            normalize("seed", check_integer("seed", self.seed, -(2**63), 2**64 - 1))
        for name in ("ignore_eos", "logprobs", "speculate"):
            check_flag(name, getattr(self, name))
        for name, (expected, holds) in _NUMBER_RANGES.items():
            normalize(name, check_number(name, getattr(self, name), expected, holds))

        stop = [self.stop] if isinstance(self.stop, str) else () if self.stop is None else self.stop
        if not isinstance(stop, list | tuple | set) or not all(isinstance(text, str) and text for text in stop):
            raise RequestError(f"stop must be a non-empty string or a list of them, not {self.stop!r}.")
        normalize("stop", tuple(stop))
        ids = () if self.stop_token_ids is None else self.stop_token_ids
        if not isinstance(ids, list | tuple | set | range):
            raise RequestError(f"stop_token_ids must be a list of token ids, not {ids!r}.")
        normalize("stop_token_ids", tuple(check_integer("Each of stop_token_ids", token, 0) for token in ids))

    def _check_together(self) -> None:
        beams, greedy = self.num_beams > 1, self.temperature == 0
        contradictions = (
            (self.min_new_tokens > self.max_new_tokens, "min_new_tokens must not exceed max_new_tokens"),
            (self.samples < self.n, "best_of must be at least n"),
            (beams and not greedy, "num_beams searches rather than samples, so temperature must be 0"),
            (beams and (self.best_of or 1) > 1, "best_of picks among samples, so it cannot go with num_beams"),
            (beams and self.n > self.num_beams, "n must not exceed num_beams"),
            (beams and self.speculate, "speculate cannot go with num_beams"),
            (not beams and self.length_penalty != 0, "length_penalty ranks beams, so it needs num_beams above 1"),
            (
                greedy and not beams and self.samples > 1,
                "n or best_of above 1 would repeat one greedy answer, so it needs a temperature above 0",
            ),
        )
        for contradicts, message in contradictions:
            if contradicts:
                raise RequestError(f"{message}.")
