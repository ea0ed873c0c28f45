"""OpenAI's messages, as the engine takes them.

They are built anew from what has been checked. An image leaves here as bytes or pixels and never as a string,
which the engine would take for a path.
"""

from typing import Any

from paddle_infer.errors import RequestError
from paddle_infer.processing.chat import Message
from paddle_infer.processing.images import image_size, load_image
from paddle_infer.processing.messages import ROLES
from paddle_infer.serving.data_urls import read_data_url
from paddle_infer.serving.errors import ApiError
from paddle_infer.serving.extra_fields import check_extra_message_key
from paddle_infer.serving.settings import ServerSettings

_TEXT_KEYS = ("name", "reasoning", "reasoning_content", "tool_call_id")  # A template may read them.
_DETAILS = (None, "auto", "low", "high", "original")
_LOW_DETAIL_SIZE = (512, 512)


def count_images(messages: object) -> int:
    """Cheap, and safe on messages that have not been checked."""
    listed = messages if isinstance(messages, list) else []
    contents = (message.get("content") for message in listed if isinstance(message, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return sum(isinstance(part, dict) and part.get("type") == "image_url" for part in parts)


def read_messages(messages: object, settings: ServerSettings) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise ApiError('messages must be a non-empty list such as [{"role": "user", "content": "Hi"}].', "messages")
    if (images := count_images(messages)) > settings.max_images:
        raise ApiError(
            f"The messages have {images} images, but this server's limit is {settings.max_images} (--max-images).",
            "messages",
        )
    return [_message(message, f"messages[{index}]", settings) for index, message in enumerate(messages)]


def _message(message: object, param: str, settings: ServerSettings) -> Message:
    if not isinstance(message, dict):
        raise ApiError(f"{param} must be an object with a role and a content.", param)
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise ApiError(f"{param}.role must be one of {', '.join(ROLES)}, not {role!r}.", f"{param}.role")
    for key, value in message.items():
        if key in _TEXT_KEYS:
            if not isinstance(value, str | None):
                raise ApiError(f"{param}.{key} must be a string.", f"{param}.{key}")
        elif key not in ("role", "content") and (role, key) != ("assistant", "tool_calls"):
            check_extra_message_key(key, value, param)
    if isinstance(content, list) and content:
        content = [_part(part, f"{param}.content[{index}]", settings) for index, part in enumerate(content)]
    elif role in ("assistant", "tool") and content in (None, []):  # How clients write an empty answer or result.
        content = ""
    elif not isinstance(content, str):
        raise ApiError(f"{param}.content must be a string or a non-empty list of parts.", f"{param}.content")
    checked = {"role": role, "content": content} | {key: message[key] for key in _TEXT_KEYS if message.get(key)}
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list):
            raise ApiError(f"{param}.tool_calls must be a list.", f"{param}.tool_calls")
        checked["tool_calls"] = [_tool_call(call, f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return checked


def _tool_call(call: object, param: str) -> dict[str, object]:
    """Leaves out what clients add to a call that they send back, such as `index` and `parsed_arguments`."""
    given = call if isinstance(call, dict) else {}
    function = given.get("function")
    if not (
        given.get("type") in ("function", None)
        and isinstance(given.get("id"), str | None)
        and isinstance(function, dict)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("arguments"), str | dict | None)
    ):
        raise ApiError(
            f'{param} must be {{"id": ..., "type": "function", "function": {{"name": ..., "arguments": ...}}}}.', param
        )
    checked = {"type": "function", "function": {"name": function["name"], "arguments": function.get("arguments") or {}}}
    return {"id": given["id"], **checked} if given.get("id") else {**checked}


def _part(part: Any, param: str, settings: ServerSettings) -> dict[str, object]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind == "image_url":
        return {"type": "image", "image": _image(part.get("image_url"), f"{param}.image_url", settings)}
    raise ApiError(
        f'{param} must be {{"type": "text", "text": ...}} or {{"type": "image_url", "image_url": {{"url": ...}}}}.',
        param,
    )


def _image(given: object, param: str, settings: ServerSettings) -> object:
    url, detail = (given.get("url"), given.get("detail")) if isinstance(given, dict) else (given, None)
    file = read_data_url(url, param)
    if detail not in _DETAILS:
        raise ApiError(f"{param}.detail must be auto, low, high or original.", f"{param}.detail")
    try:
        width, height = image_size(file)
        if width * height > settings.max_image_pixels:
            raise RequestError(
                f"The image is {width} x {height}, but this server's limit is {settings.max_image_pixels:,} pixels "
                "(--max-image-pixels). Scale it down."
            )
        if detail != "low":
            return file
        image = load_image(file)
    except RequestError as error:
        raise ApiError(f"{param}: {error}", param, code="invalid_image") from None
    image.thumbnail(_LOW_DETAIL_SIZE)
    return image
