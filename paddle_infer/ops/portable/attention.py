"""Paged attention, written so that the same code runs eagerly and traces into a static program."""

from collections.abc import Callable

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
        # Counted by `positions`, which nothing else reads in a T5: Paddle saves no program with an unused input.
        rows = paddle.ones_like(step.positions, "int64").cumsum(0) - 1
        # For each token: its sequence, its index there, and where its keys end.
        self._sequences = paddle.searchsorted(offsets, rows, right=True) - 1
        past_lengths = paddle.gather(step.past_lengths.astype("int64"), self._sequences)
        self._indices = past_lengths + rows - paddle.gather(offsets, self._sequences)
        self._prefix_lengths = paddle.gather(step.prefix_lengths.astype("int64"), self._sequences)
        self._key_ends = paddle.maximum(self._indices + 1, self._prefix_lengths)

    def write(self, layer: int, keys_and_values: Tensor) -> Tensor:
        """Caches a row for each token, and returns the cache."""
        places = self._places(layer, self._block_tables, self._sequences, self._indices)
        self._cache = paddle_internals.index_put_in_place(self._cache, places, keys_and_values)
        return self._cache

    def attend(self, layer: int, queries: Tensor, position_bias: Tensor | None) -> Tensor:
        """Self-attention, once the step's keys and values are written. Returns [tokens, heads * head size]."""
        spec, layer_spec = self._spec, self._spec.layer_specs[layer]

        def attend_chunk(chunk: Tensor, rows: Tensor, sequence: Tensor) -> Tensor:
            key_ends, indices = (paddle.gather(each, rows).unsqueeze(1) for each in (self._key_ends, self._indices))
            key_indices = paddle.arange(key_ends.max(), dtype="int64")
            scores, values = self._scores_and_values(layer, chunk, self._block_tables, sequence, key_indices)
            if position_bias is not None:
                scores = scores + self._biases(position_bias, key_indices - indices)
            if layer_spec.soft_cap:
                scores = paddle.tanh(scores * (1 / layer_spec.soft_cap)) * layer_spec.soft_cap
            visible = key_indices < key_ends
            if layer_spec.window:
                in_prefix = indices < paddle.gather(self._prefix_lengths, rows).unsqueeze(1)
                visible = paddle.logical_and(
                    visible, paddle.logical_or(in_prefix, key_indices > indices - layer_spec.window)
                )
            return self._weighted(scores + paddle.log(visible.astype("float32")), values)

        return _in_chunks(queries.reshape([-1, spec.heads * spec.head_size]), self._sequences, attend_chunk)

    def cross_attend(
        self, layer: int, queries: Tensor, rows: Tensor | None, block_tables: Tensor, lengths: Tensor
    ) -> Tensor:
        """Attention to all that each sequence has in these other blocks. The queries are those of `rows`, or all."""
        block_tables, lengths = block_tables.astype("int64"), lengths.astype("int64")

        def attend_chunk(chunk: Tensor, _: Tensor, sequence: Tensor) -> Tensor:
            key_indices = paddle.arange(paddle.gather(lengths, sequence), dtype="int64")
            return self._weighted(*self._scores_and_values(layer, chunk, block_tables, sequence, key_indices))

        sequences = self._sequences if rows is None else paddle.gather(self._sequences, rows)
        return _in_chunks(queries, sequences, attend_chunk)

    def _places(self, layer: int, block_tables: Tensor, sequences: Tensor, indices: Tensor) -> list[Tensor]:
        blocks = paddle.gather_nd(block_tables, paddle.stack([sequences, indices // BLOCK_TOKENS], axis=1))
        return [paddle.full_like(indices, self._spec.cache_layer(layer)), blocks, indices % BLOCK_TOKENS]

    def _scores_and_values(
        self, layer: int, queries: Tensor, block_tables: Tensor, sequence: Tensor, key_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The scores are [kv heads, query heads of each, queries, keys]."""
        spec = self._spec
        places = self._places(layer, block_tables, paddle.zeros_like(key_indices) + sequence, key_indices)
        cached = paddle.gather_nd(self._cache, paddle.stack(places, axis=1))
        by_head = cached.reshape([-1, 2 * spec.kv_heads, 1, spec.head_size]).transpose([1, 2, 0, 3])
        keys, values = paddle.split(by_head, 2)
        grouped = queries.reshape([-1, spec.kv_heads, spec.heads // spec.kv_heads, spec.head_size])
        scores = paddle.matmul(grouped.transpose([1, 2, 0, 3]), keys, transpose_y=True)
        return scores * spec.attention_scale(layer), values

    def _biases(self, table: Tensor, distances: Tensor) -> Tensor:
        spec, reach = self._spec, self._spec.position_bias_reach
        columns = paddle.clip(distances, -reach, reach) + reach
        by_column = table.reshape([spec.kv_heads, spec.heads // spec.kv_heads, -1]).transpose([2, 0, 1])
        return paddle.gather_nd(by_column, columns.unsqueeze(2)).transpose([2, 3, 0, 1])

    def _weighted(self, scores: Tensor, values: Tensor) -> Tensor:
        # Not Paddle's softmax, which gives masked keys a weight of exp(-64) rather than 0.
        weights = paddle.exp(scores - scores.max(-1, keepdim=True))
        attended = paddle.matmul(weights, values) / weights.sum(-1, keepdim=True)
        return attended.transpose([2, 0, 1, 3]).reshape([-1, self._spec.heads * self._spec.head_size])


def _in_chunks(queries: Tensor, sequences: Tensor, attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    """Calls attend(queries, rows, sequence) for some rows of one sequence at a time."""
    row_ends = paddle.searchsorted(sequences, sequences, right=True)
    row_count = row_ends.max()

    def attend_to_next_chunk(start: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        end = paddle.minimum(start + _QUERY_CHUNK, paddle.gather(row_ends, start))
        rows = paddle.arange(start, end, dtype="int64")
        attended = attend(paddle.gather(queries, rows), rows, paddle.gather(sequences, start))
        return end, paddle.scatter(outputs, rows, attended)

    loop_values = [paddle.zeros([], "int64"), paddle.zeros_like(queries)]
    return paddle.static.nn.while_loop(lambda start, _: start < row_count, attend_to_next_chunk, loop_values)[1]
