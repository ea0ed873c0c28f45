"""The ways in which models write a tool call, and which of them a chat template uses."""

import re
from dataclasses import dataclass, replace

from paddle_infer.processing.chat import Message


@dataclass(frozen=True)
class CallFormat:
    opening: str = ""  # Without one, a call is bare JSON, and can only begin the turn.
    closing: str = ""
    padding: str = ""  # Inside the opening and the closing, and between two calls.
    arguments_key: str = "arguments"
    listed: bool = False  # One opening is followed by a JSON array of all calls.
    after_name: tuple[str, ...] | None = None  # If set, a call is a bare name, these markers, and the arguments.
    short_ids: bool = False  # The template insists on ids of nine letters and digits.
    one_per_turn: bool = False  # A grammar allows only one call, and the template is given only one in a message.

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.closing, *(self.after_name or ()))))


CALL_ID, ARGS, PYTHON_TAG = "[CALL_ID]", "[ARGS]", "<|python_tag|>"

HERMES = CallFormat("<tool_call>", "</tool_call>", padding="\n")  # Qwen's too.
# For a template that knows no tools. Once held to calls, such a model seldom ends its turn of its own accord.
SPELT_OUT = replace(HERMES, one_per_turn=True)
LLAMA = CallFormat(arguments_key="parameters", one_per_turn=True)
MISTRAL = CallFormat("[TOOL_CALLS]", listed=True, short_ids=True)

_NAME, _DESCRIPTION, _ID = "f73914", "d82605", "a1b2c3d4e"
SAMPLE_TOOLS: list[Message] = [
    {
        "type": "function",
        "function": {
            "name": _NAME,
            "description": _DESCRIPTION,
            "parameters": {"type": "object", "properties": {"x": {"type": "integer", "description": "a"}}},
        },
    }
]
SAMPLE_CALLS = [{"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"x": 1}}}]
SAMPLE_MESSAGES: list[Message] = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "", "tool_calls": SAMPLE_CALLS},
    {"role": "tool", "content": "b", "tool_call_id": _ID, "name": _NAME},
]

# What each format makes of the sample's call, less whitespace.
_SPELLINGS = {
    f'<tool_call>{{"name":"{_NAME}","arguments":{{': HERMES,
    f'<|end_header_id|>{{"name":"{_NAME}","parameters":{{': LLAMA,
    f'{PYTHON_TAG}{{"name":"{_NAME}","parameters":{{': LLAMA,
    f'[TOOL_CALLS][{{"name":"{_NAME}"': MISTRAL,
    f"[TOOL_CALLS]{_NAME}{{": CallFormat(MISTRAL.opening, after_name=(), short_ids=True),
    f"[TOOL_CALLS]{_NAME}{ARGS}{{": CallFormat(MISTRAL.opening, after_name=(ARGS,), short_ids=True),
    f"[TOOL_CALLS]{_NAME}{CALL_ID}{_ID}{ARGS}{{": CallFormat(
        MISTRAL.opening, after_name=(CALL_ID, ARGS), short_ids=True
    ),
}


def format_of(rendered_sample: str) -> CallFormat | None:
    """None if the template leaves the tools out, or writes calls in a way that is not known here."""
    text = re.sub(r"\s", "", rendered_sample)
    formats = (each for spelling, each in _SPELLINGS.items() if spelling in text)
    return next(formats, None) if _DESCRIPTION in text else None
