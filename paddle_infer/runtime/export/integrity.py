"""Compares an export's files with its manifest. Programs and weights must be as written; side files may be edited."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from paddle_infer.checkpoint.folder import MANIFEST_FILE
from paddle_infer.errors import CheckpointError
from paddle_infer.files import NAMED_DEFAULT_FILE, PROCESSOR_FILES, TOKENIZER_FILES
from paddle_infer.runtime.export.bundle import is_bundled_file
from paddle_infer.runtime.export.manifest import Manifest, file_checksum, is_program_file
from paddle_infer.specs import WHOLE, Shard

Edit = Literal["changed", "added", "removed"]
_REMEDY = "Copy the exported folder again, or export the model again."


def check_sizes(folder: Path, manifest: Manifest) -> None:
    for name in filter(is_program_file, manifest.file_sizes):
        file, size = folder / name, manifest.file_sizes[name]
        if not file.is_file():
            raise CheckpointError(f"{file} is missing. Copy the whole exported folder, or export the model again.")
        if (found := file.stat().st_size) != size:
            raise CheckpointError(f"{file} is cut off or changed: it has {found} bytes, not {size}. {_REMEDY}")


def damaged_programs(folder: Path, manifest: Manifest, shard: Shard = WHOLE) -> list[str]:
    """The shard's programs and weights that do not have their checksums."""
    names = [name for name in manifest.file_sizes if is_program_file(name, shard)]
    return [name for name in names if _differs(folder, manifest, name)]


def check_checksums(folder: Path, manifest: Manifest, shard: Shard) -> None:
    if damaged := damaged_programs(folder, manifest, shard):
        raise CheckpointError(
            f"{folder / damaged[0]} is damaged or changed: its checksum is not the one that was exported. {_REMEDY}"
        )


def find_edits(folder: Path, manifest: Manifest, candidates: Iterable[str]) -> dict[str, Edit]:
    """What became of the side files and the manifest, and which of the `candidates` have been added."""
    edits: dict[str, Edit] = {MANIFEST_FILE: "changed"} if manifest.is_edited else {}
    # Python leaves its cache in the folder when a program imports the bundled script.
    for name in sorted({*manifest.file_sizes, *candidates} - {MANIFEST_FILE, "__pycache__"}):
        if name not in manifest.file_sizes:
            if os.path.lexists(folder / name):
                edits[name] = "added"
        elif not is_program_file(name):
            if not os.path.exists(folder / name):
                edits[name] = "removed"
            elif _differs(folder, manifest, name):
                edits[name] = "changed"
    return edits


def describe_edits(edits: dict[str, Edit]) -> str:
    return ", ".join(f"{name} was {edit}" for name, edit in edits.items())


def warn_of_edits(folder: Path, manifest: Manifest) -> None:
    """Only files that a load reads are named: a README or a bundled script changes no answer."""
    found = find_edits(folder, manifest, (*TOKENIZER_FILES, NAMED_DEFAULT_FILE, *PROCESSOR_FILES))
    if edits := {name: edit for name, edit in found.items() if not is_bundled_file(name)}:
        logging.getLogger("paddle_infer").warning(
            "%s is not as it was exported: %s. It runs as it is now. If that was not meant, copy or export it again.",
            folder,
            describe_edits(edits),
        )


def _differs(folder: Path, manifest: Manifest, name: str) -> bool:
    """Without checksums, only the size can tell."""
    file = folder / name
    try:
        if not file.is_file() or file.stat().st_size != manifest.file_sizes[name]:
            return True
        return manifest.checksums is not None and file_checksum(file) != manifest.checksums[name]
    except OSError as error:
        raise CheckpointError(f"Cannot read {file}: {error.strerror}. Check the folder's files.") from None
