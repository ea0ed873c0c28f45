"""Checks of the values that callers pass, with errors that name the parameter."""

import contextlib
import math
import numbers
from collections.abc import Callable, Collection

from paddle_infer.errors import RequestError


def check_integer(name: str, value: object, lowest: int, highest: float = math.inf) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and lowest <= int(value) <= highest:
        return int(value)
    span = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
    raise RequestError(f"{name} must be an integer {span}, not {value!r}.")


def check_number(name: str, value: object, expected: str, holds: Callable[[float], bool]) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):  # An integer too large for a float.
            if math.isfinite(value) and holds(float(value)):
                return float(value)
    raise RequestError(f"{name} must be {expected}, not {value!r}.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be True or False, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise RequestError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
