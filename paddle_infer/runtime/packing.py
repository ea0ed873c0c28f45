"""Packs the inputs of a step that only some models declare. `batch.pack_step` packs those that all take."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from paddle_infer.batch import Array, Run
from paddle_infer.card import ONE_ROW_POOLINGS


def pack_rotary_positions(runs: Sequence[Run], axes: int) -> Array:
    spans = ((run.inputs, run.past_length, run.past_length + len(run.token_ids)) for run in runs)
    return np.concatenate([inputs.positions_on_axes(start, stop, axes) for inputs, start, stop in spans])


def pack_token_types(runs: Sequence[Run]) -> Array:
    """For each token of whole texts, 1 if it is of a pair's second text, or else 0."""
    counts = []
    for run in runs:
        first = run.inputs.second_start or len(run.token_ids)
        counts += [first, len(run.token_ids) - first]
    return np.repeat(np.tile(np.array([0, 1], np.int32), len(runs)), counts)


def pack_pooled_rows(runs: Sequence[Run], offsets: Array, pooling: tuple[str, ...]) -> tuple[Array, Array]:
    """For whole texts, the rows that these modes of pooling read, and the text of each."""
    ends = offsets[1:]
    starts = np.minimum(offsets[:-1] + [run.inputs.pooling_start for run in runs], ends - 1)
    if pooling in ONE_ROW_POOLINGS:
        return (starts if pooling == ("cls",) else ends - 1).astype(np.int32), np.arange(len(runs), dtype=np.int32)
    texts = np.repeat(np.arange(len(runs), dtype=np.int32), np.diff(offsets))
    rows = np.flatnonzero(np.arange(len(texts)) >= starts[texts])
    return rows.astype(np.int32), texts[rows]


def pack_spans(runs: Sequence[Run]) -> tuple[list[Array], Array]:
    """The images that the step's tokens see, each once, and for each token its first row and its row count.

    A token sees the latest image that starts at or before it. Rows are those of `pack_images`.
    """
    images: list[Array] = []
    span_of: dict[int, tuple[int, int]] = {}
    spans = []
    for run in runs:
        for index in range(run.past_length, run.past_length + len(run.token_ids)):
            seen = bisect_right(run.inputs.image_starts, index)
            image = run.inputs.memory[seen - 1] if seen else None
            if image is not None and id(image) not in span_of:
                span_of[id(image)] = (1 + sum(map(len, images)), len(image))
                images.append(image)
            spans.append(span_of.get(id(image), (0, 0)))
    return images, np.array(spans, np.int32)


def pack_images(images: Sequence[Array], width: int) -> Array:
    """End to end, after a row of zeros that keeps the tensor from being empty."""
    return np.concatenate([np.zeros((1, width), np.float32), *images])
