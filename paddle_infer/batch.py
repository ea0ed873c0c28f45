"""The packed step, which is the one input of every model, loaded or exported, and what is read from its logits."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
T = TypeVar("T")

BLOCK_TOKENS = 32
BARRED = -1e38  # A barred token's score. Finite, so that the check for non-finite logits still means what it says.
HOTTEST = 1e30  # Any hotter, and a barred token could be drawn.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Step(NamedTuple, Generic[T]):
    """New tokens of several sequences, end to end with no padding. All but `embeds` are int32."""

    token_ids: T  # [tokens]. The id -1 - n stands for row n of `embeds`.
    embeds: T  # [rows, embedding width]
    positions: T  # [tokens]
    offsets: T  # [sequences + 1]: where each sequence's tokens start.
    past_lengths: T  # [sequences]: tokens that are already in the cache.
    prefix_lengths: T  # [sequences]: leading tokens that attend to each other bidirectionally.
    block_tables: T  # [sequences, blocks]: each sequence's cache blocks, in order.
    wanted_rows: T  # [rows], increasing: the tokens whose logits are computed.


class Run(NamedTuple):
    """One sequence's part in a step."""

    token_ids: Sequence[int]
    past_length: int
    blocks: Sequence[int]
    wanted: int  # Logits are wanted for this many of the last tokens.
    embeds: Array | None = None  # The rows that negative ids stand for.
    prefix_length: int = 0
    memory: Sequence[Array] = ()  # For cross-attention: each image's keys and values,
    image_starts: Sequence[int] = ()  # and the first token that sees it.


class Draw(NamedTuple):
    """How to pick one token from a row of a step's logits. The filters apply in the order of these fields."""

    row: int
    temperature: float = 0.0  # 0 picks the first of the largest logits.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # The random number, from 0 up to but not including 1.


class Edits(NamedTuple):
    """Changes to a few scores of a row, made in the order of these fields."""

    prompt_ids: Array
    generated: Sequence[int]
    repetition: float = 1.0  # Divides the score of each of those tokens, or multiplies it if it is negative.
    frequency: float = 0.0  # Subtracted for each time that a token was generated,
    presence: float = 0.0  # and this once.
    barred: Collection[int] = ()


class Scoring(NamedTuple):
    """Which log-probabilities of a row are wanted, besides those of the tokens that are drawn from it."""

    tokens: Collection[int] = ()
    top: int = 0  # This many of the likeliest tokens.
    candidates: int = 0  # For beam search: this many of the best tokens,
    edits: Edits | None = None  # after these edits to the log-probabilities.


class Logprobs(NamedTuple):
    """What a Scoring finds. Of tokens that tie, the lowest id ranks first."""

    of: dict[int, float]  # The model's own, of all tokens that were given, drawn or ranked.
    top: list[int]  # Best first.
    candidates: dict[int, float]  # After the edits: the best first, then the other given tokens.


class Query(NamedTuple):
    """All that is to be read from a step's logits. It is known before the step, so they can stay on their device."""

    draws: list[Draw]
    edits: dict[int, Edits]  # By row. Only the draws see them.
    scorings: dict[int, Scoring]  # By row.
    whole_rows: list[int]  # None of which may have edits.


class Answers(NamedTuple):
    drawn: list[int]  # For each draw: -1 if its row is not finite.
    logprobs: dict[int, Logprobs]  # By row, and missing if it is not finite.
    whole_rows: dict[int, Array]  # The next step may overwrite them.


def pack_step(runs: Sequence[Run], embedding_width: int) -> Step[Array]:
    token_ids: list[int] = []
    embeds: list[Array] = []
    positions: list[int] = []
    offsets = [0]
    wanted_rows: list[int] = []
    block_tables = np.zeros((len(runs), max(len(run.blocks) for run in runs)), np.int32)
    for table, run in zip(block_tables, runs, strict=True):
        if run.embeds is None:
            token_ids += run.token_ids
        else:
            for token in run.token_ids:
                if token < 0:
                    embeds.append(run.embeds[-1 - token])
                token_ids.append(token if token >= 0 else -len(embeds))
        positions += range(run.past_length, run.past_length + len(run.token_ids))
        offsets.append(len(token_ids))
        wanted_rows += range(len(token_ids) - run.wanted, len(token_ids))
        table[: len(run.blocks)] = run.blocks
    # Not every stock op takes an empty tensor, so `embeds` and `wanted_rows` always have a row.
    return Step(
        token_ids=np.array(token_ids, np.int32),
        embeds=np.array(embeds, np.float32) if embeds else np.zeros((1, embedding_width), np.float32),
        positions=np.array(positions, np.int32),
        offsets=np.array(offsets, np.int32),
        past_lengths=np.array([run.past_length for run in runs], np.int32),
        prefix_lengths=np.array([run.prefix_length for run in runs], np.int32),
        block_tables=block_tables,
        wanted_rows=np.array(wanted_rows or [0], np.int32),
    )


def pack_spans(runs: Sequence[Run]) -> tuple[list[Array], Array]:
    """The images that the step's tokens see, each once, and for each token its first row and its row count.

    A token sees the latest image that starts at or before it. Rows are those of `pack_images`.
    """
    images: list[Array] = []
    span_of: dict[int, tuple[int, int]] = {}
    spans = []
    for run in runs:
        for index in range(run.past_length, run.past_length + len(run.token_ids)):
            seen = bisect_right(run.image_starts, index)
            image = run.memory[seen - 1] if seen else None
            if image is not None and id(image) not in span_of:
                span_of[id(image)] = (1 + sum(map(len, images)), len(image))
                images.append(image)
            spans.append(span_of.get(id(image), (0, 0)))
    return images, np.array(spans, np.int32)


def pack_images(images: Sequence[Array], width: int) -> Array:
    """End to end, after a row of zeros that keeps the tensor from being empty."""
    return np.concatenate([np.zeros((1, width), np.float32), *images])
