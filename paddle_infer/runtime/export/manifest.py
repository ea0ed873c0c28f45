"""The file that marks a folder as an export and describes it."""

import json
import mmap
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import paddle
import xxhash

from paddle_infer.batch import BLOCK_TOKENS
from paddle_infer.card import CacheSpec, ModelCard, VisionCard
from paddle_infer.checkpoint.folder import MANIFEST_FILE
from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.files import read_json
from paddle_infer.processing.prompt_formats import FORMATS
from paddle_infer.specs import BACKENDS, WEIGHT_FORMATS, WHOLE, Shard
from paddle_infer.version import __version__

PROGRAM_STEM = "model"
VISION_STEM = "vision"
LOOP_STEM = "loop"
FORMAT_VERSION = 1
# Only for exports with several ranks: releases that know nothing of ranks must refuse those, and can read the others.
RANKS_FORMAT_VERSION = 2
_PROGRAM_FILE = re.compile(rf"({PROGRAM_STEM}|{VISION_STEM}|{LOOP_STEM})(-rank(?P<rank>\d+))?\.(json|pdiparams)")
_WINDOW_BYTES = 64 << 20


@dataclass(frozen=True)
class Manifest:
    card: ModelCard
    file_sizes: dict[str, int]
    ranks: int = 1
    checksums: dict[str, str] | None = None  # The first exports have none.
    is_edited: bool = False  # The card is not the one that the checksums were written with.


def rank_stem(stem: str, shard: Shard) -> str:
    return stem if shard.size == 1 else f"{stem}-rank{shard.rank}"


def is_program_file(name: str, shard: Shard = WHOLE) -> bool:
    """Whether it holds a program or weights: of the shard, if that is one of several."""
    match = _PROGRAM_FILE.fullmatch(name)
    return match is not None and (shard.size == 1 or match["rank"] == str(shard.rank))


def file_checksum(path: Path) -> str:
    """Maps the file a window at a time, as copying it would take about as long again."""
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        for start in range(0, size, _WINDOW_BYTES):
            length = min(_WINDOW_BYTES, size - start)
            with mmap.mmap(file.fileno(), length, mmap.MAP_PRIVATE, mmap.PROT_READ, offset=start) as window:
                digest.update(window)
    return digest.hexdigest()


def _card_checksum(model: dict[str, Any]) -> str:
    """Of the values, so that it holds however the manifest is laid out."""
    return xxhash.xxh3_64_hexdigest(json.dumps(model, sort_keys=True).encode())


def check_ranks(folder: Path, manifest: Manifest, asked: int) -> None:
    if asked != manifest.ranks:
        raise RequestError(
            f"{folder} was exported with tensor_parallel={manifest.ranks}, so it cannot run with {asked}. "
            "Leave tensor_parallel out, or export the checkpoint again with it."
        )


def write_manifest(folder: Path, card: ModelCard, ranks: int = 1) -> None:
    """Lists every file that is in the folder by now."""
    files = sorted(folder.iterdir())
    model = {name: value for name, value in asdict(card).items() if value is not None}
    content = {
        "format_version": FORMAT_VERSION if ranks == 1 else RANKS_FORMAT_VERSION,
        **({} if ranks == 1 else {"tensor_parallel": ranks}),
        "written_by": {"paddle-infer": __version__, "paddle": paddle.__version__},
        "block_tokens": BLOCK_TOKENS,
        "model": model,
        "files": {file.name: file.stat().st_size for file in files},
        "checksums": {file.name: file_checksum(file) for file in files} | {MANIFEST_FILE: _card_checksum(model)},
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
        sizes, checksums = content["files"], content.get("checksums")
        _check_listing(sizes, checksums, card, ranks)
        is_edited = checksums is not None and checksums[MANIFEST_FILE] != _card_checksum(model)
        return Manifest(card, sizes, ranks, checksums, is_edited)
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
    is_backend = card.backend in BACKENDS and card.backend != "auto"
    if not is_backend or card.weights not in WEIGHT_FORMATS or cache.dtype not in ("float32", "float16"):
        raise ValueError("the backend or a number format is not known")
    if not isinstance(card.family, str) or (card.vision and card.family not in FORMATS):
        raise ValueError(f"family is {card.family!r}")
    marker = card.vision.image_token_id if card.vision else None
    if marker is not None and not (type(marker) is int and abs(marker) < 2**31):
        raise ValueError(f"image_token_id is {marker!r}")


def _check_listing(sizes: object, checksums: object, card: ModelCard, ranks: int) -> None:
    if not isinstance(sizes, dict) or not all(type(size) is int for size in sizes.values()):
        raise ValueError("files does not give a size for each name")
    if any("/" in name or not name.isprintable() for name in sizes):
        raise ValueError("files has a name that no export holds")
    if checksums is not None and not (isinstance(checksums, dict) and checksums.keys() >= {*sizes, MANIFEST_FILE}):
        raise ValueError("checksums does not cover the files")
    stems = [PROGRAM_STEM, *[VISION_STEM] * bool(card.vision)]
    shards = [Shard(rank, ranks) for rank in range(ranks)]
    needed = {f"{rank_stem(stem, s)}.{kind}" for stem in stems for s in shards for kind in ("json", "pdiparams")}
    if odd := sorted(needed ^ (set(filter(is_program_file, sizes)) - {f"{LOOP_STEM}.json"})):
        raise ValueError(f"files disagrees with tensor_parallel and vision about {odd[0]}")
