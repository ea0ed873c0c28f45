"""Chooses each group's scale, and offset, by the error that it leaves, weighted by each input's importance."""

from collections.abc import Iterator

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.calibration.threads import Threads, pieces
from paddle_infer.quantization import GROUP

LOWEST_LEVEL, HIGHEST_LEVEL = -8, 7

# Where a group's value of largest magnitude may land. Beyond the levels, it is clipped.
_EXTREME_LEVELS = (-6.5, -7, -7.25, -7.5, -7.75, -8, -8.25, -8.5, -8.75, -9, -9.5, -10, 6.5, 7, 7.5)
# With an offset: where its least and its greatest value may land.
_END_LEVELS = [(low, high) for low in (-7.6, -8, -8.4, -8.9) for high in (6.6, 7, 7.4, 7.9)]
_VALUES_AT_ONCE = 1 << 16  # They and their temporaries stay in the processor's cache.


def inverse(values: Array) -> Array:
    return np.divide(1, values, out=np.zeros_like(values), where=np.abs(values) > 1e-30)


def fit_scales(columns: Array, importance: Array, with_offsets: bool, threads: Threads) -> tuple[Array, Array]:
    """Takes a matrix as [inputs, outputs]. Returns float16 scales and offsets, each [groups, outputs]."""
    padding, outputs = -len(columns) % GROUP, columns.shape[1]
    # The padding repeats a member, so that it widens no group, and has no weight.
    padded = np.pad(columns, ((0, padding), (0, 0)), "edge") if padding else columns
    members, weights = padded.reshape(-1, GROUP, outputs), np.pad(importance, (0, padding)).reshape(-1, 1, GROUP)
    weights = weights / weights.sum(2, keepdims=True)
    scales, offsets = np.empty((2, len(members), 1, outputs), np.float16)

    def fit(groups: slice) -> None:
        scales[groups], offsets[groups] = _best_fit(members[groups], weights[groups], with_offsets)

    threads.each(fit, pieces(len(members), max(1, _VALUES_AT_ONCE // (GROUP * outputs))))
    return scales[:, 0], offsets[:, 0]


def _best_fit(members: Array, weights: Array, with_offsets: bool) -> tuple[Array, Array]:
    """Fits a line by weighted least squares to each candidate rounding, and keeps the best fit."""
    mean = weights @ members if with_offsets else np.zeros_like(members[:, :1])
    centered = members - mean
    best_scale, best_mean_level, least_error = np.zeros_like(mean), np.zeros_like(mean), np.full_like(mean, np.inf)
    mean_level, scratch = np.zeros_like(mean), np.empty_like(centered)
    for levels in _candidate_levels(members, with_offsets):
        np.rint(levels.clip(LOWEST_LEVEL, HIGHEST_LEVEL, levels), levels)
        if with_offsets:
            mean_level = weights @ levels
            levels -= mean_level
        scale = weights @ np.multiply(levels, centered, scratch) * inverse(weights @ np.square(levels, scratch))
        # Not from the sums above, in which one important input would drown the errors of the others.
        levels *= scale
        levels -= centered
        error = weights @ np.square(levels, levels)
        is_better = error < least_error
        best_scale, best_mean_level = np.where(is_better, (scale, mean_level), (best_scale, best_mean_level))
        least_error = np.minimum(error, least_error)
    scale = best_scale.astype(np.float16)
    return scale, mean - best_mean_level * scale


def _candidate_levels(members: Array, with_offsets: bool) -> Iterator[Array]:
    """Not yet rounded. Each overwrites the one before."""
    least, greatest = members.min(1, keepdims=True), members.max(1, keepdims=True)
    levels = np.empty_like(members)
    if with_offsets:
        fractions = (members - least) * inverse(greatest - least)
        for low, high in _END_LEVELS:
            yield np.add(np.multiply(fractions, high - low, levels), low, levels)
    else:
        fractions = members * inverse(np.where(greatest > -least, greatest, least))
        for level in _EXTREME_LEVELS:
            yield np.multiply(fractions, level, levels)
