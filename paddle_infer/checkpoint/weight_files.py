"""Tells which files of a folder hold its weights."""

from collections.abc import Callable
from pathlib import Path

from paddle_infer.errors import CheckpointError
from paddle_infer.files import read_json

SAFETENSORS_FILE, TORCH_FILE, PADDLE_FILE = "model.safetensors", "pytorch_model.bin", "model_state.pdparams"
INDEX_SUFFIX = ".index.json"

_KINDS = (SAFETENSORS_FILE, TORCH_FILE, PADDLE_FILE)


def leading_file(exists: Callable[[str], bool]) -> str | None:
    """The preferred one of the weight files and indices that there are."""
    return next((name for kind in _KINDS for name in (kind, kind + INDEX_SUFFIX) if exists(name)), None)


def weight_files(folder: Path) -> tuple[str, list[Path]]:
    """The kind of the weights, as the name that a single file of them has, and their files."""
    name = leading_file(lambda name: (folder / name).exists())
    if name is None:
        raise CheckpointError(
            f"{folder} has no weights: none of {', '.join(_KINDS)}, nor an index of shards such as "
            f"{SAFETENSORS_FILE}{INDEX_SUFFIX}. Give a folder that `save_pretrained` wrote."
        )
    files = shard_names(folder / name) if name.endswith(INDEX_SUFFIX) else [name]
    return name.removesuffix(INDEX_SUFFIX), [folder / file for file in files]


def shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(_is_file_name(name) for name in shards.values()):
        raise CheckpointError(f"{index} must map tensors to files in its own folder. Save it again.")
    return sorted(set(shards.values()))


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).name == name
