"""Prompts with Transformers' greedy answers, chosen so that no processor's rounding can change a token."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from tests.release.frozen_sets import MARGIN, NEW_TOKENS
from tests.support import paddleocr
from tests.support.oracle import reference_logits
from tests.support.t5 import reference_t5_logits
from tests.support.vision import random_image, reference_image_logits, reference_inputs

_WORDS = "the cat sat on a mat in quiet rooms while five brown dogs jump over lazy foxes".split()  # noqa: SIM905


class Example(NamedTuple):
    prompt: str
    chat: bool
    image: Image.Image | None
    inputs: dict[str, torch.Tensor]  # As Transformers' tokenizer or processor makes them.
    token_ids: list[int]
    text: str
    logits: np.ndarray  # A row for each new token.


def margins(logits):
    """How far each row's best token is ahead of the second, relative to the largest logit."""
    second, best = np.sort(logits)[..., -2:].T
    return (best - second) / np.abs(logits).max()


def clear_examples(checkpoint, words, chat=False, with_image=False):
    """Yields examples with prompts of this many words, and no two with one answer."""
    random, seen = np.random.default_rng(words), set()
    for seed in itertools.count():
        prompt = " ".join(random.choice(_WORDS, words))
        image = random_image(seed, 19, 14) if with_image else None
        if checkpoint.model.config.model_type == "paddleocr_vl":
            prompt = paddleocr.IMAGE_TEXT + prompt
            inputs = paddleocr.reference_inputs(checkpoint.processor, prompt, [image])
        elif checkpoint.processor:
            inputs = reference_inputs(checkpoint.processor, prompt, [image] if image else [])
        elif chat:
            turn = [{"role": "user", "content": prompt}]
            inputs = checkpoint.tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = checkpoint.tokenizer(prompt, return_tensors="pt")
        if (logits := _clear_logits(checkpoint, inputs)) is not None:
            token_ids = logits.argmax(-1).tolist()
            text = checkpoint.tokenizer.decode(token_ids)
            if len(set(token_ids)) > 1 and text.isascii() and text.isalpha() and text not in seen:
                seen.add(text)
                yield Example(prompt, chat, image, inputs, token_ids, text, logits)


def _clear_logits(checkpoint, inputs):
    """Those of the greedy answer, or None at its first close call."""
    tokens, rows = [], []
    for _ in range(NEW_TOKENS):
        rows.append(_logits(checkpoint, inputs, tokens)[-1])
        if margins(np.stack(rows)).min() < MARGIN:
            return None
        tokens.append(int(rows[-1].argmax()))
    return np.stack(rows)


def _logits(checkpoint, inputs, tokens):
    model, prompt = checkpoint.model, inputs["input_ids"][0].tolist()
    if model.config.model_type == "paddleocr_vl":
        return paddleocr.reference_logits(model, inputs, tokens)
    if model.config.model_type == "t5":
        return reference_t5_logits(model, prompt, [model.config.decoder_start_token_id, *tokens])
    if checkpoint.processor:
        return reference_image_logits(model, inputs, tokens)
    return reference_logits(model, prompt + tokens)
