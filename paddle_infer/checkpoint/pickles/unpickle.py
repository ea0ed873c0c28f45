"""Reads the structure of a pickle without running it, and without loading its bulk data.

Python's unpickler will not do, even with `find_class` overridden: it loads every array, allocates whatever a length or
a memo index says, and sets attributes on what `find_class` returned.
"""

import os
import pickle
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

from paddle_infer.checkpoint.stored import MalformedError, NotWeightsError, expect

Persistent = Callable[[object], object]  # Resolves a reference to something outside the pickle.

_MOST_INSTRUCTIONS = 2_000_000  # A tensor takes about 30.
_LONGEST_NAME = 1024

_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False, pickle.EMPTY_TUPLE: ()}
_TUPLES = {pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
# Each with the `struct` format of the number that follows it.
_NUMBERS = {pickle.BININT1: "B", pickle.BININT2: "<H", pickle.BININT: "<i", pickle.BINFLOAT: ">d"}
_TEXTS = {pickle.SHORT_BINUNICODE: "B", pickle.BINUNICODE: "<I", pickle.BINUNICODE8: "<Q"}
_BYTES = {pickle.SHORT_BINBYTES: "B", pickle.BINBYTES: "<I", pickle.BINBYTES8: "<Q", pickle.BYTEARRAY8: "<Q"}
_PYTHON_2_STRINGS = {pickle.SHORT_BINSTRING: "B", pickle.BINSTRING: "<I"}
_PUTS = {pickle.BINPUT: "B", pickle.LONG_BINPUT: "<I"}
_GETS = {pickle.BINGET: "B", pickle.LONG_BINGET: "<I"}
_SKIPPED = {pickle.PROTO: "B", pickle.FRAME: "<Q"}


@dataclass(frozen=True)
class Span:
    """Bytes, or a long text, left where they lie in the stream."""

    start: int
    size: int
    utf8: bool = False


class Stateful:
    """A stand-in that its pickle fills in after making it."""

    def set_state(self, state: object) -> None:
        raise NotImplementedError


def ordered_dict(pairs: object = None) -> dict[str | int, Any]:
    """Stands in for OrderedDict, to which Python 2 passes the items."""
    result: dict[str | int, Any] = {}
    if pairs is not None:
        listed = expect(pairs, list, "a dictionary's content")
        for pair in listed:
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise MalformedError("a dictionary's item is not a pair")
            _set_items(result, list(pair))
        listed.clear()  # Or a small pickle could have one long list copied without end.
    return result


def unpickle(stream: IO[bytes], allowed: Mapping[str, object], persistent: Persistent | None = None) -> Any:
    """Reads one pickle from the stream's position. `allowed` maps each name that it may use to a stand-in."""
    return _Machine(stream, allowed, persistent).run()


def _set_items(target: object, items: list[Any]) -> None:
    keys, values = items[::2], items[1::2]
    # Hashing a deeply nested tuple would overflow the C stack, and long numbers can be made to collide.
    named = all(type(key) is str or (type(key) is int and key.bit_length() < 64) for key in keys)
    if not named or len(keys) != len(values):
        raise MalformedError("a dictionary has a key that is no name")
    expect(target, dict, "a dictionary").update(zip(keys, values, strict=True))


class _Machine:
    def __init__(self, stream: IO[bytes], allowed: Mapping[str, object], persistent: Persistent | None) -> None:
        self._stream, self._allowed, self._persistent = stream, allowed, persistent
        start = stream.tell()
        self._end = stream.seek(0, os.SEEK_END)
        stream.seek(start)
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self) -> Any:
        for _ in range(_MOST_INSTRUCTIONS):
            code = self._take(1)
            if code == pickle.STOP:
                return self._top()
            if not self._change(code):
                self._stack.append(self._value(code))
        raise MalformedError("its pickle is far longer than a state dict's")

    def _change(self, code: bytes) -> bool:
        """Carries out an instruction that makes no new value. False if it is not one of those."""
        if code in _PUTS or code == pickle.MEMOIZE:
            self._memo[self._number(_PUTS[code]) if code in _PUTS else len(self._memo)] = self._top()
        elif code == pickle.MARK:
            self._marks.append(len(self._stack))
        elif code in (pickle.SETITEM, pickle.SETITEMS):
            items = self._pop(2) if code == pickle.SETITEM else self._pop_to_mark()
            _set_items(self._top(), items)
        elif code in (pickle.APPEND, pickle.APPENDS):
            items = self._pop(1) if code == pickle.APPEND else self._pop_to_mark()
            expect(self._top(), list, "a list").extend(items)
        elif code == pickle.BUILD:
            (state,) = self._pop(1)
            if not isinstance(self._top(), dict):  # A state dict's `_metadata` holds only its modules' versions.
                expect(self._top(), Stateful, "an object with a state").set_state(state)
        elif code in _SKIPPED:
            self._number(_SKIPPED[code])
        else:
            return False
        return True

    def _value(self, code: bytes) -> object:
        if code in _NUMBERS:
            return self._number(_NUMBERS[code])
        if code in _GETS:
            if (index := self._number(_GETS[code])) not in self._memo:
                raise MalformedError("its pickle refers to a value that it never stored")
            return self._memo[index]
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _TUPLES or code == pickle.TUPLE:
            return tuple(self._pop(_TUPLES[code]) if code in _TUPLES else self._pop_to_mark())
        if code in _TEXTS:
            return self._text(self._number(_TEXTS[code]), utf8=True)
        if code in _PYTHON_2_STRINGS:
            return self._text(self._number(_PYTHON_2_STRINGS[code]), utf8=False)
        if code in _BYTES:
            return self._skip(self._number(_BYTES[code]), utf8=False)
        if code in (pickle.EMPTY_DICT, pickle.EMPTY_LIST):
            return {} if code == pickle.EMPTY_DICT else []
        if code == pickle.LONG1:
            return int.from_bytes(self._take(self._number("B")), "little", signed=True)
        if code == pickle.INT:  # Python 2 writes those beyond 32 bits so.
            if not (digits := self._line()).removeprefix("-").isdecimal():
                raise MalformedError("its pickle has a number that is none")
            return int(digits)
        if code == pickle.GLOBAL:
            return self._stand_in(self._line(), self._line())
        if code == pickle.STACK_GLOBAL:
            return self._stand_in(*(expect(part, str, "a function's name") for part in self._pop(2)))
        if code == pickle.REDUCE:
            return self._call(*self._pop(2))
        if code == pickle.BINPERSID and self._persistent:
            return self._persistent(*self._pop(1))
        if code == pickle.INST:  # It names a callable, which the message should too.
            self._stand_in(self._line(), self._line())
        raise MalformedError(f"the byte at {self._stream.tell() - 1} of its pickle is no instruction of a state dict")

    def _stand_in(self, module: str, name: str) -> object:
        # Protocol 2 writes Python 2's name.
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name not in self._allowed:
            raise NotWeightsError(f"names {full_name!a}, which plain weights do not need, so nothing in it was run")
        return self._allowed[full_name]

    def _call(self, function: object, arguments: object) -> object:
        # Of all that a pickle can make here, only stand-ins are callable.
        if not callable(function):
            raise MalformedError("its pickle calls what is no function")
        try:
            return function(*expect(arguments, tuple, "a call's arguments"))
        except TypeError:
            raise MalformedError("its pickle makes a call with the wrong arguments") from None

    def _top(self) -> Any:
        self._check_depth(1)
        return self._stack[-1]

    def _pop(self, count: int) -> list[Any]:
        self._check_depth(count)
        start = len(self._stack) - count
        values, self._stack[start:] = self._stack[start:], []
        return values

    def _pop_to_mark(self) -> list[Any]:
        if not self._marks:
            raise MalformedError("its pickle ends a list that it never began")
        return self._pop(len(self._stack) - self._marks.pop())

    def _check_depth(self, count: int) -> None:
        if len(self._stack) - count < (self._marks[-1] if self._marks else 0):
            raise MalformedError("its pickle uses a value that it never made")

    def _take(self, size: int) -> bytes:
        content = self._stream.read(size)
        if len(content) != size:
            raise MalformedError("its pickle ends early")
        return content

    def _number(self, layout: str) -> Any:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]

    def _line(self) -> str:
        line = self._stream.readline(_LONGEST_NAME // 4)
        if not line.endswith(b"\n"):
            raise MalformedError("its pickle ends inside a name")
        return line[:-1].decode("latin-1")

    def _text(self, size: int, utf8: bool) -> str | Span:
        """Protocol 2 has no bytes, and writes an array's as text."""
        if size > _LONGEST_NAME:
            return self._skip(size, utf8)
        try:
            return self._take(size).decode("utf-8" if utf8 else "latin-1")
        except UnicodeDecodeError:
            raise MalformedError("its pickle has a text that is not UTF-8") from None

    def _skip(self, size: int, utf8: bool) -> Span:
        start = self._stream.tell()
        if start + size > self._end:
            raise MalformedError("it ends inside a tensor")
        self._stream.seek(start + size)
        return Span(start, size, utf8)
