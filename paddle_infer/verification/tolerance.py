"""How far apart two healthy runs may be."""

import math

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.card import ModelCard
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.products import multiplies_bfloat16
from paddle_infer.quantization import CODINGS

# Both sides run the same kernels, or differ only in the order of their float32 sums.
SAME_ARITHMETIC = 1e-4

# The backends hold the same weight values. But the native ops round each product's inputs, or the cache, by up to this
# share of a value (for int8: of the largest in its group), and the portable ops do not.
# Every quantised format takes the same int8 inputs, and an offset only multiplies their sum.
_ROUNDING = {"float32": 0.0, "float16": 2**-11, "bfloat16": 2**-8, **{str(name): 2**-8 for name in CODINGS}}
# An int8 error is relative to the largest of 32 values, which is commonly this many times their root mean square.
_GROUP_PEAK = 2
# A layer rounds six things, and the softmax and the activation magnify the errors of those before them.
_ROUNDINGS_PER_LAYER = 16
# Noise has a long tail, so a single row may be this many times over a limit.
_WORST_ROW = 4


def layer_limit(card: ModelCard, native: Backend) -> float:
    """For one layer that is given the same input on both backends. Its coarsest format decides."""
    return max(_format_limit(each, native) for each in (card.weights, *card.other_formats))


def _format_limit(weight_format: str, native: Backend) -> float:
    if weight_format == "bfloat16" and native.name == "cpu" and not multiplies_bfloat16(native):
        weight_format = "float16"  # Only the cache is rounded there, and to this.
    peak = _GROUP_PEAK if weight_format in CODINGS else 1
    return max(SAME_ARITHMETIC, _ROUNDINGS_PER_LAYER * peak * _ROUNDING[weight_format])


def model_limit(limit_of_a_layer: float, layers: int) -> float:
    """The layers' errors are independent, so they grow as the root of the depth."""
    return limit_of_a_layer * max(1.0, math.sqrt(layers / 8))


def batching_limit(card: ModelCard, backend: Backend) -> float:
    """On a GPU, a step's size chooses the kernels, and each rounds to 16 bits at points of its own."""
    if backend.name != "cuda":
        return SAME_ARITHMETIC
    return model_limit(layer_limit(card, backend), card.cache.layers)


def difference(actual: Array, expected: Array, given: Array | None = None) -> float:
    """The root mean square of the rows' relative errors, or a share of the worst one if that is more.

    With `given`, a residual layer's input, it is relative to what the layer adds, which the stream would dwarf.
    """
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return math.inf
    expected = expected.astype(np.float64)
    size = np.linalg.norm(expected, axis=-1)
    if given is not None:
        size = np.linalg.norm(expected - given, axis=-1) + size / 100  # The sum itself is rounded to float32.
    errors = np.linalg.norm(actual - expected, axis=-1) / np.maximum(size, 1e-30)
    return float(max(np.sqrt(np.mean(errors**2)), errors.max() / _WORST_ROW))


def logit_difference(actual: Array, expected: Array) -> float:
    """A shift of a whole row changes no probability, and GPT-2's is large enough to hide a fault."""
    with np.errstate(invalid="ignore"):
        return difference(*(rows - rows.mean(-1, keepdims=True, dtype=np.float64) for rows in (actual, expected)))


def score_difference(actual: Array, expected: Array) -> float:
    """It is relative only for scores beyond 1, as a score may be zero."""
    return difference(1 + (actual - expected) / np.maximum(np.abs(expected), 1), np.ones_like(expected))
