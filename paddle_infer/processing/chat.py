"""Renders a conversation with the checkpoint's chat template."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.processing.template_sources import TurnTemplates
from paddle_infer.processing.tokenizer import Tokenizer

Message = Mapping[str, Any]

IMAGE = "<image>"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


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
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    return environment.from_string(source)


def template_strings(tokenizer: Tokenizer) -> tuple[str, ...]:
    """The strings in the template's expressions, among which are those that it looks for in a message."""
    return _strings(tokenizer.chat_template) if isinstance(tokenizer.chat_template, str) else ()


@functools.lru_cache(maxsize=8)
def _strings(source: str) -> tuple[str, ...]:
    values = {node.value for node in _compile(source).environment.parse(source).find_all(nodes.Const)}
    return tuple(sorted((value for value in values if value and isinstance(value, str)), key=lambda s: (-len(s), s)))


def render_chat(tokenizer: Tokenizer, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
    """The conversation, followed by the opening of the assistant's turn. The messages must be plain data."""
    if tokenizer.chat_template is None:
        raise RequestError(
            "This model has no chat template. Give it a plain prompt, or use an instruction-tuned model."
        )
    try:
        if isinstance(tokenizer.chat_template, TurnTemplates):
            return _render_turns(tokenizer.chat_template, messages)
        return _compile(tokenizer.chat_template).render(
            tokenizer.special_tokens,
            messages=messages,
            add_generation_prompt=add_generation_prompt,
            tools=None,
            documents=None,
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
