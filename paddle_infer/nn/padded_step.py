"""Runs a padded batch as one packed step, in stock ops that run eagerly and trace with dynamic shapes."""

import paddle
from paddle import Tensor

from paddle_infer.batch import BLOCK_TOKENS, Step, in_rotary_table
from paddle_infer.card import ModelCard
from paddle_infer.models.causal_lm import CausalLM


def padded_logits(
    model: CausalLM, card: ModelCard, input_ids: Tensor | None, mask: Tensor | None, embeds: Tensor | None
) -> Tensor:
    """Takes ids or embeddings. Returns [batch, length, vocabulary], with zeros where the mask is 0."""
    shape = paddle.shape(embeds if input_ids is None else input_ids)
    batch, length = shape[0], shape[1]
    real = paddle.ones([batch, length], "int64") if mask is None else mask.astype("bool").astype("int64")
    flat = real.flatten()
    # A step needs a token, so a batch that is all padding computes its first position, and drops the result.
    is_first = (paddle.arange(batch * length, dtype="int64") == 0).astype("int64")
    computed = flat + is_first * (1 - flat.max())
    places = paddle.nonzero(computed).flatten()
    grid = computed.reshape([batch, length])
    positions = paddle.gather(paddle.cumsum(grid, axis=1).flatten(), places) - 1
    counts = grid.sum(axis=1)
    counts = paddle.gather(counts, paddle.nonzero(counts).flatten())

    positions = _refuse_outside(positions, card.context_length)
    if card.rotary_switch:
        is_long = (grid.sum(axis=1, keepdim=True) > card.rotary_switch).astype("int64") * grid
        positions = in_rotary_table(positions, paddle.gather(is_long.flatten(), places))
    if input_ids is None:
        assert embeds is not None
        ids = -1 - paddle.arange(paddle.shape(places)[0], dtype="int64")
        rows = paddle.gather(embeds.detach().astype("float32").reshape([-1, card.embedding_width]), places)
    else:
        ids = _refuse_outside(paddle.gather(input_ids.astype("int64").flatten() * flat, places), card.vocab_size)
        rows = paddle.zeros([1, card.embedding_width], "float32")

    logits = model.forward(*_first_step(card, ids, rows, positions, counts))
    if mask is not None:
        logits = paddle.concat([paddle.zeros([1, card.vocab_size], "float32"), logits])
        logits = paddle.gather(logits, paddle.cumsum(flat) * flat)
    return logits.reshape([batch, length, card.vocab_size])


def _refuse_outside(indices: Tensor, limit: int) -> Tensor:
    """Makes a traced program raise an error, through a stock op: one from a custom op would abort the process."""
    if paddle.in_dynamic_mode():  # The caller has checked them, with a better message.
        return indices
    never_negative = paddle.where(indices < 0, paddle.full_like(indices, limit), indices)
    return paddle.gather(paddle.arange(limit, dtype="int64"), never_negative)


def _first_step(
    card: ModelCard, ids: Tensor, embeds: Tensor, positions: Tensor, counts: Tensor
) -> tuple[Step[Tensor], Tensor]:
    """The step for whole sequences of `counts` tokens, and a cache that just holds them."""
    blocks = (counts + (BLOCK_TOKENS - 1)) // BLOCK_TOKENS
    # A short sequence's table runs on into its neighbour's blocks, which it never reaches.
    tables = (paddle.cumsum(blocks) - blocks).unsqueeze(1) + paddle.arange(blocks.max(), dtype="int64").unsqueeze(0)
    step = Step(
        token_ids=ids.astype("int32"),
        embeds=embeds,
        positions=positions.astype("int32"),
        offsets=paddle.concat([paddle.zeros([1], "int64"), paddle.cumsum(counts)]).astype("int32"),
        past_lengths=paddle.zeros_like(counts, "int32"),
        prefix_lengths=paddle.zeros_like(counts, "int32"),
        block_tables=tables.astype("int32"),
        wanted_rows=paddle.arange(counts.sum(), dtype="int64").astype("int32"),
    )
    return step, paddle.zeros([card.cache.layers, blocks.sum(), *card.cache.block_shape], card.cache.dtype)
