"""The settings of one request."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

from paddle_infer.errors import RequestError
from paddle_infer.generation.constraint_values import bias_pairs, choice_tuple, grammar_text, schema_text
from paddle_infer.generation.sampler_names import parse_sampler
from paddle_infer.reprs import short_repr
from paddle_infer.validation import check_flag, check_integer, check_keywords, check_number

_MAX_SEQUENCES = 4096
_CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
# Those that a checkpoint's generation_config.json can give other defaults.
CHECKPOINT_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_OTHER_LIBRARIES = {
    "do_sample": "Set temperature: 0 is greedy, and anything above it samples.",
    "eos_token_id": "Use stop_token_ids.",
    "max_completion_tokens": "Did you mean max_new_tokens?",
    "max_length": "Use max_new_tokens, which does not count the prompt.",
    "min_length": "Use min_new_tokens, which does not count the prompt.",
    "num_return_sequences": "Did you mean n?",
    "response_format": "Use json_schema.",
    "stop_sequences": "Did you mean stop?",
    "stop_strings": "Did you mean stop?",
}

_NUMBER_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("a number of at least 0", lambda value: value >= 0),
    "top_p": ("a number above 0 and at most 1", lambda value: 0 < value <= 1),
    "min_p": ("a number from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("a number from 1e-6 to 1e6", lambda value: 1e-6 <= value <= 1e6),
    "frequency_penalty": ("a number from -1e12 to 1e12", lambda value: abs(value) <= 1e12),
    "presence_penalty": ("a number from -1e12 to 1e12", lambda value: abs(value) <= 1e12),
    "length_penalty": ("a number from -20 to 20", lambda value: abs(value) <= 20),
}


class _UnsetFloat(float):
    """A default that can be told from an equal value that the caller gave, even after `replace` or pickling."""


class _UnsetInt(int):
    """The same, for an integer."""


def _param(default: Any, help: str, *, changes_answers: bool = True) -> Any:
    """Declares a parameter and its flag. A job can resume with another value only if that changes no answer."""
    return field(default=default, metadata={"help": help, "changes_answers": changes_answers})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. The defaults are greedy decoding. See docs/reference/decoding.md."""

    max_new_tokens: int = _param(128, "The most tokens to generate.")
    min_new_tokens: int = _param(0, "Do not stop before this many tokens.")
    temperature: float = _param(_UnsetFloat(0.0), "Higher is more random. 0, the default, is greedy.")
    top_k: int = _param(_UnsetInt(0), "Sample among this many likeliest tokens. 0 or -1 means all of them.")
    top_p: float = _param(_UnsetFloat(1.0), "Sample among the likeliest tokens with this much probability.")
    min_p: float = _param(_UnsetFloat(0.0), "Drop tokens below this share of the best one's probability.")
    repetition_penalty: float = _param(_UnsetFloat(1.0), "Above 1 discourages tokens seen before.")
    frequency_penalty: float = _param(0.0, "Taken off a logit for each time it was generated.")
    presence_penalty: float = _param(0.0, "Taken off a logit once it has been generated.")
    stop: str | Sequence[str] | None = _param((), "Stop at this text.")
    stop_token_ids: Sequence[int] | None = _param((), "Stop at this token.")
    ignore_eos: bool = _param(False, "Treat EOS as an ordinary token.")
    seed: int | None = _param(None, "Makes sampling repeatable.")
    logprobs: bool = _param(False, "Report each token's log-probability.")
    top_logprobs: int = _param(0, "Report this many likeliest tokens at each step.")
    n: int = _param(1, "Continuations for each prompt.")
    best_of: int | None = _param(None, "Draw this many, and keep the n likeliest.")
    num_beams: int = _param(1, "Above 1, search with this many beams.")
    length_penalty: float = _param(0.0, "Rank beams by score / length ** this.")
    speculate: bool = _param(
        False, "Draft tokens from the prompt, which is faster where the answer copies from it.", changes_answers=False
    )
    json_schema: str | Mapping[str, Any] | type | None = _param(None, "Answer in JSON that fits this schema.")
    regex: str | None = _param(None, "The whole answer matches this regular expression.")
    choices: Sequence[str] | None = _param(None, "Answer with one of these.")
    grammar: str | None = _param(None, "Answer in the language of this Lark grammar.")
    logit_bias: Mapping[Any, float] | Sequence[tuple[int, float]] | None = _param(None, "Added to tokens' logits.")
    skip_special_tokens: bool = _param(True, "Leave special tokens out of the text.")

    __repr__ = short_repr

    def __post_init__(self) -> None:
        unset = {name: getattr(self, name) for name in CHECKPOINT_FIELDS if not is_set(self, name)}
        self._check_each()
        vars(self).update(unset)  # Checking has made plain numbers of them.
        self._check_together()

    @classmethod
    def from_sampler(cls, sampler: str, **others: Any) -> "SamplingParams":
        """Takes a sampler's name, such as "greedy" or "nucleus(0.9, t=0.8)", and any other fields."""
        check_field_names(others)
        return cls(**_with_sampler(sampler, others))

    @property
    def samples(self) -> int:
        """How many continuations are drawn."""
        return self.best_of or self.n

    def _check_each(self) -> None:
        def normalize(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name, lowest in (("max_new_tokens", 1), ("min_new_tokens", 0), ("top_logprobs", 0)):
            normalize(name, check_integer(name, getattr(self, name), lowest))
        normalize("top_k", max(check_integer("top_k", self.top_k, -1), 0))
        for name in ("n", "num_beams") if self.best_of is None else ("n", "num_beams", "best_of"):
            normalize(name, check_integer(name, getattr(self, name), 1, _MAX_SEQUENCES))
        if self.seed is not None:
            normalize("seed", check_integer("seed", self.seed, -(2**63), 2**64 - 1))
        for name in ("ignore_eos", "logprobs", "speculate", "skip_special_tokens"):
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

        plain_forms: dict[str, Callable[[Any], object]] = {
            "json_schema": schema_text,
            "regex": partial(grammar_text, "regex"),
            "choices": choice_tuple,
            "grammar": partial(grammar_text, "grammar"),
            "logit_bias": bias_pairs,
        }
        for name, plain_form in plain_forms.items():
            if (value := getattr(self, name)) is not None:
                normalize(name, plain_form(value))

    def _check_together(self) -> None:
        beams, greedy = self.num_beams > 1, self.temperature == 0
        constraints = constraint_names(self)
        contradictions = (
            (len(constraints) > 1, f"{' and '.join(constraints)} each describe the whole answer, so give only one"),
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


def is_set(params: SamplingParams, name: str) -> bool:
    """Whether the caller gave one of CHECKPOINT_FIELDS, even if only its default."""
    return not isinstance(getattr(params, name), _UnsetFloat | _UnsetInt)


def check_field_names(names: Iterable[str]) -> None:
    check_keywords(names, [each.name for each in fields(SamplingParams)], "parameter", _OTHER_LIBRARIES)


def applicable_defaults(defaults: Mapping[str, Any], num_beams: object) -> dict[str, Any]:
    """A checkpoint's temperature gives way to beam search, which does not sample."""
    return {name: value for name, value in defaults.items() if name != "temperature" or num_beams == 1}


def merged_params(params: object, keywords: Mapping[str, Any], defaults: Mapping[str, Any]) -> SamplingParams:
    """The keywords win over `params`, and that over a checkpoint's `defaults`. Only the result must be consistent."""
    if isinstance(params, str):
        return merged_params(None, _with_sampler(params, keywords), defaults)
    if params is None:
        return SamplingParams(**applicable_defaults(defaults, keywords.get("num_beams", 1)) | dict(keywords))
    if not isinstance(params, SamplingParams):
        advice = " Give its entries as keywords, with **." if isinstance(params, Mapping) else ""
        raise RequestError(f"params must be SamplingParams or a sampler's name, not {type(params).__name__}.{advice}")
    applicable = applicable_defaults(defaults, keywords.get("num_beams", params.num_beams))
    changes = {name: value for name, value in applicable.items() if not is_set(params, name)} | dict(keywords)
    return replace(params, **changes) if changes else params


def _with_sampler(sampler: str, others: Mapping[str, Any]) -> dict[str, Any]:
    named = parse_sampler(sampler)
    if repeated := sorted(named.keys() & others.keys()):
        raise RequestError(f"sampler {sampler!r} already sets {' and '.join(repeated)}. Set it in one place only.")
    return {**others, **named}


def constraint_names(params: SamplingParams) -> list[str]:
    """Those of json_schema, regex, choices and grammar that are set. Valid parameters have at most one."""
    return [name for name in _CONSTRAINTS if getattr(params, name) is not None]
