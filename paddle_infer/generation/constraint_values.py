"""Checks a request's schema, choices and biases, and copies them into plain values that can be hashed and stored."""

import functools
import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from paddle_infer.errors import RequestError
from paddle_infer.validation import check_integer, check_number

MAX_GRAMMAR_CHARACTERS = 200_000
_MAX_BIAS = 100  # As in OpenAI's API.


def grammar_text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise RequestError(f"{name} must be a non-empty string, not {reprlib.repr(value)}.")
    if len(value) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            f"{name} has {len(value):,} characters, but the limit is {MAX_GRAMMAR_CHARACTERS:,}. Make it smaller."
        )
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{name} must be valid Unicode, but it holds half of a surrogate pair.") from None
    return value


def schema_text(value: Any, name: str = "json_schema") -> str:
    """Compact JSON for a dict, its text or a Pydantic class. Keys keep their order, which is the answer's too."""
    if isinstance(value, str):
        return _compact(grammar_text(name, value), name)
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    return _written(value, name)


@functools.lru_cache(maxsize=16)  # A job copies its parameters for every row.
def _compact(text: str, name: str) -> str:
    try:
        schema = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} must be valid JSON, but it is not: {error}.") from None
    return _written(schema, name)


def _written(schema: object, name: str) -> str:
    if not isinstance(schema, Mapping):
        raise RequestError(f"{name} must be a JSON object, its text or a Pydantic class, not {reprlib.repr(schema)}.")
    try:
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} must be made of JSON values, but it is not: {error}.") from None
    return grammar_text(name, text)


def choice_tuple(value: object) -> tuple[str, ...]:
    if isinstance(value, list | tuple | set) and value and all(isinstance(text, str) and text for text in value):
        grammar_text("choices", "".join(value))
        return tuple(sorted(value) if isinstance(value, set) else dict.fromkeys(value))
    raise RequestError(f"choices must be a non-empty list of non-empty strings, not {reprlib.repr(value)}.")


def bias_pairs(value: object) -> tuple[tuple[int, float], ...] | None:
    """Pairs of a token id and its bias, in order of id. An id may be written in digits, as JSON's keys are."""
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, list | tuple) or not all(isinstance(x, list | tuple) and len(x) == 2 for x in pairs):
        raise RequestError(f"logit_bias must be a dict from token ids to numbers, not {reprlib.repr(value)}.")
    biases: dict[int, float] = {}
    expected = f"a number from -{_MAX_BIAS} to {_MAX_BIAS}"
    for key, bias in pairs:
        in_digits = isinstance(key, str) and re.fullmatch(r"[0-9]{1,18}", key)
        token = check_integer("Each token id of logit_bias", int(key) if in_digits else key, 0)
        if token in biases:
            raise RequestError(f"logit_bias has token {token} twice. Give it one bias.")
        biases[token] = check_number("Each bias of logit_bias", bias, expected, lambda size: abs(size) <= _MAX_BIAS)
    return tuple(sorted(biases.items())) or None
