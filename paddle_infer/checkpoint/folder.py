"""Checks a model's folder before any file is read, so that none that would change the model is passed over."""

import os
from pathlib import Path

from paddle_infer.checkpoint.weight_files import leading_file
from paddle_infer.errors import CheckpointError
from paddle_infer.files import PROCESSOR_FILES, TOKENIZER_FILES

CONFIG_FILES = ("config.json", "model_config.json")
ADAPTER_FILE = "adapter_config.json"
SMALL_FILES = (
    *CONFIG_FILES,
    "generation_config.json",
    ADAPTER_FILE,
    *TOKENIZER_FILES,
    "additional_chat_templates/default.jinja",
    *PROCESSOR_FILES,
)
MERGE_ADAPTER = "Merge it into the weights (in PEFT, with `merge_and_unload()`), and save them into an empty folder"

MANIFEST_FILE = "paddle_infer.json"
_EXPORT_SUFFIXES = (".json", ".pdiparams")
_VOCABULARIES = ("vocab.json", "merges.txt", "tokenizer.model", "sentencepiece.bpe.model")


def is_export(folder: Path) -> bool:
    return os.path.exists(folder / MANIFEST_FILE)  # Unlike Path.exists, it takes a name that is too long.


def is_gguf(path: Path) -> bool:
    """Such a file holds a whole model, and goes wherever a model's folder does."""
    return path.suffix.lower() == ".gguf" and os.path.isfile(path)


def check_folder(folder: Path) -> None:
    """Many files are optional, so one that is there but cannot be opened would count as absent."""
    for name in _files_in_use(folder):
        check_file(folder / name)
    check_no_adapter(folder)


def check_no_adapter(folder: Path) -> None:
    if os.path.exists(folder / ADAPTER_FILE):
        raise CheckpointError(
            f"{folder} holds an adapter ({ADAPTER_FILE}), and adapters are not applied. {MERGE_ADAPTER}. "
            f"To run the base model alone, give a folder that has its weights and no {ADAPTER_FILE}."
        )


def check_file(path: Path) -> None:
    """It may be absent."""
    check_links(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise CheckpointError(f"{path} is not a regular file. Put the model's own file in its place.")


def check_links(path: Path) -> None:
    """Refuses a path that is a dangling link, or leads through one."""
    for part in (path, *path.parents):
        if os.path.exists(part):
            return
        if os.path.islink(part):
            raise CheckpointError(
                f"{part} is a link to {os.readlink(part)}, which is missing or cannot be reached. Restore that, or "
                "copy the model again with its links followed (`cp -rL`)."
            )


def _files_in_use(folder: Path) -> list[str]:
    """Not those that another file supersedes: a partial checkout may leave them as links."""
    unused = _VOCABULARIES if os.path.exists(folder / "tokenizer.json") else ()
    names = [MANIFEST_FILE, *(name for name in SMALL_FILES if name not in unused)]
    if os.path.exists(folder / MANIFEST_FILE):
        return names + [path.name for path in folder.glob("*") if path.suffix in _EXPORT_SUFFIXES]
    weights = leading_file(folder)
    return [*names, weights] if weights else names
