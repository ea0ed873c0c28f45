"""Renders a conversation with the checkpoint's chat template."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import meta
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.processing.tokenizer_settings import TurnTemplates

Message = Mapping[str, Any]

IMAGE = "<image>"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise RequestError(f"The model's chat template refuses these messages: {message}")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Not `json.dumps` itself, whose hooks would call a template's functions outside the sandbox."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=8)
def _compile(source: str, keep_trailing_newline: bool = False) -> jinja2.Template:
    # A template comes with the checkpoint, so it runs in a sandbox.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=keep_trailing_newline,
        extensions=[loopcontrols, _GenerationTag],
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(source)


def render_chat(tokenizer: Tokenizer, messages: Sequence[Message]) -> str:
    """The conversation, followed by the opening of the assistant's turn."""
    if tokenizer.chat_template is None:
        raise RequestError(
            "This model has no chat template. Give it a plain prompt, or use an instruction-tuned model."
        )
    _check_messages(messages)
    try:
        if isinstance(tokenizer.chat_template, TurnTemplates):
            return _render_turns(tokenizer.chat_template, messages)
        return _compile(tokenizer.chat_template).render(
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
            **tokenizer.special_tokens,
        )
    except RequestError:
        raise
    except Exception as error:  # A template's expressions can fail in any way that Python's can.
        raise CheckpointError(f"The model's chat template failed ({error}). Give it a plain prompt instead.") from None


def _render_turns(templates: TurnTemplates, messages: Sequence[Message]) -> str:
    context: dict[str, Any] = {"is_training": False}

    def render(source: str, **values: Any) -> str:
        return _compile(source, keep_trailing_newline=True).render(context | values)

    if messages[0]["role"] == "system":
        if "system" not in meta.find_undeclared_variables(jinja2.Environment().parse(templates.system or "")):
            _refuse("it has no place for a system message. Leave that out.")
        context["system"], messages = messages[0]["content"], messages[1:]
    if [message["role"] for message in messages] != ["user", "assistant"] * (len(messages) // 2) + ["user"]:
        _refuse("the user and the assistant must take turns, with the user first and last.")
    *past, query = (message["content"] for message in messages)
    if past and not templates.conversation:
        _refuse("it has no form for earlier turns. Give one message.")
    text = render(templates.system or "")
    context["length"] = len(past) // 2 + 1
    for index, (user, bot) in enumerate(zip(past[::2], past[1::2], strict=True)):
        context |= {"is_first": index == 0, "is_last": False}
        text += "".join(render(part, user=user, bot=bot, index=index) for part in templates.conversation or ())
    return text + render(
        "{{ query }}" if templates.query is None else templates.query, query=query, index=len(past) // 2
    )


def without_images(
    messages: Sequence[Message], as_parts: bool, quote: Callable[[str], str]
) -> tuple[list[Message], list[object]]:
    """The messages as a template takes them, with content as parts or as one string, and their images."""
    _check_messages(messages)
    written: list[Message] = []
    images: list[object] = []
    for index, message in enumerate(messages):
        content, parts = message["content"], []
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind == "text" and isinstance(part.get("text"), str):
                parts.append({"type": "text", "text": quote(part["text"])})
            elif kind == "image" and part.get("image") is not None:
                parts.append({"type": "image"})  # A template must not get hold of an object that can write files.
                images.append(part["image"])
            else:
                raise RequestError(
                    f'Each part of message {index} must be {{"type": "text", "text": ...}} '
                    'or {"type": "image", "image": ...}.'
                )
        written.append({**message, "content": parts if as_parts else "".join(p.get("text", IMAGE) for p in parts)})
    return written, images


def _check_messages(messages: Sequence[Message]) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError('messages must be a non-empty list such as [{"role": "user", "content": "Hello"}].')
    for index, message in enumerate(messages):
        role, content = (message.get("role"), message.get("content")) if isinstance(message, Mapping) else (None, None)
        if not isinstance(role, str) or not (
            isinstance(content, str) or (isinstance(content, list | tuple) and content)
        ):
            raise RequestError(
                f"Message {index} must have a 'role', a string, and a 'content', a string or a list of parts."
            )
