"""Reads text that is still arriving. Each method is a generator, which yields whenever it must wait for more."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_JSON_SIGN = re.compile(r'[\\"{}\[\]]')


class TextReader:
    """What it reads does not depend on how the text was cut into pieces."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.complete = False  # No more text will come.

    def span(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Reads the longest match of `pattern`, which is any number of one class of characters."""
        start = self.position
        while True:
            match = pattern.match(self.text, self.position)
            self.position = match.end() if match else self.position
            if self.position < len(self.text) or self.complete:
                return self.text[start : self.position]
            yield

    def skip_space(self) -> Reading[str]:
        return (yield from self.span(_SPACE))

    def accept(self, literal: str) -> Reading[bool]:
        """Reads `literal` and any whitespace before it, or nothing if it does not come next."""
        start = self.position
        yield from self.skip_space()
        while not (found := self.text.startswith(literal, self.position)):
            if self.complete or not literal.startswith(self.text[self.position : self.position + len(literal)]):
                break
            yield
        self.position = self.position + len(literal) if found else start
        return found

    def peek(self, literal: str) -> Reading[bool]:
        start = self.position
        found = yield from self.accept(literal)
        self.position = start
        return found

    def until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Passes on the text up to `marker` and the whitespace before it. False if the text ends first."""
        while True:
            found = self.text.find(marker, self.position)
            if found < 0 and self.complete:
                self._pass_on(len(self.text), sink)
                return False
            begun = next((size for size in range(len(marker) - 1, 0, -1) if self.text.endswith(marker[:size])), 0)
            end = found if found >= 0 else len(self.text) - begun
            self._pass_on(self.position + len(self.text[self.position : end].rstrip()), sink)
            if found >= 0:
                return True
            yield

    def rest(self, sink: Sink) -> Reading[None]:
        self._pass_on(len(self.text), sink)
        while not self.complete:
            yield
            self._pass_on(len(self.text), sink)

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Passes on a string, object or array, by its quotes and brackets alone. False if none comes, or it is open."""
        yield from self.skip_space()
        if not self.text.startswith(('"', "{", "["), self.position):
            return False
        depth, in_string, scanned = 0, False, self.position
        while True:
            while sign := _JSON_SIGN.search(self.text, scanned):
                scanned = sign.end()
                if sign[0] == '"':
                    in_string = not in_string
                elif sign[0] == "\\":
                    scanned += in_string
                elif not in_string:
                    depth += 1 if sign[0] in "{[" else -1
                if depth == 0 and not in_string:
                    self._pass_on(scanned, sink)
                    return True
            scanned = max(scanned, len(self.text))
            self._pass_on(len(self.text), sink)
            if self.complete:
                return False
            yield

    def _pass_on(self, end: int, sink: Sink) -> None:
        if end > self.position:
            sink(self.text[self.position : end])
            self.position = end
