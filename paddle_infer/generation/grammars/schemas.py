"""Prepares a JSON schema for llguidance. Every change only narrows it, so an answer still fits the original."""

import contextlib
import functools
import json
import reprlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from paddle_infer.errors import RequestError
from paddle_infer.generation.constraint_values import schema_text
from paddle_infer.generation.grammars.patterns import narrowed_pattern

Schema = dict[str, Any]

MAX_DEPTH = 32
_LARGEST_EXACT = 2**53 - 1  # llguidance reads numbers as doubles.
# One line, with at most a space after a comma or a colon. Free whitespace lets a model write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# With \u or \/, an open object could spell a listed key a second way, and give it a value of any type.
_ONE_SPELLING = {"json_allowed_escapes": 'nrbtf\\"'}

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_UNENFORCEABLE = (
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef", "x-guidance"),
)
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf"}
_STRUCTURAL = {*_INNER_SCHEMAS, "$ref", "properties", "patternProperties", "required", "minProperties", "enum", "const"}

# llguidance's own dates include the year 0, and 29 February in every year.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_REAL_DAY = f"^({_YEAR}-(0[13-9]|1|02-([01]|2[0-8]))|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"


def enforceable_schema(schema: object, name: str = "json_schema") -> str:
    """The text that follows `%json` in a Lark grammar. `name` is what a refusal calls the schema."""
    return _enforceable(schema_text(schema, name), name)


@functools.lru_cache(maxsize=64)
def _enforceable(text: str, name: str) -> str:
    root = json.loads(text)
    parts = list(_subschemas(root, "#", 0, name))
    for place, part in parts:
        _drop_idle_keywords(part)
        if problem := _problem(part):
            raise RequestError(f"{name} cannot be enforced: at {place}, {problem}.")
        _narrow_values(part)
        if "anyOf" not in part and _is_tagged_union(part.get("oneOf"), root):
            part["anyOf"] = part.pop("oneOf")
    if not any(_intersects(part) for _, part in parts):
        for _, part in parts:
            _close_object(part)
    has_control_character = "\\u00" in text or "\x7f" in text  # Only \u can spell one.
    options = _LAYOUT if has_control_character else _LAYOUT | _ONE_SPELLING
    return json.dumps(root | {"x-guidance": options}, ensure_ascii=False)


def _subschemas(schema: object, place: str, depth: int, name: str) -> Iterator[tuple[str, Schema]]:
    """Each schema within one, with its JSON pointer."""
    if isinstance(schema, bool):
        return
    if not isinstance(schema, dict):
        raise RequestError(f"{name} must have a schema at {place}, not {reprlib.repr(schema)}. Write it as an object.")
    if depth > MAX_DEPTH:
        raise RequestError(f"{name} is nested more than {MAX_DEPTH} schemas deep. Flatten it.")
    yield place, schema
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            inner = {f"{keyword}/{key}": each for key, each in value.items()}
        elif keyword in _INNER_SCHEMAS and isinstance(value, list):
            inner = {f"{keyword}/{index}": each for index, each in enumerate(value)}
        else:
            inner = {keyword: value} if keyword in _INNER_SCHEMAS else {}
        for step, each in inner.items():
            yield from _subschemas(each, f"{place}/{step}", depth + 1, name)


def _drop_idle_keywords(schema: Schema) -> None:
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.get("propertyNames") == {"type": "string"}:  # Zod writes this for every record.
        del schema["propertyNames"]


def _problem(schema: Schema) -> str | None:
    if keyword := next((keyword for keyword in _UNENFORCEABLE if keyword in schema), None):
        return f"the keyword {keyword} is not supported. Remove it, and check that rule on the answer"
    if schema.get("enum") == []:
        return "enum is empty. Give it a value"
    for keyword in ("const", "enum", "multipleOf"):
        if _has_inexact_number(schema.get(keyword)):
            return f"{keyword} has a number beyond ±{_LARGEST_EXACT}. Use a string for it"
    for keyword, sign in (("minimum", 1), ("exclusiveMinimum", 1), ("maximum", -1), ("exclusiveMaximum", -1)):
        if isinstance(bound := schema.get(keyword), int | float) and sign * bound > _LARGEST_EXACT:
            return f"{keyword} allows only numbers beyond ±{_LARGEST_EXACT}. Use a string for them"
    fewest, required = schema.get("minProperties"), schema.get("required")
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    if isinstance(fewest, int) and not is_closed and fewest > max(1, len(required) if type(required) is list else 0):
        return "minProperties could be met by repeating one key. List the keys in required"
    return None


def _has_inexact_number(value: object) -> bool:
    pending = [value]
    while pending:
        each = pending.pop()
        if isinstance(each, int | float) and abs(each) > _LARGEST_EXACT:
            return True
        pending += each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
    return False


def _narrow_values(schema: Schema) -> None:
    for keyword in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"):
        if isinstance(bound := schema.get(keyword), int | float) and abs(bound) > _LARGEST_EXACT:
            schema[keyword] = _LARGEST_EXACT if bound > 0 else -_LARGEST_EXACT
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = narrowed_pattern(schema["pattern"])
    if isinstance(schema.get("$ref"), str):  # People write names as they are, but llguidance wants a strict URI.
        schema["$ref"] = quote(schema["$ref"], safe="%#/:?")
    if schema.get("format") in ("date", "date-time"):
        schema.setdefault("pattern", _REAL_DAY)


def _is_tagged_union(branches: Any, root: Schema) -> bool:
    """Whether a required property tells the branches apart, as in Pydantic's unions."""
    with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError):  # They have some other shape.
        objects = [_target(branch, root) for branch in branches]
        if all(each["type"] == "object" for each in objects):
            for key in set.intersection(*(set(each["required"]) for each in objects)):
                tags = [_tags(each["properties"].get(key, {})) for each in objects]
                if all(tags) and sum(map(len, tags)) == len(set().union(*tags)):
                    return True
    return False


def _target(schema: Schema, root: Schema) -> Schema:
    if "$ref" not in schema:
        return schema
    _, section, key = unquote(schema["$ref"]).split("/")
    target: Schema = root[section][key]
    return target


def _tags(schema: Schema) -> set[object]:
    return {schema["const"]} if "const" in schema else set(schema.get("enum", ()))


def _intersects(schema: Schema) -> bool:
    """Whether one value must fit several descriptions, each of which may list only some of its properties."""
    several = isinstance(schema.get("allOf"), list) and len(schema["allOf"]) > 1
    return several or "oneOf" in schema or bool(_COMBINING & schema.keys() and len(_STRUCTURAL & schema.keys()) > 1)


def _close_object(schema: Schema) -> None:
    """A schema that lists properties gets those alone, unless it asks for others. Models otherwise invent more."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return
    asks_for_others = (_STRUCTURAL & schema.keys()) - {"properties", "required"}
    if not asks_for_others and all(isinstance(key, str) and key in properties for key in required):
        schema["additionalProperties"] = False
        schema.setdefault("type", "object")
