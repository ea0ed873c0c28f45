"""What Linux says of a process."""

import os
import re
from pathlib import Path


def memory_bytes(process: int | str, field: str) -> int:
    """A field of its status, such as VmRSS."""
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(kibibytes) * 1024


def mapped_files(process: int) -> set[Path]:
    """Its shared libraries are among these."""
    return set(map(Path, re.findall(r" (/.*)", Path(f"/proc/{process}/maps").read_text())))


def open_files(process: int) -> int:
    return len(os.listdir(f"/proc/{process}/fd"))


def thread_count(process: int) -> int:
    return len(os.listdir(f"/proc/{process}/task"))
