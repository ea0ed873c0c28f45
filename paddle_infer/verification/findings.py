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
