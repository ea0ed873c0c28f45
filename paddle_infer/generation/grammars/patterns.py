"""Regular expressions, where the dialects that users check answers with disagree."""

import re

_ESCAPE_OR_NEGATED_CLASS = re.compile(r"\\.|\[\^(?:\\.|[^\]\\])*\]?", re.DOTALL)
_NARROWER = {r"\D": r"\P{Nd}", r"\S": r"[^\s\x1c-\x1f]", r"\W": r"[^\p{L}\p{M}\p{N}\p{Pc}]"}


def narrowed_pattern(pattern: str) -> str:
    """Keeps out of `\\D`, `\\S` and `\\W` all that Python counts as a digit, a space or a letter."""
    return _ESCAPE_OR_NEGATED_CLASS.sub(lambda found: _NARROWER.get(found[0], found[0]), pattern)
