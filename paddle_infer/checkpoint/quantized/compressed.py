"""compressed-tensors' format `pack-quantized`, for integer weights with float activations."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.checkpoint.quantized.matrix import PackedMatrix, unpack, word_count
from paddle_infer.checkpoint.quantized.parts import Method, Parts, in_runs, read_bits, read_group_size
from paddle_infer.checkpoint.settings import Settings

_FORMAT = "pack-quantized"


class _Scheme(NamedTuple):
    bits: int
    group_size: int | None
    is_symmetric: bool


def _read_scheme(group: Settings) -> _Scheme:
    group.forbid("input_activations", "output_activations")
    group.choice("format", _FORMAT, {_FORMAT: None})
    weights = group.section("weights")
    weights.choice("type", "int", {"int": None})
    weights.forbid("dynamic")
    is_grouped = weights.choice("strategy", "group", {"group": True, "channel": False})
    size = read_group_size(weights, None) if is_grouped else None
    return _Scheme(read_bits(weights, "num_bits", 8), size, weights.flag("symmetric", True))


def _zeros(parts: Parts, bits: int, shape: tuple[int, int], is_symmetric: bool) -> Callable[[], Array]:
    name, middle = "weight_zero_point", 1 << bits - 1
    if is_symmetric and name not in parts:
        return lambda: np.full(shape, middle, np.uint8)
    if parts.dtype(name) == "I8":  # Before they were packed too.
        signed = parts.integers(name, shape, "I8")
        return lambda: signed().view(np.uint8) + np.uint8(middle)
    words = parts.words(name, (word_count(shape[0], bits), shape[1]))
    return lambda: unpack(words().T, bits)[:, : shape[0]].T


def compressed_tensors(config: Settings) -> Method:
    config.choice("format", None, {_FORMAT: None, "mixed-precision": None})
    config.forbid("kv_cache_scheme", "transform_config", "moe_sparsity_config")
    config.section("sparsity_config").choice("format", "dense", {"dense": None})
    sections = config.section("config_groups")
    schemes = {_read_scheme(sections.section(name)) for name in sections.values}

    def open_matrix(parts: Parts) -> PackedMatrix:
        outputs, inputs = map(int, parts.integers("weight_shape", (2,), "I32", "I64")())
        (rows, words), (_, groups) = parts.matrix_shape("weight_packed"), parts.matrix_shape("weight_scale")
        # The shapes tell which scheme is this matrix's, without the classes of Torch that `targets` names.
        fitting = [it for it in schemes if (outputs, word_count(inputs, it.bits)) == (rows, words)]
        if not fitting:
            parts.refuse("weight_packed", f"has shape {[rows, words]}, which does not hold {[outputs, inputs]}")
        fitting = [it for it in fitting if in_runs(inputs, it.group_size)[1] == groups]
        layouts = {(it.bits, in_runs(inputs, it.group_size)[0]) for it in fitting}
        if len(layouts) != 1:
            parts.refuse("weight_scale", f"has {groups} groups, which fits {len(layouts)} of config_groups, not one")
        [(bits, size)] = layouts
        codes, scattered = parts.words("weight_packed", (rows, words)), None
        # An index that was never filled in is all -1.
        if "weight_g_idx" in parts and ((index := parts.group_index("weight_g_idx", inputs)) != -1).any():
            scattered = parts.if_scattered("weight_g_idx", index, size)
        return PackedMatrix(
            (outputs, inputs),
            bits,
            size,
            lambda wanted: unpack(codes()[wanted], bits)[:, :inputs],
            parts.floats("weight_scale", (outputs, groups)),
            _zeros(parts, bits, (outputs, groups), any(it.is_symmetric for it in fitting)),
            scattered,
        )

    return Method("compressed-tensors", "weight_packed", open_matrix)
