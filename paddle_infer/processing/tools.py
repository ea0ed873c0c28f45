"""Checks the tools that a chat offers, and which of them the model may or must call."""

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paddle_infer.errors import RequestError
from paddle_infer.processing.messages import plain_data

MAX_TOOLS = 128
NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)

_EXAMPLE = '{"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]  # A JSON schema of an object.
    strict: bool  # Its arguments must follow the schema even where the model is free not to call it.
    definition: Mapping[str, Any]  # What the model is shown, in OpenAI's shape.


@dataclass(frozen=True)
class ToolChoice:
    """What the next turn may do. Without `callable_tools` it is only text."""

    callable_tools: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True


def read_tools(tools: object) -> tuple[Tool, ...]:
    """Takes OpenAI's definitions, Pydantic classes and Python functions."""
    if not isinstance(tools, list | tuple | None):
        raise RequestError(f"tools must be a list such as [{_EXAMPLE}], not {type(tools).__name__}.")
    if len(tools or ()) > MAX_TOOLS:
        raise RequestError(f"tools has {len(tools or ())} entries, but the limit is {MAX_TOOLS}. Offer fewer.")
    by_name: dict[str, Tool] = {}
    for index, given in enumerate(tools or ()):
        tool = _tool(given, f"tools[{index}]")
        if by_name.setdefault(tool.name, tool) is not tool:
            raise RequestError(f"tools[{index}] repeats the name {tool.name!r}. Give each tool a name of its own.")
    return tuple(by_name.values())


def read_choice(tools: tuple[Tool, ...], choice: object, parallel: bool) -> ToolChoice:
    """`choice` is OpenAI's `tool_choice`, or just a tool's name."""
    named = choice
    if isinstance(choice, Mapping):
        function = choice.get("function") if choice.get("type") == "function" else None
        named = function.get("name") if isinstance(function, Mapping) else None
    if choice is not None and not isinstance(named, str):
        raise RequestError(
            'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}.'
        )
    if choice in (None, "auto", "none"):
        return ToolChoice(() if choice == "none" else tools, parallel=parallel)
    if not tools:
        raise RequestError("tool_choice asks for a call, but there are no tools. Give tools, or leave it out.")
    if choice == "required":
        return ToolChoice(tools, required=True, parallel=parallel)
    if chosen := tuple(tool for tool in tools if tool.name == named):
        return ToolChoice(chosen, required=True, parallel=False)
    names = ", ".join(tool.name for tool in tools)
    raise RequestError(f'tool_choice names {named!r:.80}, but the tools are {names}. Name one, or say "required".')


def _tool(given: Any, subject: str) -> Tool:
    if callable(given):
        given = _describe(given, subject)
    is_function = isinstance(given, Mapping) and given.get("type", "function") == "function"
    function = given.get("function", {key: given[key] for key in given if key != "type"}) if is_function else None
    if not isinstance(function, Mapping):
        raise RequestError(f"{subject} must be {_EXAMPLE}. No other type of tool is supported.")
    try:
        json.dumps(function, allow_nan=False)
        function = {key: value for key, value in plain_data(function).items() if value is not None}
    except (TypeError, ValueError, RecursionError, RequestError) as error:
        raise RequestError(f"{subject} must hold only what JSON can: {error}") from None
    name, parameters, strict = function.get("name"), function.get("parameters"), function.pop("strict", False)
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise RequestError(f"{subject} needs a name of 1 to 64 ASCII letters, digits, _, - or ., not {name!r:.80}.")
    if not isinstance(function.get("description", ""), str):
        raise RequestError(f"{subject} has a description that is not a string.")
    if not isinstance(strict, bool):
        raise RequestError(f"{subject} has a 'strict' that is neither true nor false.")
    if parameters in (None, {}):
        parameters = {"type": "object", "properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise RequestError(f'{subject} needs parameters that are a JSON schema with "type": "object".')
    # Some templates fail on a tool that lacks either key.
    function |= {"description": function.get("description", ""), "parameters": parameters}
    return Tool(name, parameters, strict, {"type": "function", "function": function})


def _describe(target: Any, subject: str) -> dict[str, Any]:
    """The definition of a Pydantic class or a function, from its name, docstring and annotations."""
    try:
        import pydantic
    except ImportError:
        raise RequestError(f"{subject} is a function, which takes `pip install pydantic`. Or give a dict.") from None
    try:
        schema = pydantic.TypeAdapter(target).json_schema()
        name = target.__name__
    except (pydantic.PydanticUserError, AttributeError, NameError) as error:
        cause = str(error).partition("\n")[0]
        raise RequestError(f"{subject} has no JSON schema ({cause}). Give it as {_EXAMPLE}.") from None
    parameters = {key: value for key, value in schema.items() if key not in ("title", "description")}
    return {"name": name, "description": inspect.cleandoc(target.__doc__ or ""), "parameters": parameters}
