"""Spells labels as they would follow a prompt, with or without a space before them."""

import string
from dataclasses import replace
from enum import Enum

from paddle_infer.errors import RequestError
from paddle_infer.generation.label_tree import LabelTree
from paddle_infer.generation.labels import checked_labels
from paddle_infer.processing.prompt import EncodedPrompt, PromptEncoder
from paddle_infer.processing.replies import END_THINK, THINK

_FOLLOWED_BY_SPACE = tuple(string.ascii_letters + string.digits + ":;,.?!")


class _Ending(Enum):
    """How a prompt ends, which decides whether a space comes next."""

    WHITESPACE = "whitespace"
    MOVED_SPACE = "a space that has moved to the labels"
    WORD = "an ASCII word or its punctuation"
    OTHER = "anything else"

    def spaces_before(self, text: str) -> tuple[str, ...]:
        if self is _Ending.WHITESPACE:
            return ("",)
        if self is _Ending.MOVED_SPACE or (self is _Ending.WORD and text[0].isascii()):
            return (" ",)
        return ("", " ")  # A quote may open or close, and not every script has spaces, so both spellings count.


class LabelSpeller:
    """Checks and tokenizes one call's labels, once for all its prompts."""

    def __init__(self, labels: object, prompts: PromptEncoder) -> None:
        self._labels = checked_labels(labels)
        self._prompts, self._tokenizer = prompts, prompts.tokenizer("classify")
        # Both spellings of every label, so that a bad label is refused before any prompt is read.
        self._token_ids = {
            space + label.strip(): self._encode(space, label) for label in self._labels for space in ("", " ")
        }
        self._trees: dict[_Ending, LabelTree] = {}
        self._tree(_Ending.OTHER)

    def after(self, prompt: EncodedPrompt) -> tuple[EncodedPrompt, LabelTree]:
        """The prompt without a final space, which tokenizers join to the next word, and the labels that follow it."""
        if prompt.decoder_ids:  # The label is a text of its own.
            return prompt, self._tree(_Ending.MOVED_SPACE if self._tokenizer.opening else _Ending.WHITESPACE)
        prompt = self._without_reasoning(prompt)
        *head, last = prompt.token_ids
        text = self._text_of(last)
        if text.endswith(" ") and len(head) >= max(1, prompt.inputs.prefix_length):
            rest = self._tokenizer.encode_continuation(text[:-1]) if text[:-1] else []
            return replace(prompt, token_ids=head + rest), self._tree(_Ending.MOVED_SPACE)
        if text[-1:].isspace():
            return prompt, self._tree(_Ending.WHITESPACE)
        return prompt, self._tree(_Ending.WORD if text.endswith(_FOLLOWED_BY_SPACE) else _Ending.OTHER)

    def _without_reasoning(self, prompt: EncodedPrompt) -> EncodedPrompt:
        """Gives a reasoning model an empty thought, as its next token would otherwise be no part of its answer."""
        tokenizer = self._tokenizer
        if prompt.reply is None:
            return prompt
        end = tokenizer.added_id(END_THINK)
        if prompt.reply.opens_reasoning:
            thought = f"\n{END_THINK}\n\n"
        elif end is not None and end not in prompt.token_ids[-3:] and "enable_thinking" in str(tokenizer.chat_template):
            thought = f"{THINK}\n\n{END_THINK}\n\n"  # What such a template writes when thinking is off.
        else:
            return prompt
        return replace(prompt, token_ids=prompt.token_ids + tokenizer.encode_continuation(thought))

    def _text_of(self, token: int) -> str:
        """The token's text within a longer text. A special token has none, and neither has an embedding's place."""
        word = self._tokenizer.some_word
        return self._tokenizer.decode([*word, token])[len(self._tokenizer.decode(word)) :] if token >= 0 else ""

    def _tree(self, ending: _Ending) -> LabelTree:
        if ending not in self._trees:
            self._trees[ending] = LabelTree(
                (label, self._token_ids[space + label.strip()])
                for label in self._labels
                for space in ending.spaces_before(label.strip())
            )
        return self._trees[ending]

    def _encode(self, space: str, label: str) -> list[int]:
        token_ids = self._tokenizer.encode_continuation(space + label.strip())
        self._prompts.check_length(len(token_ids), "A label")
        for token in token_ids:
            if special := self._tokenizer.specials.get(token):
                raise RequestError(
                    f"The tokenizer reads the special token {special} in the label {label!r}. Reword it."
                )
        if not token_ids:
            raise RequestError(f"The tokenizer has no tokens for the label {label!r}. Reword it.")
        return self._prompts.checked_ids(token_ids)
