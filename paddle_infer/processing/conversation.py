"""Writes a conversation as a prompt's text: in the shape that the template reads, with the messages' text quoted."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from paddle_infer.errors import PaddleInferError
from paddle_infer.preprocessing import IMAGE
from paddle_infer.processing.call_formats import SAMPLE_MESSAGES, SAMPLE_TOOLS, CallFormat, format_of
from paddle_infer.processing.chat import Message, TemplateLimitError, render_chat, template_strings
from paddle_infer.processing.quoting import MARK, only_within, quote, quote_edges, unquote
from paddle_infer.processing.tokenizer import Tokenizer

_IMAGE_PLACE = "\ud801"  # Stands for an image within a string, until the text around it has been quoted.
_ESCAPED_MARK = "\\ud800"  # As `tojson` and `repr` may write it.

_FIRST, _SECOND = "73914", "82605"  # No change of case alters them.
_MOST_SAMPLE_MESSAGES = 2048  # A template that writes this many is taken to write any number.
_PART = {"type": "text", "text": _FIRST}
# For each shape of content: a sample, and what a template that reads this shape makes of it.
_SAMPLES: dict[str, tuple[object, tuple[str, ...]]] = {
    "string": (_FIRST, (_FIRST,)),
    "one part": ([_PART], (_FIRST,)),
    "parts": ([_PART, {"type": "text", "text": _SECOND}], (_FIRST, _SECOND)),
    "with images": ([{"type": "image", "image": ""}, _PART], (IMAGE, _FIRST)),
}
# The roles before and after a role, in conversations of which most templates allow one.
_NEIGHBOURS: dict[str, list[tuple[list[str], list[str]]]] = {
    "system": [([], ["user"])],
    "user": [([], []), (["system"], [])],
    "assistant": [(["user"], ["user"]), (["system", "user"], ["user"])],
    "tool": [(["user", "assistant"], []), (["system", "user", "assistant"], [])],
}


@contextlib.contextmanager
def _unless_rejected() -> Iterator[None]:
    """Skips a trial that the template rejects. A template that runs into a limit would do so on each further trial."""
    try:
        yield
    except TemplateLimitError:
        raise
    except PaddleInferError:
        pass


class ConversationWriter:
    """A template is a program, so what it reads and writes is found by trying it on samples."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known_shapes: dict[tuple[str, str], bool] = {}

    @functools.cached_property
    def control_tokens(self) -> frozenset[str]:
        """The special tokens, and any other added token with which the template frames a turn."""
        samples = list(self._tokenizer.special_tokens.values())
        for roles in (["user", "assistant", "user"], ["system", "user", "assistant", "user"]):
            messages = [self._shaped({"role": role, "content": _FIRST}) for role in roles]
            # What follows the last message may open the answer's reasoning, and is no frame.
            with _unless_rejected():
                samples.append(render_chat(self._tokenizer, messages, add_generation_prompt=False))
        return frozenset(
            token.content
            for token in self._tokenizer.added.values()
            if len(token.content.strip()) > 1 and (token.special or any(token.content in each for each in samples))
        )

    @functools.cached_property
    def call_format(self) -> CallFormat | None:
        """How the template writes a tool call, if it shows tools and does so in a known way."""
        messages = [self._shaped(message) for message in SAMPLE_MESSAGES]
        with _unless_rejected():
            return format_of(render_chat(self._tokenizer, messages, options={"tools": SAMPLE_TOOLS}))
        return None

    def shows_role(self, role: str) -> bool:
        return self._reads(role, "string") or self._reads(role, "one part")

    def shows_all_of(self, count: int) -> bool:
        """Whether the template writes every one of so many messages, rather than only the latest."""
        turn = [self._shaped({"role": role, "content": _FIRST}) for role in ("user", "assistant")]
        count = min(count, _MOST_SAMPLE_MESSAGES)
        with _unless_rejected():
            return render_chat(self._tokenizer, turn * (count // 2) + turn[:1]).count(_FIRST) >= count
        return False

    def write(
        self, messages: Sequence[Message], quoted: Collection[str], options: Mapping[str, Any] | None = None
    ) -> str:
        """Takes what `read_messages` gives. Wherever messages or options spell one of `quoted`, it is quoted."""
        shaped = [self._shaped(message) for message in messages]
        as_given = all(map(operator.is_, shaped, messages))  # Then no image has a place to be filled in.
        text = render_chat(self._tokenizer, shaped, options=options) if as_given else self._render(shaped, options, str)
        self._tokenizer.check_length(text)
        if not (tokens := [token for token in quoted if token in text]):
            return text

        def thoroughly(string: str) -> str:
            return quote(quote_edges(string, tokens), tokens)

        def sparingly(string: str) -> str:
            string = quote_edges(string, tokens)
            for sought in template_strings(self._tokenizer):
                string = string.replace(quote_edges(sought, tokens), sought)
            return quote(string, tokens)

        def render(mark: Callable[[str], str]) -> str:
            marked = self._render(shaped, options, mark)
            return marked if _ESCAPED_MARK in text else marked.replace(_ESCAPED_MARK, MARK)

        # A template can join a token from pieces of messages, which marks on the edges give away. But they also hide
        # what it looks for in a message, such as `</think>`, so they count only if its text stays the same.
        for mark in (thoroughly, sparingly):
            with _unless_rejected():
                if unquote(marked := render(mark)) == text:
                    return only_within(marked, tokens)
        return render(lambda string: quote(string, tokens))

    def _render(self, messages: list[Message], options: Mapping[str, Any] | None, mark: Callable[[str], str]) -> str:
        marked = _map_strings(messages, lambda each: mark(each).replace(_IMAGE_PLACE, IMAGE))
        return render_chat(self._tokenizer, marked, options=_map_strings(options, mark))

    def _shaped(self, message: Message) -> Message:
        """Content stays as it was given if the template reads it so."""
        role, content = message["role"], message.get("content")
        if content is None:
            return message
        if isinstance(content, str):
            if self._reads(role, "string"):
                return message
            string = content
        else:
            with_images = any(part["type"] == "image" for part in content)
            if self._reads(role, "with images" if with_images else "parts" if len(content) > 1 else "one part"):
                return message
            string = "".join(part["text"] if part["type"] == "text" else _IMAGE_PLACE for part in content)
        as_part = not self._reads(role, "string") and self._reads(role, "one part")
        return {**message, "content": [{"type": "text", "text": string}] if as_part else string}

    def _reads(self, role: str, shape: str) -> bool:
        key = (role if role in _NEIGHBOURS else "user", shape)
        if key not in self._known_shapes:
            self._known_shapes[key] = self._shows_sample(*key)
        return self._known_shapes[key]

    def _shows_sample(self, role: str, shape: str) -> bool:
        content, expected = _SAMPLES[shape]
        for (before, after), filler in itertools.product(_NEIGHBOURS[role], ("a", [{"type": "text", "text": "a"}])):
            messages: list[Message] = [{"role": other, "content": filler} for other in before + after]
            messages.insert(len(before), {"role": role, "content": content})
            with _unless_rejected():
                text = render_chat(self._tokenizer, messages).replace(self._tokenizer.image_token, IMAGE)
                # A template for strings may print a list as Python does.
                if all(each in text for each in expected) and f"'{_FIRST}'}}" not in text:
                    return True
        return False


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map_strings(each, change) for each in value)
    return change(value) if isinstance(value, str) else value
