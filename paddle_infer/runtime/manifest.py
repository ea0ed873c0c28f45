"""The file that marks a folder as an export and describes it."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

import paddle

from paddle_infer.batch import BLOCK_TOKENS
from paddle_infer.config import BACKENDS, WEIGHT_FORMATS, CacheSpec, ModelCard, Shard, VisionCard
from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.files import read_json
from paddle_infer.version import __version__

MANIFEST_FILE = "paddle_infer.json"
PROGRAM_STEM = "model"
VISION_STEM = "vision"
LOOP_STEM = "loop"
FORMAT_VERSION = 1
# Only for exports with several ranks: releases that know nothing of ranks must refuse those, and can read the others.
RANKS_FORMAT_VERSION = 2


@dataclass(frozen=True)
class Manifest:
    card: ModelCard
    file_sizes: dict[str, int]
    ranks: int = 1


def rank_stem(stem: str, shard: Shard) -> str:
    return stem if shard.size == 1 else f"{stem}-rank{shard.rank}"


def check_ranks(folder: Path, manifest: Manifest, asked: int) -> None:
    if asked != manifest.ranks:
        raise RequestError(
            f"{folder} was exported with tensor_parallel={manifest.ranks}, so it cannot run with {asked}. "
            "Leave tensor_parallel out, or export the checkpoint again with it."
        )


def is_export(folder: Path) -> bool:
    return os.path.exists(folder / MANIFEST_FILE)  # Unlike Path.exists, it takes a name that is too long.


def write_manifest(folder: Path, card: ModelCard, ranks: int = 1) -> None:
    """Lists every file that is in the folder by now."""
    content = {
        "format_version": FORMAT_VERSION if ranks == 1 else RANKS_FORMAT_VERSION,
        **({} if ranks == 1 else {"tensor_parallel": ranks}),
        "written_by": {"paddle-infer": __version__, "paddle": paddle.__version__},
        "block_tokens": BLOCK_TOKENS,
        "model": {name: value for name, value in asdict(card).items() if value is not None},
        "files": {file.name: file.stat().st_size for file in sorted(folder.iterdir())},
    }
    (folder / MANIFEST_FILE).write_text(json.dumps(content, indent=2) + "\n")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    content = read_json(path)
    version = content.get("format_version")
    if type(version) is int and version > RANKS_FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} is an export of format version {version}, newer than the version {RANKS_FORMAT_VERSION} that "
            "this release reads. Upgrade paddle-infer, or export the model again with this release."
        )
    try:
        if version not in (FORMAT_VERSION, RANKS_FORMAT_VERSION):
            raise ValueError(f"format_version is {version!r}")
        ranks = 1 if version == FORMAT_VERSION else content["tensor_parallel"]
        if version == RANKS_FORMAT_VERSION and not (type(ranks) is int and 1 < ranks <= len(content["files"])):
            raise ValueError(f"tensor_parallel is {ranks!r}")
        model, cache = content["model"], content["model"]["cache"]
        cache_spec = CacheSpec(cache["layers"], tuple(cache["block_shape"]), cache["dtype"])
        vision = VisionCard(**model["vision"]) if "vision" in model else None
        card = ModelCard(
            **model | {"cache": cache_spec, "vision": vision, "eos_token_ids": tuple(model["eos_token_ids"])}
        )
        if content["block_tokens"] != BLOCK_TOKENS:
            raise ValueError(f"block_tokens is {content['block_tokens']!r}")
        _check_card(card)
        return Manifest(card, dict(content["files"]), ranks)
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged ({error!r}). Export the model again.") from None


def _check_card(card: ModelCard) -> None:
    cache = card.cache
    sizes = (card.vocab_size, card.context_length, card.embedding_width, card.weight_bytes, card.streamed_bytes)
    image_sizes = (card.vision.image_size, card.vision.feature_rows, card.vision.feature_width) if card.vision else ()
    if not all(type(size) is int and size > 0 for size in (*sizes, *image_sizes, cache.layers, *cache.block_shape)):
        raise ValueError("a size is not a positive integer")
    if not all(type(token) is int and 0 <= token < card.vocab_size for token in card.eos_token_ids):
        raise ValueError("eos_token_ids are not in the vocabulary")
    if card.backend not in BACKENDS or card.weights not in WEIGHT_FORMATS or cache.dtype not in ("float32", "float16"):
        raise ValueError("the backend or a number format is not known")


def check_files(folder: Path, manifest: Manifest) -> None:
    for name, size in manifest.file_sizes.items():
        file = folder / name
        if not file.is_file():
            raise CheckpointError(f"{file} is missing. Copy the whole exported folder, or export the model again.")
        # The tokenizer's files are text, which their readers check and which users may edit.
        is_program = file.stem.partition("-rank")[0] in (PROGRAM_STEM, VISION_STEM, LOOP_STEM)
        if is_program and file.stat().st_size != size:
            raise CheckpointError(
                f"{file} is cut off or changed: it has {file.stat().st_size} bytes, not {size}. "
                "Copy the exported folder again, or export the model again."
            )
