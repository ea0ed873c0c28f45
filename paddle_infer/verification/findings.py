"""What a check reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "FAILED", "skipped", "measured"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    summary: str
    details: Sequence[str] = ()


def some_of(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
