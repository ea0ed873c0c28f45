"""Reads the fields that constrain an answer, in OpenAI's spelling, vLLM's and our own, as those of SamplingParams."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from paddle_infer.serving.errors import ApiError, unsupported
from paddle_infer.serving.extra_fields import EMPTY

# vLLM's names, as members of `structured_outputs` or after `guided_`, and the parameters that they mean.
_VLLM_NAMES = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}
_PLAIN_FIELDS = {name: name for name in _VLLM_NAMES.values()} | {
    f"guided_{theirs}": ours for theirs, ours in _VLLM_NAMES.items()
}
_ANY_OBJECT = {"type": "object"}

CONSTRAINT_FIELDS = frozenset(("response_format", "structured_outputs", *_PLAIN_FIELDS))


class Constraint(NamedTuple):
    field: str  # Where the request gave it, for errors.
    parameter: str  # Of SamplingParams, which checks the value.
    value: Any


def read_constraint(body: Mapping[str, Any]) -> Constraint | None:
    """The one constraint that the body asks for, if any."""
    found = [Constraint(field, name, body[field]) for field, name in _PLAIN_FIELDS.items() if _has(body, field)]
    found += _response_format(_members(body.get("response_format"), "response_format"))
    found += _structured_outputs(_members(body.get("structured_outputs"), "structured_outputs"))
    if len(found) > 1:
        first, second = found[0].field, found[1].field
        raise ApiError(f"{first} and {second} both constrain the answer. Give only one.", second)
    return found[0] if found else None


def _response_format(given: dict[str, Any]) -> Iterator[Constraint]:
    if not given:
        return
    kind = given.get("type")
    if kind == "text":
        _check_keys(given, "response_format", "type")
    elif kind == "json_schema" and "schema" not in given:
        field = "response_format.json_schema"
        wrapper = _members(given.get("json_schema"), field)
        if not wrapper:
            raise ApiError(f'{field} is required, as in {{"name": "answer", "schema": {{"type": "object"}}}}.', field)
        _check_keys(given, "response_format", "type", "json_schema")
        _check_keys(wrapper, field, "schema", "name", "description", "strict")
        yield Constraint(f"{field}.schema", "json_schema", wrapper.get("schema", _ANY_OBJECT))
    elif kind in ("json_object", "json_schema"):  # llama.cpp's clients put a schema right beside either type.
        _check_keys(given, "response_format", "type", "schema")
        field = "response_format.schema" if "schema" in given else "response_format"
        yield Constraint(field, "json_schema", given.get("schema", _ANY_OBJECT))
    else:
        raise ApiError(
            f"response_format.type must be text, json_object or json_schema, not {kind!r}.", "response_format.type"
        )


def _structured_outputs(given: dict[str, Any]) -> Iterator[Constraint]:
    for key, value in given.items():
        field = f"structured_outputs.{key}"
        if key in _VLLM_NAMES:
            yield Constraint(field, _VLLM_NAMES[key], value)
        elif key == "json_object" and value is True:
            yield Constraint(field, "json_schema", _ANY_OBJECT)
        elif value is not False:
            raise unsupported(field, f"Give one of {', '.join(_VLLM_NAMES)} and json_object.")


def _has(body: Mapping[str, Any], field: str) -> bool:
    """An empty string is how a form leaves a field out. An empty object is a schema, which allows any JSON."""
    return body.get(field) not in (None, "")


def _members(given: object, field: str) -> dict[str, Any]:
    """The members of an object that are not null."""
    if given is None or given in EMPTY:
        return {}
    if not isinstance(given, dict):
        raise ApiError(f"{field} must be an object.", field)
    return {key: value for key, value in given.items() if value is not None}


def _check_keys(given: dict[str, Any], field: str, *known: str) -> None:
    for key in given:
        if key not in known:
            raise ApiError(
                f"{field} cannot have the key {key!r} here. It takes {', '.join(known)}.",
                f"{field}.{key}",
                code="unknown_parameter",
            )
