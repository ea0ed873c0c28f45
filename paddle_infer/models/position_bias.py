"""T5's bucketed position bias, expanded into the table by distance that a stack looks up."""

import math

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.checkpoint.remap import Rule


def distance_buckets(buckets: int, reach: int, two_sided: bool) -> Array:
    """The bucket of each key index - query index from -reach to reach. Keys that are farther share the outermost.

    Half of a side's buckets hold one distance each. The others widen logarithmically, up to `reach`.
    """
    offsets = np.arange(-reach, reach + 1)
    side = buckets // 2 if two_sided else buckets
    distances = np.abs(offsets) if two_sided else np.maximum(-offsets, 0)
    exact = side // 2
    # Rounded to float32 at each step, as in training: that decides a distance on the border of two buckets.
    ratios = np.maximum(distances, exact).astype(np.float32) / np.float32(exact)
    logs = np.log(ratios.astype(np.float64)).astype(np.float32)
    wide = exact + (logs / np.float32(math.log(reach / exact)) * np.float32(side - exact)).astype(np.int64)
    within_side = np.where(distances < exact, distances, np.minimum(wide, side - 1))
    return within_side + side * (two_sided & (offsets > 0))


def position_bias_rule(stack: str, key: str, heads: int, buckets: int, reach: int, two_sided: bool) -> Rule:
    """Gives every layer of the stack the bias that is stored once under `key`, as [buckets, heads]."""
    columns = distance_buckets(buckets, reach, two_sided)
    return Rule(f"{stack}.position_bias", (key,), stored_shape=(buckets, heads), transform=lambda it: it[columns].T)
