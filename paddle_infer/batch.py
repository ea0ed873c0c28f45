"""The packed step, which is the one input of every model, loaded or exported."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
T = TypeVar("T")

BLOCK_TOKENS = 32


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def in_rotary_table(positions: Any, is_long: Any) -> Any:
    """The positions as a step takes them. `is_long` is 0 or 1. Both may be integers, arrays or tensors."""
    return positions - is_long * (2 * positions + 1)


class Step(NamedTuple, Generic[T]):
    """New tokens of several sequences, end to end with no padding. All but `embeds` are int32."""

    token_ids: T  # [tokens]. The id -1 - n stands for row n of `embeds`.
    embeds: T  # [rows, embedding width]
    positions: T  # [tokens]. With two rotary tables, -1 - n stands for position n in the long one.
    offsets: T  # [sequences + 1]: where each sequence's tokens start.
    past_lengths: T  # [sequences]: tokens that are already in the cache.
    prefix_lengths: T  # [sequences]: leading tokens that attend to each other bidirectionally.
    block_tables: T  # [sequences, blocks]: each sequence's cache blocks, in order.
    wanted_rows: T  # [rows], increasing: the tokens whose logits are computed.


@dataclass(frozen=True, eq=False)
class ModelInputs:
    """All that a sequence's keys and values depend on, besides its tokens."""

    embeds: Array | None = None  # The token id -1 - n stands for row n.
    prefix_length: int = 0  # Leading tokens that attend to each other bidirectionally.
    memory: tuple[Array, ...] = ()  # For cross-attention: each image's keys and values.
    image_starts: tuple[int, ...] = ()  # For each of `memory`, the first token that sees it.
    long_rotary: bool = False  # Every position takes the model's long rotary table.
    second_start: int = 0  # In a pair of texts, the first token of type 1. If it is 0, all have type 0.
    pooling_start: int = 0  # Leading tokens that an embedder leaves out of its pooling.
    # The prompt's positions on several axes, int32 [tokens, axes]. Later tokens go on from the largest plus one.
    rotary_positions: Array | None = None

    def positions_on_axes(self, start: int, stop: int, axes: int) -> Array:
        """Of these tokens of the sequence, as int32 [tokens, axes]. With no `rotary_positions`, all are text."""
        known = np.empty((0, axes), np.int32) if self.rotary_positions is None else self.rotary_positions
        later = np.arange(max(start, len(known)), stop, dtype=np.int32) + self._rotary_shift
        return np.concatenate([known[start:stop], later.repeat(axes).reshape(-1, axes)], dtype=np.int32)

    @cached_property
    def _rotary_shift(self) -> int:
        """What a token after the prompt adds to its index."""
        known = self.rotary_positions
        return 0 if known is None else int(known.max(initial=-1)) + 1 - len(known)

    def with_images(self, features: Sequence[Array]) -> "ModelInputs":
        """A copy with the images' features: as memory if the tokens cross-attend to them, or else after `embeds`."""
        if self.image_starts:
            return replace(self, memory=tuple(features))
        return replace(self, embeds=np.concatenate([*([] if self.embeds is None else [self.embeds]), *features]))

    def block_digest(self, tokens: Sequence[int], index: int, previous: bytes | None) -> bytes:
        """Identifies the contents of a full cache block. `previous` is that of the block before it, if there is one."""
        if previous is None:
            # Each block depends on the rotary table, and on all of the prefix.
            settings = array("i", [self.long_rotary, self.second_start, self.pooling_start])
            previous = self._digest(tokens, 0, self.prefix_length, settings.tobytes())
        return self._digest(tokens, index * BLOCK_TOKENS, (index + 1) * BLOCK_TOKENS, previous)

    def _digest(self, tokens: Sequence[int], start: int, end: int, previous: bytes) -> bytes:
        tokens = tokens[start:end]
        digest = hashlib.sha256(previous + array("i", tokens).tobytes())
        if self.embeds is not None:
            digest.update(self.embeds[[-1 - token for token in tokens if token < 0]].tobytes())
        if self.rotary_positions is not None:
            digest.update(self.positions_on_axes(start, end, self.rotary_positions.shape[1]).tobytes())
        for first_token, image in zip(self.image_starts, self.memory, strict=True):
            if start <= first_token < end:
                digest.update(array("i", [first_token]).tobytes() + image.tobytes())
        return digest.digest()

    def with_each(self, kind: type[T], convert: Callable[[T], Any]) -> "ModelInputs":
        """A copy in which each value of this type, in any field, is converted. Ranks get arrays by key this way."""

        def converted(value: object) -> Any:
            if isinstance(value, kind):
                return convert(value)
            return tuple(map(converted, value)) if isinstance(value, tuple) else value

        return replace(self, **{field.name: converted(getattr(self, field.name)) for field in fields(self)})


ONLY_TOKENS = ModelInputs()


class Run(NamedTuple):
    """One sequence's part in a step."""

    token_ids: Sequence[int]
    past_length: int
    blocks: Sequence[int]
    logit_rows: int  # Logits are computed for this many of the last tokens.
    inputs: ModelInputs = ONLY_TOKENS
    cross_blocks: Sequence[int] = ()  # In an encoder-decoder, the blocks that hold the encoder's keys and values.
    cross_length: int = 0  # The rows in them.


def pack_tables(tables: Sequence[Sequence[int]]) -> Array:
    """Lists of blocks as the rows of one array."""
    packed = np.zeros((len(tables), max(map(len, tables))), np.int32)
    for row, blocks in zip(packed, tables, strict=True):
        row[: len(blocks)] = blocks
    return packed


def pack_step(runs: Sequence[Run], embedding_width: int) -> Step[Array]:
    token_ids: list[int] = []
    embeds: list[Array] = []
    positions: list[int] = []
    offsets = [0]
    wanted_rows: list[int] = []
    for run in runs:
        if run.inputs.embeds is None:
            token_ids += run.token_ids
        else:
            for token in run.token_ids:
                if token < 0:
                    embeds.append(run.inputs.embeds[-1 - token])
                token_ids.append(token if token >= 0 else -len(embeds))
        own = range(run.past_length, run.past_length + len(run.token_ids))
        positions += [in_rotary_table(position, 1) for position in own] if run.inputs.long_rotary else own
        offsets.append(len(token_ids))
        wanted_rows += range(len(token_ids) - run.logit_rows, len(token_ids))
    # Not every stock op takes an empty tensor, so `embeds` and `wanted_rows` always have a row.
    return Step(
        token_ids=np.array(token_ids, np.int32),
        embeds=np.array(embeds, np.float32) if embeds else np.zeros((1, embedding_width), np.float32),
        positions=np.array(positions, np.int32),
        offsets=np.array(offsets, np.int32),
        past_lengths=np.array([run.past_length for run in runs], np.int32),
        prefix_lengths=np.array([run.inputs.prefix_length for run in runs], np.int32),
        block_tables=pack_tables([run.blocks for run in runs]),
        wanted_rows=np.array(wanted_rows or [0], np.int32),
    )
