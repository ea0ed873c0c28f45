"""What a caller may give as a prompt, and its checked form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from paddle_infer.batch import Array
from paddle_infer.config import ModelCard
from paddle_infer.errors import RequestError
from paddle_infer.processing.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    """Give `text` or `token_ids`, or `embeds`, or both: the embeddings then come first.

    `embeds` is [positions, embedding width], like one row of Transformers' `inputs_embeds`.
    """

    text: str | None = None
    token_ids: Sequence[int] | Array | None = None
    embeds: ArrayLike | None = None
    images: Sequence[object] | None = None


PromptLike = str | Sequence[int] | Array | Prompt


@dataclass(frozen=True)
class EncodedPrompt:
    token_ids: list[int]  # The id -1 - n stands for row n of `embeds`.
    embeds: Array | None = None
    prefix_length: int = 0  # Leading tokens that attend to each other bidirectionally.
    # Each is float32 tiles [tiles, 3, size, size], or ready-made features [rows, width]. Unless the model
    # cross-attends, their features continue the rows of `embeds`, in order.
    images: tuple[Array, ...] = ()
    image_starts: tuple[int, ...] = ()  # With cross-attention: the first token that sees each image.
    memory: tuple[Array, ...] = ()  # With cross-attention: each image's features, once the engine has them.


class PromptEncoder:
    def __init__(self, card: ModelCard, tokenizer: Tokenizer | None) -> None:
        self._card = card
        self._tokenizer = tokenizer

    def tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(
                f"This model has no tokenizer, which {purpose} needs. Use token ids, or put tokenizer.json "
                "(or vocab.json and merges.txt, or tokenizer.model) into its folder."
            )
        return self._tokenizer

    def encode(self, prompt: PromptLike) -> EncodedPrompt:
        if not isinstance(prompt, Prompt):
            prompt = Prompt(text=prompt) if isinstance(prompt, str) else Prompt(token_ids=prompt)
        if prompt.images is not None and (not isinstance(prompt.images, list | tuple) or prompt.images):
            raise RequestError(f"A {self._card.family} model takes no images. Leave them out of the prompt.")
        if prompt.text is not None and prompt.token_ids is not None:
            raise RequestError("The prompt has both text and token_ids. Give only one of them.")
        if not isinstance(prompt.text, str | None):
            raise RequestError(f"A prompt's text must be a string, not {type(prompt.text).__name__}.")
        embeds = None if prompt.embeds is None else self._checked_embeds(prompt.embeds)
        token_ids = [] if embeds is None else list(range(-1, -1 - len(embeds), -1))
        if prompt.text:
            token_ids += self.checked_ids(self.tokenizer("a text prompt").encode(prompt.text))
        elif prompt.token_ids is not None:
            token_ids += self.checked_ids(prompt.token_ids)
        if not token_ids:
            raise RequestError("The prompt is empty. Give some text, or at least one token id.")
        self.check_length(len(token_ids), "The prompt")
        return EncodedPrompt(token_ids, embeds)

    def encode_continuation(self, continuation: str | Sequence[int]) -> list[int]:
        given = (
            self.tokenizer("text").encode_continuation(continuation) if isinstance(continuation, str) else continuation
        )
        if token_ids := self.checked_ids(given):
            return token_ids
        raise RequestError("The continuation is empty. Give some text, or at least one token id.")

    def check_length(self, tokens: int, subject: str) -> None:
        if tokens > self._card.context_length:
            raise RequestError(
                f"{subject} has {tokens} tokens, but the model's context holds {self._card.context_length}. Shorten it."
            )

    def checked_ids(self, token_ids: object) -> list[int]:
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        if not isinstance(ids, list | tuple | range):
            raise RequestError(f"Expected a string, a list of token ids or a Prompt, not {type(token_ids).__name__}.")
        vocab_size = self._card.vocab_size
        for token in ids:
            if type(token) is not int and not isinstance(token, np.integer):
                raise RequestError(f"Token ids must be a flat list of integers, but one is a {type(token).__name__}.")
            if not 0 <= token < vocab_size:
                raise RequestError(
                    f"The token id {token} is out of range: the vocabulary has {vocab_size} ids, 0 to "
                    f"{vocab_size - 1}. Use this model's own tokenizer."
                )
        return list(map(int, ids))

    def _checked_embeds(self, given: ArrayLike) -> Array:
        width = self._card.embedding_width
        try:
            embeds = np.asarray(given).astype(np.float32)
        except (TypeError, ValueError, RuntimeError) as error:
            raise RequestError(f"embeds must be an array of numbers, [positions, {width}] ({error}).") from None
        if embeds.ndim != 2 or embeds.shape[1] != width:
            raise RequestError(f"embeds must have shape [positions, {width}], not {list(embeds.shape)}.")
        if not np.isfinite(embeds).all():
            raise RequestError("embeds has non-finite values (NaN or infinity). Check what computed them.")
        return embeds
