"""Checksums by which a resumed run knows its model and its images."""

import hashlib
import os
from collections import defaultdict
from pathlib import Path

from paddle_infer.checkpoint.folder import MANIFEST_FILE, SMALL_FILES, adapter_files, is_export
from paddle_infer.checkpoint.gguf.files import gguf_parts, is_gguf
from paddle_infer.checkpoint.modules import module_files
from paddle_infer.checkpoint.weight_files import leading_file, weight_files
from paddle_infer.errors import CheckpointError
from paddle_infer.files import PROCESSOR_FILES, TOKENIZER_FILES
from paddle_infer.progress import progress_bar

_BLOCK_BYTES = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def image_checksum(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()[:16]


def model_checksums(folder: Path) -> dict[str, str]:
    """One for each part of the model. They cover every byte of the files that the loader reads, and no other file."""
    if is_gguf(folder):  # Its parts are the whole model, under any name.
        return _checksums(folder, {str(index): (path, "weights") for index, path in enumerate(gguf_parts(folder))})
    return _checksums(folder, {name: (folder / name, part) for name, part in _files_by_part(folder).items()})


def adapter_checksum(folder: Path) -> str:
    """Of its config and its tensors, and of any tokenizer or processor of its own."""
    names = [*(os.path.relpath(path, folder) for path in adapter_files(folder)), *SMALL_FILES]
    files = {name: (folder / name, "adapter") for name in names if os.path.isfile(folder / name)}
    return _checksums(folder, files)["adapter"]


def _checksums(folder: Path, files: dict[str, tuple[Path, str]]) -> dict[str, str]:
    """`files` has a path and a part for each name. A part's checksum covers its files' names too."""
    from paddle_infer.runtime.export.manifest import file_checksum  # It imports Paddle.

    lines: dict[str, str] = defaultdict(str)
    try:
        total = sum(os.path.getsize(path) for path, _ in files.values())
        with progress_bar("Reading the model", total) as advance:
            for name, (path, part) in sorted(files.items()):
                lines[part] += f"{name!a} {file_checksum(path)}\n"
                advance(os.path.getsize(path))
    except OSError as error:
        raise _unreadable(folder, error) from None
    return {part: hashlib.sha256(listing.encode()).hexdigest()[:8] for part, listing in lines.items()}


def sampled_checksum(folder: Path) -> str:
    """Of the config and samples of the weights. Rows without `checksums` have only this, so it must never change."""

    def matching(*patterns: str) -> list[Path]:
        return [path for pattern in patterns for path in folder.glob(pattern) if os.path.isfile(path)]

    digest = hashlib.blake2b(digest_size=4)
    weights = matching("*.safetensors", "*.pdiparams") or matching("*.pdparams", "pytorch_model*.bin")
    config = matching("config.json") or matching("model_config.json")
    try:
        for path in gguf_parts(folder) if is_gguf(folder) else sorted(weights + config):
            with path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise _unreadable(folder, error) from None
    return digest.hexdigest()


def _files_by_part(folder: Path) -> dict[str, str]:
    """From the loader's own lists, which also decide what is downloaded. A file that is missing is its to report."""
    from paddle_infer.runtime.export.manifest import read_manifest

    if is_export(folder):
        parts = dict.fromkeys(read_manifest(folder).file_sizes, "programs") | {MANIFEST_FILE: "config"}
    elif leading := leading_file(folder):
        shards = [os.path.relpath(path, folder) for path in weight_files(folder)[1]]
        parts = dict.fromkeys([leading, *shards], "weights") | dict.fromkeys(module_files(folder), "modules")
    else:
        parts = {}
    parts |= {name: _part_of(name) for name in SMALL_FILES}
    return {name: part for name, part in parts.items() if os.path.isfile(folder / name)}


def _part_of(name: str) -> str:
    if "chat_template" in name:
        return "template"
    return "tokenizer" if name in TOKENIZER_FILES else "preprocessing" if name in PROCESSOR_FILES else "config"


def _unreadable(folder: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"Cannot read {error.filename or folder}: {error.strerror}. Check the folder's files.")
