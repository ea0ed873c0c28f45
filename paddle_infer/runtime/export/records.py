"""Turns a manifest's JSON into frozen dataclasses and back. A field's annotation says what it may hold."""

import reprlib
from dataclasses import MISSING, fields, is_dataclass
from types import UnionType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

T = TypeVar("T")


class UnknownKeyError(Exception):
    """Its text is the key's path."""


def to_json(value: Any) -> Any:
    """Leaves out the fields that have their default, so that a release from before a field reads the rest."""
    if is_dataclass(value):
        changed = (field.name for field in fields(value) if getattr(value, field.name) != field.default)
        return {name: to_json(getattr(value, name)) for name in changed}
    return list(value) if isinstance(value, tuple) else value


def from_json(kind: type[T], value: object, path: str) -> T:
    """Raises ValueError or UnknownKeyError, which name the value by its `path`."""
    return cast(T, _read(kind, value, path))


def _read(kind: Any, value: object, path: str) -> object:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:  # Only `X | None`.
        return None if value is None else _read(arguments[0], value, path)
    if origin is tuple and isinstance(value, list):
        return tuple(_read(arguments[0], each, path) for each in value)
    if is_dataclass(kind) and isinstance(value, dict):
        return _read_record(kind, value, path)
    if origin is Literal and value in arguments:
        return value
    if kind in (int, float, bool) and (type(value) is kind or (kind, type(value)) == (float, int)):
        return value
    if kind is str and isinstance(value, str) and value.encode(errors="ignore").decode() == value:  # No surrogates.
        return value
    raise ValueError(f"{path} is {reprlib.repr(value)}")


def _read_record(kind: Any, values: dict[str, object], path: str) -> object:
    known = {field.name: field for field in fields(kind)}
    if unknown := [key for key in values if key not in known]:
        raise UnknownKeyError(f"{path}.{unknown[0]}")
    if missing := [name for name, field in known.items() if field.default is MISSING and name not in values]:
        raise ValueError(f"{path}.{missing[0]} is missing")
    read = {name: _read(known[name].type, value, f"{path}.{name}") for name, value in values.items()}
    try:
        return kind(**read)
    except ValueError as error:
        raise ValueError(f"in {path}, {error}") from None
