"""Renders a conversation with the checkpoint's chat template, in a worker process that limits its work."""

import functools
import marshal
import signal
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import nodes

from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.processing import template_worker
from paddle_infer.processing.template_worker import Limits, Sandbox
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.processing.worker_pool import WorkerDied, WorkerPool

Message = Mapping[str, Any]

_MARSHAL_VERSION = 2  # Later ones write a repeated string once, so the size would not be the conversation's.


class TemplateLimitError(CheckpointError):
    """The chat template took more work, memory or text than a conversation of this size can need."""


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    add_generation_prompt: bool = True,
    options: Mapping[str, Any] | None = None,
) -> str:
    """The conversation, followed by the opening of the assistant's turn. The messages must be plain data.

    `options` are further variables for the template, such as `tools`.
    """
    if (template := tokenizer.chat_template) is None:
        raise RequestError(
            "This model has no chat template. Give it a plain prompt, or use an instruction-tuned model."
        )
    variables = dict(
        tokenizer.special_tokens,
        messages=messages,
        add_generation_prompt=add_generation_prompt,
        tools=None,
        documents=None,
    )
    variables.update(options or {})
    source = template if isinstance(template, str) else tuple(template)
    request = marshal.dumps((source, variables), _MARSHAL_VERSION)
    outcome, text = _ask_worker(request, Limits.for_conversation(len(messages), len(request)))
    if outcome == "refused":
        raise RequestError(f"The model's chat template refuses these messages: {text}")
    if outcome == "over limit":
        raise TemplateLimitError(
            f"The model's chat template failed: it went past the limit of {text} for this conversation. "
            "Correct the template, or give the model a plain prompt."
        )
    if outcome == "failed":
        raise CheckpointError(f"The model's chat template failed ({text}). Give it a plain prompt instead.")
    return text


def template_strings(tokenizer: Tokenizer) -> tuple[str, ...]:
    """The strings in the template's expressions, among which are those that it looks for in a message."""
    return _strings(tokenizer.chat_template) if isinstance(tokenizer.chat_template, str) else ()


@functools.lru_cache(maxsize=8)
def _strings(source: str) -> tuple[str, ...]:
    values = {node.value for node in Sandbox().parse(source).find_all(nodes.Const)}  # Parsing evaluates nothing.
    return tuple(sorted((value for value in values if value and isinstance(value, str)), key=lambda s: (-len(s), s)))


_workers = WorkerPool(template_worker.__file__)


def _ask_worker(request: bytes, limits: Limits) -> tuple[str, str]:
    try:
        reply: tuple[str, str] = _workers.ask((request, tuple(limits)))
    except WorkerDied as died:
        if died.status == -signal.SIGPROF:
            return "over limit", f"{limits.cpu_seconds:.0f} seconds of processor time"
        return "failed", str(died)
    return reply
