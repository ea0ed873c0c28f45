"""The token sequences that a model is calibrated on.

Each starts at position 0, as prompts do: a sequence's first token carries the model's largest activations.
"""

import re

import numpy as np

from paddle_infer.batch import Run, blocks_for
from paddle_infer.calibration.threads import pieces
from paddle_infer.errors import CheckpointError, NumericalError, RequestError
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.progress import progress_bar
from paddle_infer.query import Draw, Query
from paddle_infer.runtime.runner import Runner

TOKENS = 4096
FEWEST_TOKENS = 128
_SAMPLE_TOKENS = 128
_WRITTEN_AT_ONCE = 16  # More would be a little faster, but their cache would outgrow the weights.
# About a sample's worth, cut between words. The space before a word is a part of its token.
_PASSAGE = re.compile(r".{1,512}(?!\S)|.{512}", re.DOTALL)


def written_samples(runner: Runner, tokenizer: Tokenizer | None) -> list[list[int]]:
    """The model continues random first tokens, at temperature 1."""
    card, random = runner.card, np.random.default_rng(0)
    length = min(_SAMPLE_TOKENS, card.context_length)
    start = [token for token in _bos(tokenizer) if token < card.vocab_size][: length - 1]
    samples = [[*start, token] for token in random.integers(card.vocab_size, size=TOKENS // length).tolist()]
    blocks = np.arange(_WRITTEN_AT_ONCE * blocks_for(length)).reshape(_WRITTEN_AT_ONCE, -1)
    cache = runner.new_cache(blocks.size)
    with progress_bar("Writing text to calibrate on", len(samples) * (length - len(start) - 1)) as advance:
        for part in pieces(len(samples), _WRITTEN_AT_ONCE):
            batch, past = samples[part], 0
            while len(batch[0]) < length:
                runs = [Run(sample[past:], past, own.tolist(), 1) for sample, own in zip(batch, blocks, strict=False)]
                draws = [Draw(row, temperature=1.0, uniform=random.random()) for row in range(len(batch))]
                past, drawn = len(batch[0]), runner.answer(runs, cache, Query(draws, {}, {}, [])).drawn
                if min(drawn) < 0:
                    raise NumericalError("The model's logits are not finite, so it cannot write. Check the checkpoint.")
                for sample, token in zip(batch, drawn, strict=True):
                    sample.append(token)
                advance(len(batch))
    return samples


def text_samples(text: str, tokenizer: Tokenizer | None, context_length: int, vocab_size: int) -> list[list[int]]:
    """All of a short text, or passages from all over a long one."""
    if tokenizer is None:
        raise RequestError("The model has no tokenizer to read the calibration text. Add one, or use 'auto'.")
    passages, length = _PASSAGE.findall(text), min(_SAMPLE_TOKENS, context_length)
    start = _bos(tokenizer)[: length - 1]
    tokens: list[int] = []
    chosen: dict[int, list[int]] = {}
    for index in np.random.default_rng(0).permutation(len(passages)).tolist():
        chosen[index] = tokenizer.encode(passages[index], add_special_tokens=False)
        tokens += chosen[index]
        if len(tokens) >= TOKENS:
            break
    if len(tokens) < FEWEST_TOKENS:
        raise RequestError(
            f"The calibration text is too short: it has {len(tokens)} tokens, and needs at least {FEWEST_TOKENS}. "
            f"Give more text ({TOKENS:,} tokens are best), or use 'auto'."
        )
    if (largest := max(start + tokens)) >= vocab_size:
        raise CheckpointError(
            f"The tokenizer gives the id {largest}, but the model has only {vocab_size} tokens. "
            "Use the tokenizer that belongs to the model."
        )
    tokens = [token for index in sorted(chosen) for token in chosen[index]]
    return [start + tokens[part] for part in pieces(min(len(tokens), TOKENS), length - len(start))]


def _bos(tokenizer: Tokenizer | None) -> list[int]:
    """The token that every prompt starts with, if there is one."""
    first = tokenizer.encode("")[:1] if tokenizer else []
    return first if tokenizer and first == tokenizer.encode("a")[:1] else []
