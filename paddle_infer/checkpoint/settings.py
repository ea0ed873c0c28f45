"""Typed access to config.json, with errors that name the option."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from paddle_infer.errors import CheckpointError

T = TypeVar("T")

# Models compute in float32, and these leave it room.
SMALLEST, LARGEST = 1e-30, 1e30


@contextmanager
def ignored_if(exported: bool) -> Iterator[None]:
    """For an option that earlier releases passed over. Their exports must still open, so those get only a warning."""
    try:
        yield
    except CheckpointError as error:
        if not exported:
            raise
        warnings.warn(f"{error} The export runs without it, so its answers may differ from the model's.", stacklevel=3)


class Settings:
    """An option that is absent or null takes its default, as configs omit the values that equal it."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "config.json: ") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._nulls = values.keys() - self.values.keys()
        self._prefix = prefix

    def is_null(self, key: str) -> bool:
        """For the few options where null turns off what the default turns on."""
        return key in self._nulls

    def with_values(self, defaults: Mapping[str, Any], **overrides: Any) -> "Settings":
        """A default fills an absent option, and leaves a null one null."""
        return Settings({**defaults, **dict.fromkeys(self._nulls), **self.values, **overrides}, self._prefix)

    def only(self, *keys: str) -> "Settings":
        return Settings({key: value for key, value in self.as_dict().items() if key in keys}, self._prefix)

    def as_dict(self) -> dict[str, Any]:
        return dict.fromkeys(self._nulls) | self.values

    def label(self, key: str) -> str:
        """The option with its file and section, for a message."""
        return self._prefix + key

    def refuse(self, key: str, expected: str) -> NoReturn:
        found = f"is {self.values[key]!r}" if key in self.values else "is missing"
        raise CheckpointError(f"{self.label(key)} {found}, which is not supported. It must be {expected}.")

    def spelling(self, *keys: str) -> str:
        """The first of an option's names that is present."""
        return next((key for key in keys if key in self.values), keys[0])

    def size(self, key: str, default: int | None = None, highest: int = 2**24) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or not 0 < value <= highest:
            self.refuse(key, f"an integer from 1 to {highest}")
        return value

    def number(
        self, key: str, default: float | None = None, lowest: float = SMALLEST, highest: float = LARGEST
    ) -> float:
        value: Any = self.values.get(key, default)
        if type(value) not in (int, float) or not lowest <= value <= highest:
            self.refuse(key, f"a number from {lowest:g} to {highest:g}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "true or false")
        return value

    def choice(self, key: str, default: str | None, choices: Mapping[str, T]) -> T:
        value = self.values.get(key, default)
        if not isinstance(value, str) or value not in choices:
            self.refuse(key, "one of " + ", ".join(choices))
        return choices[value]

    def token_ids(self, key: str, default: tuple[int, ...]) -> tuple[int, ...]:
        value = self.values.get(key, list(default))
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            self.refuse(key, "a token id or a list of them")
        return tuple(ids)

    def section(self, key: str) -> "Settings":
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "an object")
        return Settings(value, f"{self._prefix}{key}.")

    def forbid(self, *keys: str) -> None:
        """Refuses options that would change the answer and are not implemented."""
        for key in keys:
            if self.values.get(key):
                self.refuse(key, "absent or false")

    def quotient(self, key: str, dividend: int, divisor: int) -> int:
        """`dividend` over `divisor`, which is the value of `key`."""
        if dividend % divisor:
            self.refuse(key, f"a divisor of {dividend}")
        return dividend // divisor
