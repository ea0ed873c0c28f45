"""Lists the modules of a sentence-transformers folder, and the files that they add to a checkpoint."""

import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.weight_files import SAFETENSORS_FILE, TORCH_FILE
from paddle_infer.errors import CheckpointError
from paddle_infer.files import parse_json_value, read_bytes

MODULES_FILE, MODEL_SETTINGS_FILE = "modules.json", "config_sentence_transformers.json"
# The Transformer module's settings. Early releases named the file after the family.
TRANSFORMER_SETTINGS_FILES = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta"))
SENTENCE_FILES = (MODULES_FILE, MODEL_SETTINGS_FILE, *TRANSFORMER_SETTINGS_FILES)


class Module(NamedTuple):
    kind: str  # The class's name if it is one of sentence-transformers' own, or else its whole import path.
    path: str  # Its folder, within the model's.


def list_modules(folder: Path | None) -> list[Module]:
    """In the order that they run. It is empty for a folder without modules.json."""
    if folder is None or not os.path.exists(file := folder / MODULES_FILE):
        return []
    entries = parse_json_value(read_bytes(file), file)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise CheckpointError(f"{file} must hold a list of modules. Download or save it again.")
    return [_read_module(Settings(entry, f"{MODULES_FILE}: a module's ")) for entry in entries]


def module_files(folder: Path, exists: Callable[[str], bool] | None = None) -> list[str]:
    """The configs and weights in the modules' own folders. `exists` may stand for a repository's listing."""
    exists = exists or (lambda name: os.path.lexists(folder / name))
    names: list[str] = []
    for module in list_modules(folder):
        if module.path and module.kind in ("Pooling", "Dense", "Normalize"):
            names += filter(exists, [f"{module.path}/config.json"])
            names += [*filter(exists, (f"{module.path}/{name}" for name in (SAFETENSORS_FILE, TORCH_FILE)))][:1]
    return names


def _read_module(entry: Settings) -> Module:
    kind, path = entry.values.get("type"), entry.values.get("path", "")
    if not isinstance(kind, str):
        entry.refuse("type", "the name of a class")
    if not isinstance(path, str) or not path.isprintable() or path.startswith("/") or ".." in path.split("/"):
        entry.refuse("path", "a folder inside the model's")
    is_own = kind.startswith("sentence_transformers.")
    return Module(kind.rpartition(".")[2] if is_own else kind, "/".join(PurePosixPath(path).parts))
