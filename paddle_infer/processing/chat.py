"""Renders a conversation with the checkpoint's chat template."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.processing.tokenizer import Tokenizer

Message = Mapping[str, Any]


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
def _compile(source: str) -> jinja2.Template:
    # A template comes with the checkpoint, so it runs in a sandbox.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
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
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError('messages must be a non-empty list such as [{"role": "user", "content": "Hello"}].')
    for index, message in enumerate(messages):
        if not (isinstance(message, Mapping) and all(isinstance(message.get(k), str) for k in ("role", "content"))):
            raise RequestError(f"Message {index} must have a 'role' and a 'content', both strings.")
    try:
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
