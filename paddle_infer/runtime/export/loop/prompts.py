"""Finds the prompts in a padded batch, places the image features in them, and feeds them again if need be."""

from typing import NamedTuple

import paddle
from paddle import Tensor

from paddle_infer.batch import in_rotary_table
from paddle_infer.card import ModelCard
from paddle_infer.preprocessing import IMAGE
from paddle_infer.runtime.export.loop.inputs import Checks, LoopInputs, size


class Prompts(NamedTuple):
    token_ids: Tensor  # [tokens], end to end, as a step takes them.
    positions: Tensor  # [tokens]
    lengths: Tensor  # [batch], with the image features.
    prefix_lengths: Tensor  # [batch]
    embeds: Tensor
    text_ids: Tensor  # [batch, width], with -1 for padding and for image features.


def pack_prompts(inputs: LoopInputs[Tensor], card: ModelCard, checks: Checks) -> Prompts:
    ids = inputs.input_ids
    real = _first_columns(inputs.lengths, size(ids, 1))
    is_text, lengths = real, inputs.lengths
    prefix_lengths, embeds = paddle.zeros_like(lengths), paddle.zeros([1, card.embedding_width])
    if card.vision:
        assert inputs.image_lengths is not None
        marked = _marked_for_features(inputs, real, card, checks)
        is_text = paddle.logical_xor(real, marked)
        leading = checks.after(inputs.image_lengths - marked.astype("int32").sum(1, dtype="int32"))
        lengths, embeds = lengths + leading, inputs.image_features
        if card.vision.preprocessing.prompt.bidirectional:
            prefix_lengths = lengths * (inputs.image_lengths > 0).astype("int32")

    unknown = paddle.logical_and(is_text, paddle.logical_or(ids < 0, ids >= card.vocab_size))
    checks.require(paddle.logical_not(unknown.any(1)), f"input_ids must be from 0 to {card.vocab_size - 1}")
    checks.require(lengths <= card.context_length, f"A prompt must fit the context of {card.context_length} tokens")
    ids = text_ids = paddle.where(is_text, ids, paddle.full_like(ids, -1))
    if card.vision:
        # Never of no columns, which not every stock op takes.
        before = _first_columns(leading, leading.max() + 1)
        real = paddle.concat([before, real], axis=1)
        ids = paddle.concat([paddle.full_like(before, -1, "int32"), ids], axis=1)
    token_ids = paddle.masked_select(ids, real)
    if card.vision:
        is_feature = token_ids < 0
        token_ids = paddle.where(is_feature, -is_feature.astype("int32").cumsum(0, "int32"), token_ids)
    positions = _positions(real)
    if card.rotary_switch:
        positions = in_rotary_table(positions, (lengths > card.rotary_switch).astype("int32").unsqueeze(1))
    return Prompts(token_ids, paddle.masked_select(positions, real), lengths, prefix_lengths, embeds, text_ids)


def feed_across_switch(history: Tensor, going: Tensor, switch: int) -> list[Tensor]:
    """The next step's ids, positions, offsets and past lengths, for a model with two rotary tables.

    `history` is each row's prompt and new tokens, negative where there is none. A row that is `going` feeds its last
    token or, if that is the first past the switch, all its tokens again.
    """
    real = history >= 0
    positions = _positions(real)
    last = positions.max(1)
    past = last * (last != switch).astype("int32")
    fed = paddle.logical_and(paddle.logical_and(real, positions >= past.unsqueeze(1)), going.unsqueeze(1))
    positions = in_rotary_table(positions, (last >= switch).astype("int32").unsqueeze(1))
    ends = paddle.masked_select(fed.astype("int32").sum(1, dtype="int32").cumsum(0, "int32"), going)
    offsets = paddle.concat([paddle.zeros([1], "int32"), ends])
    ids, positions = paddle.masked_select(history, fed), paddle.masked_select(positions, fed)
    return [ids, positions, offsets, paddle.masked_select(past, going)]


def _positions(real: Tensor) -> Tensor:
    return real.astype("int32").cumsum(1, "int32") - 1


def _first_columns(counts: Tensor, width: Tensor) -> Tensor:
    return paddle.arange(width, dtype="int32").unsqueeze(0) < counts.unsqueeze(1)


def _marked_for_features(inputs: LoopInputs[Tensor], real: Tensor, card: ModelCard, checks: Checks) -> Tensor:
    """Where a row with features has the image token, as a Transformers processor writes it for each of them."""
    assert card.vision and inputs.image_lengths is not None
    rows, token = inputs.image_lengths, card.vision.image_token_id
    total = rows.sum(dtype="int32")
    checks.require(
        paddle.logical_or(total == 0, total == size(inputs.image_features)),
        "image_lengths must add up to the rows of image_features, or all be 0",
    )
    if token is None:
        return paddle.zeros_like(real)
    marked = paddle.logical_and(real, inputs.input_ids == token)
    count = marked.astype("int32").sum(1, dtype="int32")
    message = f"A row of input_ids must have the image token {token} once for each of its image_lengths"
    if card.vision.preprocessing.prompt.image == IMAGE:
        checks.require(paddle.logical_or(count == rows, count == 0), f"{message}, or not at all")
    else:  # The family writes text around an image, so its features cannot simply go first.
        checks.require(count == rows, message)
    return marked
