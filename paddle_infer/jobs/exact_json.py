"""JSON whose numbers are written back as they were read."""

import json
import secrets
from dataclasses import dataclass
from typing import Any

_MOST_DIGITS = 640  # Python may refuse to convert a longer integer.
_MARK = secrets.token_hex(16)  # In no text.


@dataclass(frozen=True, repr=False)
class Number:
    """A number that an int or a float would round, or spell in another way."""

    text: str

    def __repr__(self) -> str:
        return self.text


def loads(source: str | bytes, **options: Any) -> Any:
    return json.loads(source, parse_float=_float, parse_int=_integer, **options)


def dumps(value: object, **options: Any) -> str:
    # The encoder cannot be given finished text, so a number passes through it as a marked string.
    marked = json.dumps(value, default=lambda number: f"<{_MARK}{number.text}{_MARK}>", **options)
    return marked.replace(f'"<{_MARK}', "").replace(f'{_MARK}>"', "")


def _float(text: str) -> float | Number:
    return value if repr(value := float(text)) == text else Number(text)


def _integer(text: str) -> int | Number:
    return Number(text) if text == "-0" or len(text) > _MOST_DIGITS else int(text)
