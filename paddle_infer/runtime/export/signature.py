"""Compares a manifest with the programs that it describes, by reading their JSON."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddle_infer.card import ModelCard, PatchCard
from paddle_infer.checkpoint.folder import MANIFEST_FILE
from paddle_infer.errors import CheckpointError
from paddle_infer.files import read_json
from paddle_infer.quantization import QUANTIZED_FORMATS
from paddle_infer.runtime.export.manifest import ENCODER_STEM, PROGRAM_STEM, VISION_STEM, Manifest, rank_stem
from paddle_infer.specs import Shard

_Op = dict[str, Any]
_Comparison = tuple[str, object, object]  # A field's name, its value in the manifest, and in the program.
_ANY_SIZE = -1


def check_agreement(folder: Path, manifest: Manifest, shard: Shard) -> None:
    compare = {PROGRAM_STEM: _compare_step, VISION_STEM: _compare_vision, ENCODER_STEM: _compare_packed}
    for stem, listed in manifest.programs.items():
        file = folder / f"{rank_stem(stem, shard)}.json"
        content = read_json(file)
        try:
            program = _Program(content)
            comparisons = list(compare[stem](manifest.card, program)) if stem in compare else []
            comparisons.append((f"programs.{stem}.inputs", list(listed.inputs), list(program.inputs)))
        except (LookupError, TypeError, ValueError, AttributeError):
            raise CheckpointError(f"{file} is not a program of an export. Export the model again.") from None
        for field, stated, found in comparisons:
            if found not in (stated, _ANY_SIZE):
                raise CheckpointError(
                    f"{folder / MANIFEST_FILE} is damaged: its {field} is {stated!r}, but {file.name} has {found!r}. "
                    "Undo the change, or export the model again."
                )


class _Program:
    """In Paddle's format, an op has a kind ("#"), attributes ("A"), inputs ("I") and outputs ("O"), numbered by "%"."""

    def __init__(self, content: dict[str, Any]) -> None:
        ops = content["program"]["regions"][0]["blocks"][0]["ops"]
        self.ops: list[_Op] = [op for op in ops if op["#"] != "p"]
        self.weights: dict[int, list[int]] = {op["O"]["%"]: _shape(op["O"]) for op in ops if op["#"] == "p"}
        self.weight_types = Counter(op["O"]["TT"]["D"][0]["#"] for op in ops if op["#"] == "p")
        self.inputs = {_attribute(op, "name"): op for op in self.ops if op["#"] == "1.data"}
        self.outputs = [_shape(op["O"][0]) for op in self.ops if op["#"] == "1.fetch"]

    def input_shape(self, name: str) -> list[int]:
        return _shape(self.inputs[name]["O"][0])

    def readers(self, op: _Op) -> list[_Op]:
        return [each for each in self.ops if {"%": op["O"][0]["%"]} in each["I"]]


def _shape(value: dict[str, Any]) -> list[int]:
    return list(value["TT"]["D"][1])


def _attribute(op: _Op, name: str) -> Any:
    return {each["N"]: each["AT"].get("D") for each in op["A"]}[name]


def _options(native_op: _Op) -> dict[str, str]:
    return dict(word.split("=") for word in _attribute(native_op, "options").split())


def _compare_packed(card: ModelCard, program: _Program) -> Iterator[_Comparison]:
    """For any program that takes packed tokens and the cache."""
    layers, _, *block_shape = program.input_shape("cache")
    yield "embedding_width", card.embedding_width, program.input_shape("embeds")[1]
    yield "cache.layers", card.cache.layers, layers
    yield "cache.block_shape", list(card.cache.block_shape), block_shape
    yield "cache.dtype", card.cache.dtype, _attribute(program.inputs["cache"], "dtype")
    yield from _compare_storage(card, program)


def _compare_step(card: ModelCard, program: _Program) -> Iterator[_Comparison]:
    yield "embedding.width" if card.embedding else "vocab_size", card.output_width, program.outputs[0][1]
    yield from _compare_packed(card, program)
    yield "encoder", card.encoder is not None, "cross_lengths" in program.inputs
    yield "vision.cross_attention", bool(card.vision and card.vision.cross_attention), "memory" in program.inputs
    has_axes = "rotary_positions" in program.inputs
    yield "rotary_axes", card.rotary_axes, program.input_shape("rotary_positions")[1] if has_axes else None
    for rows in _learned_positions(program):
        if card.context_length > rows:  # A shorter context is a limit that a user may choose.
            yield "context_length", card.context_length, rows


def _compare_storage(card: ModelCard, program: _Program) -> Iterator[_Comparison]:
    stacks = [_options(op) for op in program.ops if "paddle_infer_transformer" in op["#"]]
    if not stacks:
        yield "backend", card.backend, "portable"
        stored = _portable_format(program.weight_types)
        # 16-bit weights are stored as float32, and the types of mixed weights do not tell which format is the usual.
        if (stored in QUANTIZED_FORMATS or card.weights in QUANTIZED_FORMATS) and not card.other_formats:
            yield "weights", card.weights, stored
        return
    yield "weights", card.weights, stacks[0]["format"]
    # Quantised matrices are packed as for the CPU.
    if not (card.backend == "cuda" and (card.weights in QUANTIZED_FORMATS or card.other_formats)):
        yield "backend", card.backend, "cuda" if "plain" in stacks[0] else "cpu"


def _portable_format(types: Counter[str]) -> str:
    """A matrix of 4 bits is a tensor of bytes, with one of float16 for its scales and perhaps one for its offsets."""
    if types["0.t_ui8"]:
        return "uint4" if types["0.t_f16"] > types["0.t_ui8"] else "int4"
    return "int8" if types["0.t_i8"] else "float32"


def _learned_positions(program: _Program) -> Iterator[int]:
    """The rows of the table that positions are looked up in, if there is one."""
    for op in program.readers(program.inputs["positions"]):
        if "paddle_infer_embed" in op["#"]:
            yield int(_options(op)["outputs"])
        elif op["#"] == "1.clip":
            tables = [gather["I"][0]["%"] for gather in program.readers(op) if gather["#"] == "1.gather"]
            yield from (program.weights[table][0] for table in tables if table in program.weights)


def _compare_vision(card: ModelCard, program: _Program) -> Iterator[_Comparison]:
    assert card.vision is not None
    yield "vision.patches", card.vision.patches is not None, "patches" in program.inputs
    if card.vision.patches and "patches" in program.inputs:
        yield from _compare_patches(card.vision.patches, program)
    if "pixels" not in program.inputs:
        return
    rows, width = program.outputs[0]
    yield "vision.image_size", card.vision.image_size, program.input_shape("pixels")[1]
    yield "vision.feature_rows", card.vision.feature_rows, rows
    yield "vision.feature_width", card.vision.feature_width, width


def _compare_patches(card: PatchCard, program: _Program) -> Iterator[_Comparison]:
    table = program.input_shape("position_weights")[1] if "position_weights" in program.inputs else 0
    yield "vision.patches.patch_size", card.patch_size, math.isqrt(program.input_shape("patches")[1] // 3)
    yield "vision.patches.width", card.width, program.input_shape("hidden")[1]
    yield "vision.patches.position_side", card.position_side, math.isqrt(table)
    yield "vision.patches.layers", card.layers, _branchings(program.ops) - 2  # Three stages are not layers.


def _branchings(ops: list[_Op]) -> int:
    branchings = [op for op in ops if op["#"] == "1.if"]
    return len(branchings) + sum(_branchings(it["blocks"][0]["ops"]) for op in branchings for it in op["regions"])
