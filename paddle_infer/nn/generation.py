"""Generation for a padded batch: the engine's, between padded tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from paddle_infer.engine.arguments import ParamsReader, one_each
from paddle_infer.engine.engine import Engine, ParamsLike
from paddle_infer.errors import NumericalError, RequestError
from paddle_infer.generation.params import SamplingParams
from paddle_infer.nn.padded_batch import PaddedBatch
from paddle_infer.ops.paddle_internals import Place
from paddle_infer.ops.transfers import to_device


class Generated(NamedTuple):
    """A row for each row of the batch, or with `n` above 1, `n` rows in turn."""

    token_ids: Tensor  # int64 [rows, longest]: the new tokens, padded on the right.
    lengths: Tensor  # int64 [rows], including the token that stopped the row.


def generate_padded(
    engine: Engine,
    batch: PaddedBatch,
    params: ParamsLike | Sequence[ParamsLike],
    settings: Mapping[str, Any],
    pad_token_id: int,
    place: Place,
) -> Generated:
    """A row that is all padding generates nothing."""
    rows = range(len(batch.mask))
    given = one_each("params", params, rows) if isinstance(params, list | tuple) else [params] * len(rows)
    each = [_with_settings(one, settings) for one in given]
    live = [row for row in rows if batch.mask[row].any()]
    try:
        generated = engine.generate(map(batch.prompt, live), [each[row] for row in live], progress=False)
        results = dict(zip(live, generated, strict=True))
    except (RequestError, NumericalError) as error:
        if len(live) == len(rows):
            raise
        raise type(error)(f"Not counting the rows that are all padding: {error}") from None

    continuations: list[list[int]] = []
    for row in rows:
        if row in results:
            found = [candidate.token_ids for candidate in results[row].candidates or [results[row]]]
        else:
            found = []
        continuations += found + [[]] * (each[row].n - len(found))  # Under a grammar, beams may find fewer than n.
    lengths = np.array([len(tokens) for tokens in continuations], np.int64)
    token_ids = np.full((len(lengths), lengths.max()), pad_token_id, np.int64)
    for padded, tokens in zip(token_ids, continuations, strict=True):
        padded[: len(tokens)] = tokens
    return Generated(to_device(token_ids, place), to_device(lengths, place))


def _with_settings(params: object, settings: Mapping[str, Any]) -> SamplingParams:
    merged = ParamsReader(settings, {}).one(params)
    if merged.logprobs or merged.top_logprobs:
        raise RequestError(
            "A layer's generate returns only tokens. For log-probabilities, use layer.engine().generate."
        )
    return merged
