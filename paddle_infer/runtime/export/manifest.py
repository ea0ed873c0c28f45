"""The file that marks a folder as an export and describes it."""

import json
import mmap
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import paddle
import xxhash

from paddle_infer.batch import BLOCK_TOKENS
from paddle_infer.card import POOLING_MODES, ModelCard
from paddle_infer.checkpoint.folder import MANIFEST_FILE
from paddle_infer.errors import CheckpointError, RequestError, some_of
from paddle_infer.files import read_json
from paddle_infer.preprocessing import Preprocessing
from paddle_infer.quantization import CODINGS
from paddle_infer.runtime.export.loop.inputs import loop_inputs
from paddle_infer.runtime.export.records import UnknownKeyError, from_json, to_json
from paddle_infer.runtime.export.upgrade import upgrade
from paddle_infer.runtime.inputs import KNOWN_STEP_INPUTS, packed_inputs, step_inputs, vision_inputs
from paddle_infer.specs import BACKENDS, WEIGHT_FORMATS, WHOLE, Shard
from paddle_infer.version import __version__

PROGRAM_STEM = "model"
VISION_STEM = "vision"
ENCODER_STEM = "encoder"
LOOP_STEM = "loop"
FORMAT_VERSION = 1
# Only for exports with several ranks: releases that know nothing of ranks must refuse those, and can read the others.
RANKS_FORMAT_VERSION = 2
# Only for exports that require more than the releases which ignore `requires` can do, so that those refuse them.
REQUIRES_FORMAT_VERSION = 3
_FEATURES_OF_VERSION_2 = {"native_ops", "tensor_parallel", "images", "cross_attention"}
_STEMS = (PROGRAM_STEM, VISION_STEM, ENCODER_STEM, LOOP_STEM)
_PROGRAM_FILE = re.compile(rf"({'|'.join(_STEMS)})(-rank(?P<rank>\d+))?\.(json|pdiparams)")
_WINDOW_BYTES = 64 << 20
# What an export may require of its reader, and whether one of this card and these ranks does.
_FEATURES: dict[str, Callable[[ModelCard, int], bool]] = {
    "native_ops": lambda card, _: card.backend != "portable",
    "tensor_parallel": lambda _, ranks: ranks > 1,
    "images": lambda card, _: card.vision is not None,
    "cross_attention": lambda card, _: card.vision is not None and card.vision.cross_attention,
    "patches": lambda card, _: card.vision is not None and card.vision.patches is not None,
    "rotary_axes": lambda card, _: card.rotary_axes is not None,
    "uint4": lambda card, _: card.weights == "uint4",
    "matrix_formats": lambda card, _: bool(card.other_formats),
    "long_rotary": lambda card, _: card.rotary_switch is not None,
    "quantization": lambda card, _: card.quantization is not None,  # Its matrices may have an `input_order`.
    "encoder": lambda card, _: card.encoder is not None,
    "embedding": lambda card, _: card.embedding is not None,
    "reranker": lambda card, _: card.reranker is not None,
}
# They lie beside `model`, with checksums of their own, because the first release refuses any new key inside it.
_SECTIONS = ("requires", "programs", "preprocessing", "calibration")
_NEWER = "Upgrade paddle-infer, or export the model again with this release."


@dataclass(frozen=True)
class Program:
    inputs: tuple[str, ...]  # In the order that it takes them.


@dataclass(frozen=True)
class Manifest:
    card: ModelCard
    programs: dict[str, Program]  # By the stem of their files.
    file_sizes: dict[str, int]
    ranks: int = 1
    checksums: dict[str, str] | None = None  # The first exports have none.
    is_edited: bool = False  # The manifest itself does not have its checksums.


def weighted_stems(card: ModelCard) -> list[str]:
    """Of the model's programs that have a file of weights."""
    return [PROGRAM_STEM, *[VISION_STEM] * bool(card.vision), *[ENCODER_STEM] * bool(card.encoder)]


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


def _section_checksum(section: object) -> str:
    """Of the values, so that it holds however the manifest is laid out."""
    return xxhash.xxh3_64_hexdigest(json.dumps(section, sort_keys=True).encode())


def _section_checksums(content: dict[str, Any]) -> dict[str, str]:
    return {name: _section_checksum(content[name]) for name in _SECTIONS if name in content}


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
    model.pop("calibration", None)
    for name in ("other_formats", "bidirectional"):
        if not model[name]:
            del model[name]
    programs = {PROGRAM_STEM: step_inputs(card)}
    if card.vision:
        del model["vision"]["preprocessing"]
        if not card.vision.patches:
            del model["vision"]["patches"]
        programs[VISION_STEM] = vision_inputs(card.vision)
    if card.encoder:
        programs[ENCODER_STEM] = packed_inputs(card)
    if folder / f"{LOOP_STEM}.json" in files:
        programs[LOOP_STEM] = loop_inputs(card)
    required = [name for name, is_needed in _FEATURES.items() if is_needed(card, ranks)]
    version = FORMAT_VERSION if ranks == 1 else RANKS_FORMAT_VERSION
    if not _FEATURES_OF_VERSION_2.issuperset(required):
        version = REQUIRES_FORMAT_VERSION
    content = {
        "format_version": version,
        **({} if version == FORMAT_VERSION else {"tensor_parallel": ranks}),
        "written_by": {"paddle-infer": __version__, "paddle": paddle.__version__},
        "requires": required,
        "block_tokens": BLOCK_TOKENS,
        "model": model,
        "programs": {stem: to_json(Program(tuple(inputs))) for stem, inputs in programs.items()},
        **({"preprocessing": to_json(card.vision.preprocessing)} if card.vision else {}),
        **({"calibration": card.calibration} if card.calibration else {}),
        "files": {file.name: file.stat().st_size for file in files},
        "checksums": {file.name: file_checksum(file) for file in files} | {MANIFEST_FILE: _section_checksum(model)},
    }
    content["section_checksums"] = _section_checksums(content)
    (folder / MANIFEST_FILE).write_text(json.dumps(content, indent=2) + "\n")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    content = read_json(path)
    try:
        _check_not_newer(folder, content)
        manifest = _parse(upgrade(content))
    except UnknownKeyError as key:
        raise CheckpointError(
            f"{path} has {key}, which this release does not know. If you added it, remove it. {_NEWER}"
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged ({error!r}). Export the model again.") from None
    fed = [("step", PROGRAM_STEM, KNOWN_STEP_INPUTS)]
    if manifest.card.encoder:
        fed.append(("encoder", ENCODER_STEM, frozenset(packed_inputs(manifest.card))))
    if manifest.card.vision and manifest.card.vision.patches:
        fed.append(("tower", VISION_STEM, frozenset(vision_inputs(manifest.card.vision))))
    for part, stem, known in fed:
        if unknown := [name for name in manifest.programs[stem].inputs if name not in known]:
            raise CheckpointError(
                f"The {part} of {folder} takes {some_of(unknown)}, which this release lacks. {_NEWER}"
            )
    return replace(manifest, is_edited=_is_edited(content))


def _check_not_newer(folder: Path, content: dict[str, Any]) -> None:
    """Requirements come first, as they say more than a version does."""
    required = from_json(tuple[str, ...], content.get("requires", []), "requires")
    if unknown := [name for name in required if name not in _FEATURES]:
        raise CheckpointError(f"{folder} requires {some_of(unknown)}, which this release lacks. {_NEWER}")
    version = content.get("format_version")
    if type(version) is int and version > REQUIRES_FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} is an export of format version {version}, newer than the version {REQUIRES_FORMAT_VERSION} "
            f"that this release reads. {_NEWER}"
        )


def _is_edited(content: dict[str, Any]) -> bool:
    checksums = content.get("checksums")
    if checksums is not None and checksums[MANIFEST_FILE] != _section_checksum(content["model"]):
        return True
    return bool(content.get("section_checksums", {}) != _section_checksums(content))


def _parse(content: dict[str, Any]) -> Manifest:
    ranks = content["tensor_parallel"]
    if type(ranks) is not int or ranks < 1 or (ranks > 1 and ranks > len(content["files"])):
        raise ValueError(f"tensor_parallel is {ranks!r}")
    if content["block_tokens"] != BLOCK_TOKENS:
        raise ValueError(f"block_tokens is {content['block_tokens']!r}")
    card = from_json(ModelCard, content["model"], "model")
    if "calibration" in content:
        card = replace(card, calibration=from_json(str, content["calibration"], "calibration"))
    if card.vision:
        preprocessing = from_json(Preprocessing, content["preprocessing"], "preprocessing")
        card = replace(card, vision=replace(card.vision, preprocessing=preprocessing))
    _check_card(card)
    programs = {stem: from_json(Program, each, f"programs.{stem}") for stem, each in content["programs"].items()}
    manifest = Manifest(card, programs, content["files"], ranks, content["checksums"])
    _check_listing(manifest)
    return manifest


def _check_card(card: ModelCard) -> None:
    cache = card.cache
    sizes = (card.vocab_size, card.context_length, card.embedding_width, card.weight_bytes, card.streamed_bytes)
    image_sizes = (card.vision.image_size, card.vision.feature_rows, card.vision.feature_width) if card.vision else ()
    if not all(size > 0 for size in (*sizes, *image_sizes, cache.layers, *cache.block_shape)):
        raise ValueError("a size is not a positive integer")
    if not all(0 <= token < card.vocab_size for token in card.eos_token_ids):
        raise ValueError("eos_token_ids are not in the vocabulary")
    is_backend = card.backend in BACKENDS and card.backend != "auto"
    if not is_backend or card.weights not in WEIGHT_FORMATS or cache.dtype not in ("float32", "float16"):
        raise ValueError("the backend or a number format is not known")
    if not {*card.other_formats} <= {*WEIGHT_FORMATS, *CODINGS}:
        raise ValueError(f"other_formats is {card.other_formats!r}")
    if card.rotary_switch is not None and not 0 < card.rotary_switch < 2**31:
        raise ValueError(f"rotary_switch is {card.rotary_switch!r}")
    if card.encoder and not 0 < card.encoder.context_length < 2**31:
        raise ValueError(f"encoder.context_length is {card.encoder.context_length!r}")
    if card.encoder and not 0 <= card.encoder.decoder_start_token_id < card.vocab_size:
        raise ValueError("encoder.decoder_start_token_id is not in the vocabulary")
    if (card.embedding and card.reranker) or (card.bidirectional and "generate" in card.jobs):
        raise ValueError("embedding, reranker and bidirectional disagree")
    if embedding := card.embedding:
        if not embedding.pooling or not {*embedding.pooling} <= {*POOLING_MODES}:
            raise ValueError(f"embedding.pooling is {embedding.pooling!r}")
        if embedding.default_prompt not in (None, *(prompt.name for prompt in embedding.prompts)):
            raise ValueError(f"embedding.default_prompt is {embedding.default_prompt!r}")
    if card.rotary_axes is not None and card.rotary_axes < 1:
        raise ValueError(f"rotary_axes is {card.rotary_axes!r}")
    if card.vision and (tower := card.vision.patches):
        tile = (card.vision.image_size, card.vision.feature_rows, card.vision.feature_width)
        if tile != (tower.patch_size * tower.merge, 1, card.embedding_width):
            raise ValueError("vision.patches disagrees with image_size, feature_rows or feature_width")
    marker = card.vision.image_token_id if card.vision else None
    if marker is not None and abs(marker) >= 2**31:
        raise ValueError(f"image_token_id is {marker!r}")


def _check_listing(manifest: Manifest) -> None:
    card, sizes, checksums, ranks = manifest.card, manifest.file_sizes, manifest.checksums, manifest.ranks
    if not isinstance(sizes, dict) or not all(type(size) is int for size in sizes.values()):
        raise ValueError("files does not give a size for each name")
    if any("/" in name or not name.isprintable() for name in sizes):
        raise ValueError("files has a name that no export holds")
    if checksums is not None and not (isinstance(checksums, dict) and checksums.keys() >= {*sizes, MANIFEST_FILE}):
        raise ValueError("checksums does not cover the files")
    stems = weighted_stems(card)
    shards = [Shard(rank, ranks) for rank in range(ranks)]
    needed = {f"{rank_stem(stem, s)}.{kind}" for stem in stems for s in shards for kind in ("json", "pdiparams")}
    if odd := sorted(needed ^ (set(filter(is_program_file, sizes)) - {f"{LOOP_STEM}.json"})):
        raise ValueError(f"files disagrees with tensor_parallel, vision and encoder about {odd[0]}")
    if odd := sorted({*stems, *[LOOP_STEM] * (f"{LOOP_STEM}.json" in sizes)} ^ manifest.programs.keys()):
        raise ValueError(f"programs disagrees with files about {odd[0]}")
