"""Renders a conversation with the checkpoint's chat template, in a worker process that limits its work."""

import atexit
import contextlib
import functools
import marshal
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import nodes

from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.processing import template_worker
from paddle_infer.processing.template_worker import Limits, Sandbox
from paddle_infer.processing.tokenizer import Tokenizer

Message = Mapping[str, Any]

_RUN_SCRIPT = "import sys; sys.path[:] = sys.argv[2:]; import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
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


_idle_workers: list["subprocess.Popen[bytes]"] = []


def _ask_worker(request: bytes, limits: Limits) -> tuple[str, str]:
    worker = _take_worker()
    assert worker.stdin and worker.stdout
    try:
        marshal.dump((request, tuple(limits)), worker.stdin)
        worker.stdin.flush()
        reply: tuple[str, str] = marshal.load(worker.stdout)
    except BaseException as error:
        _end(worker)
        if not isinstance(error, EOFError | BrokenPipeError):
            raise
        if worker.returncode == -signal.SIGPROF:
            return "over limit", f"{limits.cpu_seconds:.0f} seconds of processor time"
        return "failed", f"its process ended with status {worker.returncode}"
    _idle_workers.append(worker)
    return reply


def _take_worker() -> "subprocess.Popen[bytes]":
    """Starts one if none is idle, so that no thread waits for another's template."""
    with contextlib.suppress(IndexError):
        while (worker := _idle_workers.pop()).poll() is not None:
            _end(worker)
        return worker
    command = [sys.executable, "-c", _RUN_SCRIPT, template_worker.__file__, *filter(None, sys.path)]
    # In a session of its own, which Ctrl-C in a terminal does not reach.
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _end(worker: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()


@atexit.register
def _end_idle_workers() -> None:
    while _idle_workers:
        _end(_idle_workers.pop())


os.register_at_fork(after_in_child=_idle_workers.clear)  # Two processes must not share a worker's pipes.
