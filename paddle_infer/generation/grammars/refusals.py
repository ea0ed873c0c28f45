"""Puts llguidance's errors into one line that speaks of what the user gave."""

import re

_LONGEST_REASON = 300
# The keywords that llguidance's messages about a schema mean but do not name.
_KEYWORDS = {
    "regex for": "minimum or maximum",
    "patternProperty": "patternProperties",
    "regex": "pattern",
    "multiple of": "multipleOf",
    "incompatible types": "type, enum or const",
    "Pointer": "$ref",
    "Resource": "$ref or $schema",
}
# Positions in the Lark that we wrote mean nothing to the user, who cannot set llguidance's options either.
_NOT_THE_USERS = re.compile(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?|\. Enable 'coerce_one_of'.*")


def refusal(name: str, error: str) -> str:
    """`name` is the parameter that holds the constraint."""
    cause = reason(error)
    if name == "grammar":
        return f"grammar cannot be enforced: {cause}. Check it against Lark's syntax; its first rule is `start`."
    cause = _NOT_THE_USERS.sub("", cause)
    if name == "json_schema" and cause.startswith("oneOf"):
        return f"{name} cannot be enforced: a value may fit several branches of oneOf. Use anyOf."
    if name == "json_schema" and (keyword := next((_KEYWORDS[word] for word in _KEYWORDS if word in cause), None)):
        cause = f"in {keyword}, {cause}"
    return f"{name} cannot be enforced: {cause}. Change or remove that part."


def reason(error: str) -> str:
    """Without the excerpt of the grammar that llguidance appends."""
    if error.startswith("NoExtension"):
        return "it allows no text that this model can write"
    message = re.split(r"\n +\d+ \| |\n<state>|\n<non-verbose", error)[0]
    line = " ".join(re.sub(r"(?m)^ *\^+$", "", message).split()).rstrip(".")
    half = _LONGEST_REASON // 2
    return line if len(line) <= _LONGEST_REASON else f"{line[:half]} ... {line[-half:]}"
