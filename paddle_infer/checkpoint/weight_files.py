"""Tells which files of a folder hold its weights."""

import os
from collections.abc import Callable
from pathlib import Path

from paddle_infer.checkpoint.settings import Settings
from paddle_infer.errors import CheckpointError
from paddle_infer.files import read_json

SAFETENSORS_FILE, TORCH_FILE, PADDLE_FILE = "model.safetensors", "pytorch_model.bin", "model_state.pdparams"
INDEX_SUFFIX = ".index.json"

_KINDS = (SAFETENSORS_FILE, TORCH_FILE, PADDLE_FILE)


def leading_file(folder: Path, exists: Callable[[str], bool] | None = None) -> str | None:
    """The weight file or index that the config names, or else the preferred one of those that there are."""
    exists = exists or (lambda name: os.path.lexists(folder / name))
    usual = (name for kind in _KINDS for name in (kind, kind + INDEX_SUFFIX) if exists(name))
    return _named_by_config(folder) or next(usual, None)


def weight_files(folder: Path) -> tuple[str, list[Path]]:
    """The kind of the weights, as the name that a single file of them usually has, and their files."""
    name = leading_file(folder)
    if name is None:
        raise CheckpointError(
            f"{folder} has no weights: none of {', '.join(_KINDS)}, nor an index of shards such as "
            f"{SAFETENSORS_FILE}{INDEX_SUFFIX}. Give a folder that `save_pretrained` wrote."
        )
    if not os.path.lexists(folder / name):
        raise CheckpointError(
            f"{folder / name} is missing, and config.json names it as transformers_weights. "
            "Copy it into the folder, or take that option out."
        )
    files = shard_names(folder / name) if name.endswith(INDEX_SUFFIX) else [name]
    kind = name.removesuffix(INDEX_SUFFIX)
    return kind if kind in _KINDS else SAFETENSORS_FILE, [folder / file for file in files]


def indexed_tensors(folder: Path) -> dict[str, str]:
    """Each tensor's shard. It is empty if the weights are one file."""
    name = leading_file(folder)
    return _weight_map(folder / name) if name and name.endswith(INDEX_SUFFIX) else {}


def shard_names(index: Path) -> list[str]:
    return sorted(set(_weight_map(index).values()))


def _weight_map(index: Path) -> dict[str, str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(_is_inside(name) for name in shards.values()):
        raise CheckpointError(f"{index} must map tensors to files in its own folder. Save it again.")
    return shards


def _named_by_config(folder: Path) -> str | None:
    config = Settings(read_json(folder / "config.json") if os.path.isfile(folder / "config.json") else {})
    name = config.values.get("transformers_weights")
    if name is None:
        return None
    if not (_is_inside(name) and name.removesuffix(INDEX_SUFFIX).endswith(".safetensors")):
        config.refuse("transformers_weights", "a safetensors file, or an index of them, inside the model's folder")
    return Path(name).as_posix()


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and not os.path.isabs(name) and ".." not in Path(name).parts
