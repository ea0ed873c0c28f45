"""Tells a GGUF file by its name, and finds the parts of one that is split. It imports nothing slow."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from paddle_infer.errors import CheckpointError

SUFFIX = ".gguf"
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_NOT_A_MODEL = re.compile(r"\b(mmproj|imatrix)", re.IGNORECASE)  # An image encoder, or a quantiser's statistics.


def has_gguf_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def is_gguf(path: Path) -> bool:
    """By its name, or else by its first bytes: Ollama and the hub's cache name their files by a digest."""
    if not os.path.isfile(path):
        return False
    if has_gguf_suffix(path.name):
        return True
    try:
        with path.open("rb") as stream:
            return stream.read(4) == b"GGUF"
    except OSError:
        return False


def part_names(name: str) -> list[str]:
    """All the files of the model that this one belongs to, in order."""
    match = _PART.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{index:05}-of-{match[3]}{match[4]}" for index in range(1, int(match[3]) + 1)]


def gguf_parts(file: Path) -> list[Path]:
    return [file.with_name(name) for name in part_names(file.name)]


def gguf_models(names: Iterable[str]) -> list[str]:
    """The first file of each model among these."""
    files = (name for name in names if has_gguf_suffix(name) and not os.path.basename(name).startswith("."))
    return sorted({part_names(name)[0] for name in files if not _NOT_A_MODEL.search(os.path.basename(name))})


def only_gguf(place: str | Path, names: Iterable[str]) -> str | None:
    """The one model among the files of a folder or a repository, if there is any."""
    models = gguf_models(names)
    if len(models) > 1:
        raise CheckpointError(
            f"{place} holds several GGUF models: {', '.join(models)}. Give one of them, as in {place}/{models[0]}."
        )
    return models[0] if models else None
