"""The process that renders chat templates, which come with a checkpoint and so are not trusted.

Jinja's sandbox keeps a template from files and objects, but not from time or memory: `9 ** 9 ** 9` is one operation,
which no thread can interrupt. This file runs as a script, so it imports nothing of the package.
"""

import contextlib
import functools
import json
import marshal
import os
import resource
import signal
import sys
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment


class Limits(NamedTuple):
    steps: int  # Loop iterations and calls.
    characters: int
    memory_bytes: int
    cpu_seconds: float  # For work within single steps, which cannot be counted.

    @classmethod
    def for_conversation(cls, messages: int, size: int) -> "Limits":
        """Some published templates scan the whole conversation for each message, hence the square."""
        steps = 1_000_000 + 2 * size + 4 * messages**2
        return cls(steps, 16_000_000 + 8 * size, (512 << 20) + 64 * size, steps / 200_000)


class _Refusal(Exception):
    pass


class _OverLimit(Exception):
    pass


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: object) -> NoReturn:
    raise _Refusal(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Not `json.dumps` itself, whose hooks would call a template's functions outside the sandbox."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class Sandbox(ImmutableSandboxedEnvironment):
    """Transformers' environment for chat templates, with a count of the steps that a template takes."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.filters.update(tojson=_to_json, counted=jinja2.pass_context(lambda _, items: self._counted(items)))
        self.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
        self.steps = self.max_steps = 0
        self._parent = os.getppid()

    def counting_template(self, source: str) -> jinja2.Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
        return self.from_string(tree.set_environment(self))  # type: ignore[arg-type]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._count_step()
        return super().call(context, function, *args, **kwargs)

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._count_step()
            yield item

    def _count_step(self) -> None:
        self.steps += 1
        if self.steps > self.max_steps:
            raise _OverLimit(f"{self.max_steps:,} loop iterations and calls")
        if self.steps % 4096 == 0 and os.getppid() != self._parent:
            sys.exit()  # Nobody is waiting for the text any more.


_sandbox = functools.cache(Sandbox)


@functools.lru_cache(maxsize=32)
def _compile(source: str, keep_trailing_newline: bool = False) -> jinja2.Template:
    _sandbox().keep_trailing_newline = keep_trailing_newline
    return _sandbox().counting_template(source)


def _render_turns(system: str | None, conversation: list[str] | None, query: str | None, messages: Any) -> str:
    """Renders PaddleNLP's kind of template, which has a part for the opening, each past exchange and the question."""
    context: dict[str, Any] = {"is_training": False}

    def render(source: str, **values: Any) -> str:
        return _compile(source, keep_trailing_newline=True).render(context | values)

    if messages[0]["role"] == "system":
        if not any(name.name == "system" for name in _sandbox().parse(system or "").find_all(nodes.Name)):
            _refuse("it has no place for a system message. Leave that out.")
        context["system"], messages = messages[0]["content"], messages[1:]
    if [message["role"] for message in messages] != ["user", "assistant"] * (len(messages) // 2) + ["user"]:
        _refuse("the user and the assistant must take turns, with the user first and last.")
    *past, question = (message["content"] for message in messages)
    if past and not conversation:
        _refuse("it has no form for earlier turns. Give one message.")
    text = render(system or "")
    context["length"] = len(past) // 2 + 1
    for index, (user, bot) in enumerate(zip(past[::2], past[1::2], strict=True)):
        context |= {"is_first": index == 0, "is_last": False}
        text += "".join(render(part, user=user, bot=bot, index=index) for part in conversation or ())
    return text + render("{{ query }}" if query is None else query, query=question, index=len(past) // 2)


def _render(template: Any, variables: dict[str, Any], limits: Limits) -> tuple[str, str]:
    """Returns the outcome (text, refused, over limit or failed), and the text or the reason."""
    _sandbox().steps, _sandbox().max_steps = 0, limits.steps
    try:
        if isinstance(template, str):
            text = _compile(template).render(variables)
        else:
            system, conversation, query = template
            text = _render_turns(system, conversation, query, variables["messages"])
        if len(text) > limits.characters:
            raise _OverLimit(f"{limits.characters:,} characters")
        return "text", text
    except MemoryError:
        return "over limit", f"{limits.memory_bytes >> 20:,} MiB of memory"
    except Exception as error:  # A template's expressions can fail in any way that Python's can.
        return {_Refusal: "refused", _OverLimit: "over limit"}.get(type(error), "failed"), str(error)[:10_000]


@contextlib.contextmanager
def _enforcing(limits: Limits) -> Iterator[None]:
    before = soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux" and (soft == resource.RLIM_INFINITY or soft > limits.memory_bytes):
        resource.setrlimit(resource.RLIMIT_AS, (limits.memory_bytes, hard))
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)  # Its signal ends the process.
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    resource.setrlimit(resource.RLIMIT_AS, before)


def main() -> None:
    """Answers each request on stdin, until that is closed."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A server that is told to stop still finishes its requests.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with contextlib.suppress(EOFError):
        while True:
            request, given_limits = marshal.load(sys.stdin.buffer)
            template, variables = marshal.loads(request)
            with _enforcing(limits := Limits(*given_limits)):
                reply = _render(template, variables, limits)
            marshal.dump(reply, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
