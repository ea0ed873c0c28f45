"""Rows that hold a whole conversation in place of a prompt."""

import json
from typing import Any

from paddle_infer.jobs import exact_json
from paddle_infer.jobs.inputs.row import MOST_DEPTH, Row, named_like, quoted, shallow

MESSAGES = "messages"
# Many chat templates skip a message of any other role without a word.
_ROLES = ("system", "developer", "user", "assistant", "tool")


def is_conversation(prompt: object) -> bool:
    """Other lists are token ids, or the parts of one message."""
    return isinstance(prompt, list) and any(isinstance(each, dict) and "role" in each for each in prompt)


def conversation_row(fields: dict[str, Any], column: str, place: str) -> Row:
    """The column holds a list of messages or, as a table's cell must, its JSON. The engine checks each message."""
    value = fields[column]
    try:  # A chat template takes Python's own numbers.
        messages = json.loads(value if isinstance(value, str) else exact_json.dumps(value))
    except (ValueError, RecursionError):
        messages = None
    if not is_conversation(messages):
        example = '[{"role": "user", "content": "Hello"}]'
        return Row(fields, error=f'{place} must have "{column}" that are a JSON list such as {example}.')
    if shallow(messages) != messages:
        return Row(fields, error=f'{place} has "{column}" nested more than {MOST_DEPTH} deep. Flatten them.')
    for message in messages:
        if isinstance(message, dict) and isinstance(role := message.get("role"), str):
            if not (found := named_like(role, _ROLES)):
                return Row(fields, error=f"{place} has the role {quoted([role])}. Use one of {quoted(_ROLES)}.")
            message["role"] = _ROLES[found[0]]
    return Row(fields, messages)
