"""Paged attention, written so that the same code runs eagerly and traces into a static program."""

import paddle
from paddle import Tensor

from paddle_infer.batch import BLOCK_TOKENS, Step
from paddle_infer.ops import paddle_internals
from paddle_infer.specs import TransformerSpec

# Scores are held for this many queries at a time, so memory grows linearly with length.
_QUERY_CHUNK = 128


def rotate(heads: Tensor, cosines: Tensor, sines: Tensor, size: int) -> Tensor:
    """Rotates the first `size` elements of [tokens, heads, head size]."""
    first, second = heads[:, :, : size // 2], heads[:, :, size // 2 : size]
    rest = [heads[:, :, size:]] if size < heads.shape[2] else []
    return paddle.concat([first * cosines - second * sines, second * cosines + first * sines, *rest], axis=-1)


class PagedAttention:
    """Attention for one step. The cache is [layers, blocks, block tokens, 2 * kv heads * head size]."""

    def __init__(self, spec: TransformerSpec, step: Step[Tensor], cache: Tensor) -> None:
        self._spec = spec
        self._cache = cache
        self._block_tables = step.block_tables.astype("int64")
        offsets = step.offsets.astype("int64")
        self._token_count = offsets[-1]
        rows = paddle.arange(self._token_count, dtype="int64")
        # For each token: its sequence, its index there, and where its sequence's rows and its keys end.
        self._sequences = paddle.searchsorted(offsets, rows, right=True) - 1
        self._row_ends = paddle.gather(offsets, self._sequences + 1)
        past_lengths = paddle.gather(step.past_lengths.astype("int64"), self._sequences)
        self._indices = past_lengths + rows - paddle.gather(offsets, self._sequences)
        self._prefix_lengths = paddle.gather(step.prefix_lengths.astype("int64"), self._sequences)
        self._key_ends = paddle.maximum(self._indices + 1, self._prefix_lengths)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Takes [tokens, heads, head size] tensors, and returns one like the queries."""
        entries = paddle.concat([keys, values], axis=1).flatten(1)
        places = self._places(layer, self._sequences, self._indices)
        self._cache = paddle_internals.index_put_in_place(self._cache, places, entries)

        def attend_to_next_chunk(start: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
            end = paddle.minimum(start + _QUERY_CHUNK, paddle.gather(self._row_ends, start))
            rows = paddle.arange(start, end, dtype="int64")
            return end, paddle.scatter(outputs, rows, self._attend(layer, paddle.gather(queries, rows), rows))

        loop_values = [paddle.zeros([], "int64"), paddle.zeros_like(queries)]
        return paddle.static.nn.while_loop(
            lambda start, _: start < self._token_count, attend_to_next_chunk, loop_values
        )[1]

    def _places(self, layer: int, sequences: Tensor, indices: Tensor) -> list[Tensor]:
        blocks = paddle.gather_nd(self._block_tables, paddle.stack([sequences, indices // BLOCK_TOKENS], axis=1))
        return [paddle.full_like(indices, self._spec.cache_layer(layer)), blocks, indices % BLOCK_TOKENS]

    def _attend(self, layer: int, queries: Tensor, rows: Tensor) -> Tensor:
        """Attention for some rows of one sequence."""
        spec, layer_spec = self._spec, self._spec.layer_specs[layer]
        key_ends = paddle.gather(self._key_ends, rows).unsqueeze(1)
        key_indices = paddle.arange(key_ends.max(), dtype="int64")
        sequences = paddle.zeros_like(key_indices) + paddle.gather(self._sequences, rows).max()
        places = paddle.stack(self._places(layer, sequences, key_indices), axis=1)
        cached = paddle.gather_nd(self._cache, places)
        by_head = cached.reshape([-1, 2 * spec.kv_heads, 1, spec.head_size]).transpose([1, 2, 0, 3])
        keys, values = paddle.split(by_head, 2)

        grouped = queries.reshape([-1, spec.kv_heads, spec.heads // spec.kv_heads, spec.head_size])
        scores = paddle.matmul(grouped.transpose([1, 2, 0, 3]), keys, transpose_y=True) * spec.attention_scale(layer)
        if layer_spec.soft_cap:
            scores = paddle.tanh(scores * (1 / layer_spec.soft_cap)) * layer_spec.soft_cap
        visible = key_indices < key_ends
        if layer_spec.window:
            indices = paddle.gather(self._indices, rows).unsqueeze(1)
            in_prefix = indices < paddle.gather(self._prefix_lengths, rows).unsqueeze(1)
            visible = paddle.logical_and(
                visible, paddle.logical_or(in_prefix, key_indices > indices - layer_spec.window)
            )
        # Not Paddle's softmax, which gives masked keys a weight of exp(-64) rather than 0.
        scores = scores + paddle.log(visible.astype("float32"))
        weights = paddle.exp(scores - scores.max(-1, keepdim=True))
        attended = paddle.matmul(weights, values) / weights.sum(-1, keepdim=True)
        return attended.transpose([2, 0, 1, 3]).reshape([-1, spec.heads, spec.head_size])
