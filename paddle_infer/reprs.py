"""Short reprs for the dataclasses that users see."""

import reprlib
from dataclasses import MISSING, Field, fields
from typing import Any


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 200
        self.maxlist = self.maxtuple = self.maxdict = 8

    def repr_float(self, value: float, level: int) -> str:
        return repr(float(f"{value:.6g}"))

    def repr_bytes(self, value: bytes, level: int) -> str:
        return f"<{len(value)} bytes>"

    def repr_ndarray(self, array: Any, level: int) -> str:
        return f"<{array.dtype} array of shape {array.shape}>"


def short_repr(value: Any) -> str:
    """Leaves out the fields that are at their defaults, and abridges long texts, lists and arrays."""
    brief = _Brief()
    values = {each: getattr(value, each.name) for each in fields(value) if each.repr}
    shown = [f"{each.name}={brief.repr(held)}" for each, held in values.items() if not _is_default(each, held)]
    return f"{type(value).__name__}({', '.join(shown)})"


def _is_default(field: Field[Any], value: object) -> bool:
    default = field.default if field.default_factory is MISSING else field.default_factory()
    return type(value) is type(default) and value == default
