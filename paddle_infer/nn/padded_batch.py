"""A padded batch as callers give it, checked."""

from typing import NamedTuple

import numpy as np
import paddle

from paddle_infer.batch import Array
from paddle_infer.card import ModelCard
from paddle_infer.errors import RequestError
from paddle_infer.ops.transfers import download
from paddle_infer.processing.prompt import Prompt


class PaddedBatch(NamedTuple):
    """It has ids or embeddings. What they hold at padding has not been looked at."""

    input_ids: Array | None  # int64 [batch, length]
    mask: Array  # bool [batch, length]
    embeds: Array | None  # float32 [batch, length, embedding width]

    def prompt(self, row: int) -> Prompt:
        if self.input_ids is not None:
            return Prompt(token_ids=self.input_ids[row, self.mask[row]])
        assert self.embeds is not None
        return Prompt(embeds=self.embeds[row, self.mask[row]])


def check_one_input(input_ids: object, inputs_embeds: object) -> None:
    if (input_ids is None) == (inputs_embeds is None):
        raise RequestError("Give exactly one of input_ids and inputs_embeds.")


def checked_batch(card: ModelCard, input_ids: object, attention_mask: object, inputs_embeds: object) -> PaddedBatch:
    """Each argument may be a tensor, an array or nested lists."""
    check_one_input(input_ids, inputs_embeds)
    ids = embeds = None
    if inputs_embeds is None:
        ids = _as_array("input_ids", input_ids)
        if ids.ndim != 2 or not ids.size:
            raise RequestError(
                f"input_ids must have the shape [batch, length] and not be empty, not {list(ids.shape)}."
            )
        if ids.dtype.kind not in "iu":
            raise RequestError(f"input_ids must be integers, not {ids.dtype}.")
        mask = _checked_mask(attention_mask, ids.shape)
        if len(unknown := np.argwhere(mask & ((ids < 0) | (ids >= card.vocab_size)))):
            raise RequestError(
                f"input_ids{unknown[0].tolist()} is {ids[tuple(unknown[0])]}, but the vocabulary's ids are 0 to "
                f"{card.vocab_size - 1}. Use this model's own tokenizer, and mark padding in attention_mask."
            )
        ids = ids.astype(np.int64)
    else:
        embeds = _as_array("inputs_embeds", inputs_embeds).astype(np.float32, copy=False)
        if embeds.ndim != 3 or not embeds.size or embeds.shape[2] != card.embedding_width:
            raise RequestError(
                f"inputs_embeds must have the shape [batch, length, {card.embedding_width}] and not be empty, "
                f"not {list(embeds.shape)}."
            )
        mask = _checked_mask(attention_mask, embeds.shape[:2])
        if len(broken := np.argwhere(mask & ~np.isfinite(embeds).all(axis=2))):
            raise RequestError(f"inputs_embeds{broken[0].tolist()} is not finite. Check what computed it.")
    lengths = mask.sum(axis=1)
    if lengths.max() > card.context_length:
        raise RequestError(
            f"Row {lengths.argmax()} has {lengths.max()} tokens, but the model's context holds {card.context_length}. "
            "Shorten it."
        )
    return PaddedBatch(ids, mask, embeds)


def _as_array(name: str, given: object) -> Array:
    if isinstance(given, paddle.Tensor):
        is_bfloat16, given = given.dtype == paddle.bfloat16, download(given)
        if is_bfloat16:  # It arrives as uint16: the upper half of a float32.
            given = (given.astype(np.uint32) << np.uint32(16)).view(np.float32)
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(f"{name} must be an array of numbers, its rows padded to one length ({error}).") from None
    if not np.can_cast(array.dtype, np.float64):
        raise RequestError(f"{name} must be a tensor or an array of numbers, not {type(given).__name__}.")
    return array


def _checked_mask(given: object, shape: tuple[int, ...]) -> Array:
    if given is None:
        return np.ones(shape, bool)
    mask = _as_array("attention_mask", given)
    if mask.shape != shape:
        raise RequestError(
            f"attention_mask must have the batch's shape, {list(shape)}, not {list(mask.shape)}. "
            "It only marks padding: attention is always causal."
        )
    if not ((mask == 0) | (mask == 1)).all():
        raise RequestError("attention_mask must be 1 at tokens and 0 at padding. An additive mask is not taken.")
    return mask.astype(bool)
