"""Checks of the values that callers pass, with errors that name the parameter."""

import contextlib
import difflib
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping

from paddle_infer.errors import KeywordError, RequestError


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


def check_size(name: str, value: object) -> int:
    """A number of bytes, or a text such as 512M."""
    if not isinstance(value, str):
        return check_integer(name, value, 1)
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", value.strip().upper())
    if not size:
        raise RequestError(f"{name} must be a size such as 512M or 2G, not {value!r}.")
    return check_integer(name, int(float(size[1]) * 1024 ** " KMGT".index(size[2] or " ")), 1)


def check_keywords(given: Iterable[str], known: Collection[str], noun: str, advice: Mapping[str, str]) -> None:
    """Names the nearest known keyword. `advice` is for other libraries' keywords, which no spelling leads from."""
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name.lower(), known, 1)
            guess = f"Did you mean {nearest[0]}?" if nearest else f"The {noun}s are {', '.join(known)}."
            raise KeywordError(f"There is no {noun} {name!r}. {advice.get(name, guess)}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise RequestError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
