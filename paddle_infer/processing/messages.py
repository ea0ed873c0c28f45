"""Checks a conversation, and copies it as plain data, which is all that a template may get hold of."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from paddle_infer.errors import RequestError
from paddle_infer.processing.chat import Message
from paddle_infer.processing.tokenizer import check_unicode

ROLES = ("system", "developer", "user", "assistant", "tool")

_IMAGE_KEYS = ("images", "image", "image_url")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def read_messages(messages: Sequence[Message]) -> tuple[list[dict[str, Any]], list[object]]:
    """The messages, and the images of their parts."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError('messages must be a non-empty list such as [{"role": "user", "content": "Hello"}].')
    images: list[object] = []
    try:
        return [_message(message, index, images) for index, message in enumerate(messages)], images
    except RecursionError:
        raise RequestError("The messages are nested too deeply, or hold themselves. Give them as plain data.") from None


def _message(given: object, index: int, images: list[object]) -> dict[str, Any]:
    if _is_simple(given, "role", "content") and given["role"] != "developer":
        return dict(given)
    message = {key: value for key, value in (_fields(given) or {}).items() if value is not None}
    role, content = message.get("role"), message.get("content")
    for key in _IMAGE_KEYS:
        if key in message and not (isinstance(message[key], list | tuple) and not message[key]):
            raise RequestError(
                f"Message {index} has the key {key!r}, but an image must be a part of its content. Write "
                '"content": [{"type": "image", "image": ...}, {"type": "text", "text": ...}].'
            )
    has_parts = isinstance(content, list | tuple) and len(content) > 0
    only_calls = content is None and "tool_calls" in message
    if not isinstance(role, str) or not (isinstance(content, str) or has_parts or only_calls):
        raise RequestError(
            f"Message {index} must have a 'role', a string, and a 'content', a string or a list of parts."
        )
    if role == "developer":
        message["role"] = "system"
    if has_parts:
        parts, message["content"] = [_part(part, index, images) for part in message["content"]], None
    # Templates read earlier reasoning under either of two names.
    if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    copied: dict[str, Any] = plain_data(message)
    return copied | {"content": parts} if has_parts else copied


def _part(given: object, index: int, images: list[object]) -> Mapping[str, Any]:
    if _is_simple(given, "type", "text") and given["type"] == "text":
        return dict(given)
    part = _fields(given) or {}
    if part.get("type") == "text" and isinstance(part.get("text"), str):
        copied: dict[str, Any] = plain_data(part)
        return copied
    if part.get("type") == "image" and part.get("image") is not None:
        images.append(part["image"])
        return {"type": "image", "image": ""}  # Templates ask only whether the key is there.
    raise RequestError(
        f'Each part of message {index} must be {{"type": "text", "text": ...}} or {{"type": "image", "image": ...}}.'
    )


def _is_simple(given: object, label: str, text: str) -> TypeGuard[dict[str, str]]:
    """Whether it is a dict of just these two strings. A body may have 200,000, so they skip the general checks."""
    if type(given) is not dict or len(given) != 2 or not (type(given.get(label)) is type(given.get(text)) is str):
        return False
    check_unicode(given[label])
    check_unicode(given[text])
    return all(type(key) is str for key in given)


def _fields(value: Any) -> Mapping[str, Any] | None:
    """Of a mapping, a dataclass or a Pydantic model, such as a message that the OpenAI client returned."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump() if hasattr(type(value), "model_dump") else None


def plain_data(value: object) -> Any:
    """A copy made of strings, numbers, lists and dicts. Any other object could have a method that writes files."""
    if isinstance(value, str):
        check_unicode(value)
        return str.__str__(value)
    if isinstance(value, np.bool_ | np.number):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain_data, value))
    if (fields := _fields(value)) is not None:
        return {plain_data(key): plain_data(each) for key, each in fields.items()}
    return f"<{type(value).__name__}>"
