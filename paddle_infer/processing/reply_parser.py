"""Splits the assistant's turn into reasoning, text and tool calls, as it is generated."""

import json
import re
import secrets
import string
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from paddle_infer.processing.call_formats import ARGS, CALL_ID, PYTHON_TAG
from paddle_infer.processing.replies import END_THINK, THINK, ReplyFormat
from paddle_infer.processing.text_reader import Reading, TextReader

Reason = TypeVar("Reason", bound=str | None)

_WORD = re.compile(r"[\w.-]*", re.ASCII)
_ARGUMENT_KEYS = ("arguments", "parameters")  # Models mix them up.
_ID_LENGTH = 9  # Mistral's templates take no other.


@dataclass
class CallDelta:
    index: int
    id: str | None = None  # Only a call's first delta has its id and name.
    name: str | None = None
    arguments: str = ""  # A piece of JSON text.


@dataclass
class Delta:
    reasoning: str = ""
    text: str = ""
    calls: list[CallDelta] = field(default_factory=list)


@dataclass
class WrittenCall:
    id: str
    name: str
    arguments: str = ""  # Not valid JSON if the call was cut off, or the model got it wrong.
    source: str = ""  # All that the model wrote for it.


class ReplyParser:
    """Gives the same parts however the text is cut. What is no call of an offered tool stays text."""

    def __init__(self, reply: ReplyFormat | None) -> None:
        """Without `reply`, all is text."""
        self.calls: list[WrittenCall] = []
        self._reply = reply or ReplyFormat()
        self._names = {tool.name for tool in self._reply.choice.callable_tools}
        self._reader = TextReader()
        self._delta = Delta()
        self._call_start = 0
        self._parsing = self._turn() if reply else self._reader.rest(self._add_text)

    def feed(self, text: str, final: bool = False) -> Delta:
        """What `text` settles. Anything that may yet become a marker is held back, until the `final` piece."""
        self._reader.text += text
        self._reader.complete = final
        next(self._parsing, None)
        delta, self._delta = self._delta, Delta()
        return delta

    def finish_reason(self, reason: Reason) -> Reason | Literal["tool_calls"]:
        return "tool_calls" if reason == "stop" and self.calls else reason

    def _turn(self) -> Reading[None]:
        reader, opening = self._reader, self._reply.calls.opening
        if (yield from reader.accept(THINK)) or self._reply.opens_reasoning:
            yield from reader.skip_space()
            yield from reader.until(END_THINK, self._add_reasoning)
            yield from reader.accept(END_THINK)
            yield from reader.skip_space()
        if self._names and opening:
            while (yield from reader.until(opening, self._add_text)):
                if not (yield from self._attempt(self._marked_calls())):
                    start = reader.position
                    yield from reader.accept(opening)
                    self._add_text(reader.text[start : reader.position])
        elif self._names:
            while (yield from self._attempt(self._bare_call())):
                pass
        yield from reader.rest(self._add_text)

    def _attempt(self, calls: Reading[None]) -> Reading[bool]:
        """Goes back to where it was if `calls` finds none."""
        reader, known = self._reader, len(self.calls)
        start = self._call_start = reader.position
        yield from calls
        if len(self.calls) == known:
            reader.position = start
            return False
        self._end_call()
        yield from reader.skip_space()
        return True

    def _bare_call(self) -> Reading[None]:
        yield from self._reader.accept(";" if self.calls else PYTHON_TAG)
        yield from self._call_object()

    def _marked_calls(self) -> Reading[None]:
        reader, format = self._reader, self._reply.calls
        yield from reader.accept(format.opening)
        if format.listed and (yield from reader.accept("[")):
            yield from self._call_list()
        elif format.after_name is not None:
            yield from self._name_then_arguments()
        else:
            yield from self._call_object()
        if format.closing:
            yield from reader.accept(format.closing)

    def _call_list(self) -> Reading[None]:
        reader = self._reader
        if not (yield from self._call_object()):
            return
        while not (yield from reader.accept("]")):
            self._end_call()
            start = reader.position
            if not ((yield from reader.accept(",")) and (yield from self._call_object())):
                reader.position = start
                return

    def _name_then_arguments(self) -> Reading[None]:
        reader = self._reader
        yield from reader.skip_space()
        name = yield from reader.span(_WORD)
        if (yield from reader.accept(CALL_ID)):
            yield from reader.span(_WORD)
        yield from reader.accept(ARGS)
        if name in self._names and (yield from reader.peek("{")):
            self._start_call(name)
            yield from reader.json_value(self._add_arguments)

    def _call_object(self) -> Reading[bool]:
        """Reads {"name": ..., "arguments": ...} in any order. False if it is no call."""
        reader, started = self._reader, False
        members: dict[str, Any] = {}
        more = yield from reader.accept("{")
        while more:
            key = yield from self._value()
            if not isinstance(key, str) or not (yield from reader.accept(":")):
                return started
            if key in _ARGUMENT_KEYS and "name" in members and not started and (yield from reader.peek("{")):
                self._start_call(members["name"])
                started = True
                yield from reader.json_value(self._add_arguments)
            else:
                members[key] = value = yield from self._value()
                if value is None or (key == "name" and not (isinstance(value, str) and value in self._names)):
                    return started
            more = yield from reader.accept(",")
        if (yield from reader.accept("}")) and not started and "name" in members:
            # The arguments came before the name, or as a string of JSON, or not at all.
            given = [members[key] for key in _ARGUMENT_KEYS if key in members]
            if given or (self._reply.calls.opening and members.keys() <= {"name", "type", "id"}):
                arguments = given[0] if given else {}
                self._start_call(members["name"])
                self._add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
                return True
        return started

    def _value(self) -> Reading[Any]:
        """A JSON string, object or array, or else None."""
        pieces: list[str] = []
        yield from self._reader.json_value(pieces.append)
        try:
            return json.loads("".join(pieces))
        except (ValueError, RecursionError):
            return None

    def _start_call(self, name: str) -> None:
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
        self._delta.calls.append(CallDelta(len(self.calls), call_id, name))
        self.calls.append(WrittenCall(call_id, name))

    def _end_call(self) -> None:
        self.calls[-1].source += self._reader.text[self._call_start : self._reader.position]
        self._call_start = self._reader.position

    def _add_arguments(self, piece: str) -> None:
        if not self._delta.calls:
            self._delta.calls.append(CallDelta(len(self.calls) - 1))
        self._delta.calls[-1].arguments += piece
        self.calls[-1].arguments += piece

    def _add_reasoning(self, piece: str) -> None:
        self._delta.reasoning += piece

    def _add_text(self, piece: str) -> None:
        self._delta.text += piece
