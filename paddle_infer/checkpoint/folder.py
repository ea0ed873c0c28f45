"""Checks a model's folder before any file is read, so that none that would change the model is passed over."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

from paddle_infer.checkpoint.modules import SENTENCE_FILES
from paddle_infer.checkpoint.weight_files import INDEX_SUFFIX, leading_file, shard_names
from paddle_infer.errors import CheckpointError
from paddle_infer.files import GENERATION_FILE, NAMED_DEFAULT_FILE, PROCESSOR_FILES, TOKENIZER_FILES

CONFIG_FILES = ("config.json", "model_config.json")
PEFT_CONFIG, PADDLE_ADAPTER_CONFIG = "adapter_config.json", "lora_config.json"
ADAPTER_WEIGHTS = {  # For each kind of adapter's config, in order of preference.
    PEFT_CONFIG: ("adapter_model.safetensors", "adapter_model.bin"),
    PADDLE_ADAPTER_CONFIG: ("peft_model.safetensors.index.json", "lora_model_state.pdparams"),
}
SMALL_FILES = (
    *CONFIG_FILES,
    GENERATION_FILE,
    *ADAPTER_WEIGHTS,
    *TOKENIZER_FILES,
    NAMED_DEFAULT_FILE,
    *PROCESSOR_FILES,
    *SENTENCE_FILES,
)
MERGE_ADAPTER = "Merge it into the weights (in PEFT, with `merge_and_unload()`), and save them into an empty folder"

MANIFEST_FILE = "paddle_infer.json"
_EXPORT_SUFFIXES = (".json", ".pdiparams")
_VOCABULARIES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "sentencepiece.bpe.model", "spiece.model")
VOCABULARY_FILES = ("tokenizer.json", *_VOCABULARIES)


def is_export(folder: Path) -> bool:
    return os.path.exists(folder / MANIFEST_FILE)  # Unlike Path.exists, it takes a name that is too long.


def check_folder(folder: Path) -> None:
    """Many files are optional, so one that is there but cannot be opened would count as absent."""
    for name in _files_in_use(folder):
        check_file(folder / name)


def is_adapter(folder: Path) -> bool:
    """Whether it holds an adapter, and no model."""
    return any(os.path.exists(folder / name) for name in ADAPTER_WEIGHTS) and not has_model(folder)


def check_no_adapter_beside(folder: Path, has_weights: bool = False) -> None:
    """Nothing tells whether weights that lie beside an adapter have it merged into them already."""
    names = [name for name in ADAPTER_WEIGHTS if os.path.exists(folder / name)]
    if not names or not (has_weights or has_model(folder)):
        return
    choices = (
        "To apply it to these weights, give the model as the adapter too. If they are merged already, or to run "
        f"them alone, give a folder that has them and no {names[0]}."
    )
    if PEFT_CONFIG in names:
        raise CheckpointError(f"{folder} holds an adapter ({PEFT_CONFIG}) beside a whole model. {choices}")
    # PaddleNLP's merging script saves into the adapter's own folder, and earlier releases loaded that.
    warnings.warn(f"{folder} holds an adapter ({names[0]}), which is not applied. {choices}", stacklevel=2)


def adapter_leading_file(folder: Path, exists: Callable[[str], bool] | None = None) -> str | None:
    """The adapter's weight file, or the index of its shards."""
    exists = exists or (lambda name: os.path.lexists(folder / name))
    names = next((names for config, names in ADAPTER_WEIGHTS.items() if exists(config)), ())
    return next(filter(exists, names), None)


def adapter_files(folder: Path) -> list[Path]:
    if (name := adapter_leading_file(folder)) is None:
        usual = ", ".join(name for names in ADAPTER_WEIGHTS.values() for name in names)
        raise CheckpointError(f"{folder} has no adapter's weights: none of {usual}. Copy the whole adapter.")
    return [folder / file for file in (shard_names(folder / name) if name.endswith(INDEX_SUFFIX) else [name])]


def has_model(folder: Path) -> bool:
    return is_export(folder) or leading_file(folder) is not None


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
