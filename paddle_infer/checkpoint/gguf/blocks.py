"""Turns the blocks of GGUF's quantised types into levels, scales and offsets."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

from paddle_infer.batch import Array
from paddle_infer.quantization import CODINGS, GROUP, MatrixFormat, QuantizedMatrix

_CHUNK_VALUES = 1 << 18  # The temporaries stay in the processor's cache.

# From [blocks, bytes]: int8 levels, then for each group a scale and, if the format has one, an offset.
_Unpack = Callable[[Array], tuple[Array, ...]]


class BlockType(NamedTuple):
    format: MatrixFormat
    unpack: _Unpack
    is_widened: bool = False


def unpack_rows(kind: Type, rows: Array) -> QuantizedMatrix:
    """`rows` is [outputs, bytes]. Scales that overflow float16 become infinite, which loading refuses."""
    block_type, (block_values, block_bytes) = BLOCK_TYPES[kind], GGML_QUANT_SIZES[kind]
    coding, blocks = CODINGS[block_type.format], rows.reshape(-1, block_bytes)
    arrays: list[Array] = [np.empty((len(blocks), block_values), np.int8)]
    arrays += [np.empty((len(blocks), block_values // GROUP), np.float16) for _ in range(1 + coding.has_offsets)]
    step = _CHUNK_VALUES // block_values
    with np.errstate(all="ignore"):
        for start in range(0, len(blocks), step):
            chunk = slice(start, start + step)
            for whole, part in zip(arrays, block_type.unpack(blocks[chunk]), strict=True):
                whole[chunk] = part
    levels, scales, *offsets = (whole.reshape(len(rows), -1) for whole in arrays)
    return QuantizedMatrix(levels, scales, offsets[0] if offsets else None, coding.bits)


def _half(blocks: Array, start: int) -> Array:
    return blocks.view(np.float16)[:, start // 2, None]


def _fields(packed: Array, bits: int, run: int) -> Array:
    """Each run of bytes holds a run of values in its lowest bits, the next run in the bits above, and so on."""
    packed = np.ascontiguousarray(packed)
    planes = [((packed >> shift) & (1 << bits) - 1).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(planes, -1).view(np.int8).reshape(len(packed), -1)


def _five_bits(packed: Array) -> Array:
    top = np.unpackbits(packed[:, :4].ravel(), bitorder="little").view(np.int8).reshape(-1, GROUP)
    return _fields(packed[:, 4:], 4, 16) | top * 16


def _centred(unsigned: Array, middle: int, scales: Array, lowest: Array) -> tuple[Array, ...]:
    """Our offset is the middle level's weight. That is near zero, so float16 holds it closely."""
    return unsigned - middle, scales, lowest + middle * scales.astype(np.float32)


def _k_factors(blocks: Array) -> tuple[Array, Array]:
    """Each group's scale and lowest weight are six-bit multiples of the block's."""
    scales, lowest = quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return _half(blocks, 0).astype(np.float32) * scales, -_half(blocks, 2).astype(np.float32) * lowest


def _q8_0(blocks: Array) -> tuple[Array, ...]:
    return blocks[:, 2:].view(np.int8), _half(blocks, 0)


def _q4_0(blocks: Array) -> tuple[Array, ...]:
    return _fields(blocks[:, 2:], 4, 16) - 8, _half(blocks, 0)


def _q5_0(blocks: Array) -> tuple[Array, ...]:
    return _five_bits(blocks[:, 2:]) - 16, _half(blocks, 0)


def _q4_1(blocks: Array) -> tuple[Array, ...]:
    return _centred(_fields(blocks[:, 4:], 4, 16), 8, _half(blocks, 0), _half(blocks, 2))


def _q5_1(blocks: Array) -> tuple[Array, ...]:
    return _centred(_five_bits(blocks[:, 4:]), 16, _half(blocks, 0), _half(blocks, 2))


def _q4_k(blocks: Array) -> tuple[Array, ...]:
    return _centred(_fields(blocks[:, 16:], 4, 32), 8, *_k_factors(blocks))


def _q5_k(blocks: Array) -> tuple[Array, ...]:
    unsigned = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) * 16
    return _centred(unsigned, 16, *_k_factors(blocks))


def _q6_k(blocks: Array) -> tuple[Array, ...]:
    """Each half of our group has a scale of its own, and both take a quarter of the larger.

    That half keeps its levels, times four. The other is rounded to steps that are four times finer than those.
    """
    stored = (_fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * 16) - 32
    halves = blocks[:, 192:208].view(np.int8).astype(np.float32).reshape(len(blocks), -1, 2)
    first, second = halves[..., 0], halves[..., 1]
    shared = np.where(np.abs(first) >= np.abs(second), first, second) / 4
    ratios = halves / np.where(shared == 0, 1, shared)[..., None]
    levels = np.rint(stored * np.repeat(ratios, GROUP // 2).reshape(stored.shape))
    return np.minimum(levels, 127).astype(np.int8), _half(blocks, 208) * shared


BLOCK_TYPES = {
    Type.Q8_0: BlockType("grouped_int8", _q8_0),
    Type.Q4_0: BlockType("int4", _q4_0),
    Type.Q4_1: BlockType("uint4", _q4_1),
    Type.Q5_0: BlockType("grouped_int8", _q5_0, is_widened=True),
    Type.Q5_1: BlockType("uint8", _q5_1, is_widened=True),
    Type.Q4_K: BlockType("uint4", _q4_k),
    Type.Q5_K: BlockType("uint8", _q5_k, is_widened=True),
    Type.Q6_K: BlockType("grouped_int8", _q6_k, is_widened=True),
}
