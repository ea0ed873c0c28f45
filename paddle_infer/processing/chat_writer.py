"""Writes a chat's prompt with its tools and template options, and says what form the reply will have."""

import copy
import functools
import re
import reprlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paddle_infer.errors import RequestError
from paddle_infer.processing.call_formats import SPELT_OUT
from paddle_infer.processing.chat import Message
from paddle_infer.processing.conversation import ConversationWriter
from paddle_infer.processing.messages import ROLES, plain_data
from paddle_infer.processing.replies import ReplyFormat
from paddle_infer.processing.template_sources import find_template
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.processing.tool_turns import RESULT_MARKERS, for_plain_template, for_tool_template, has_calls
from paddle_infer.processing.tools import Tool, ToolChoice, read_choice, read_tools
from paddle_infer.validation import check_flag

_RESERVED_OPTIONS = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class ChatOptions:
    tools: tuple[Tool, ...] = ()
    choice: ToolChoice = field(default_factory=ToolChoice)
    variables: Mapping[str, Any] | None = None  # For the template.

    @classmethod
    def read(cls, tools: object, tool_choice: object, parallel: bool, template_options: object) -> "ChatOptions":
        check_flag("parallel_tool_calls", parallel)
        offered = read_tools(tools)
        return cls(offered, read_choice(offered, tool_choice, parallel), _read_variables(template_options))


def _read_variables(options: object) -> dict[str, Any] | None:
    if options is None:
        return None
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise RequestError('template_options must map names to values, such as {"enable_thinking": false}.')
    if reserved := [name for name in _RESERVED_OPTIONS if name in options]:
        raise RequestError(f"template_options cannot set {reserved[0]!r}, which the chat itself sets. Leave it out.")
    try:
        return dict(plain_data(options))
    except RecursionError:
        raise RequestError("template_options is nested too deeply, or holds itself. Give it as plain data.") from None


class ChatWriter:
    """Tools go through the template if it writes calls in a known format. If not, they are spelt out as text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.plain = ConversationWriter(tokenizer)

    def write(
        self, messages: Sequence[Message], options: ChatOptions, quoted: Collection[str], quote_controls: bool
    ) -> tuple[str, ReplyFormat]:
        """Takes what `read_messages` gives. With `quote_controls`, no message, tool or option can frame a turn."""
        self._warn_of_unknown_role(messages)
        writer, calls, variables = self.plain, SPELT_OUT, dict(options.variables or {})
        shown = options.tools if options.choice.callable_tools else ()
        markers: tuple[str, ...] = ()
        if options.tools or has_calls(messages):
            tool_writer = self._tool_writer if shown else self.plain
            if native := tool_writer.call_format:
                writer, calls, messages = tool_writer, native, for_tool_template(messages, native)
                variables["tools"] = [tool.definition for tool in shown] or None
                markers = (*calls.markers, *RESULT_MARKERS)
            elif options.tools or "tool_calls" not in str(self._tokenizer.chat_template):
                messages = for_plain_template(messages, shown, writer.shows_role("system"))
        if quote_controls:
            tokens = (marker for marker in markers if self._tokenizer.added_id(marker) is not None)
            quoted = {*quoted, *writer.control_tokens, *tokens}
        text = writer.write(messages, quoted, variables)
        return text, ReplyFormat.after(text, self._tokenizer, options.choice, calls)

    def _warn_of_unknown_role(self, messages: Sequence[Message]) -> None:
        """Most templates skip such a message, or write a turn that the model has never seen. Some have more roles."""
        template = str(self._tokenizer.chat_template)
        for role in sorted({message["role"] for message in messages}.difference(ROLES)):
            if not re.search(f"[\"']{re.escape(role)}[\"']", template):
                warnings.warn(
                    f"A message has the role {reprlib.repr(role)}, which the model's chat template does not know, so "
                    f"it may be skipped or misread. Use one of {', '.join(ROLES)}.",
                    stacklevel=6,
                )
                return

    @functools.cached_property
    def _tool_writer(self) -> ConversationWriter:
        """Some checkpoints, such as Hermes, have a second template for chats with tools."""
        template = find_template(self._tokenizer.files, name="tool_use")
        if template is None or template == find_template(self._tokenizer.files):
            return self.plain
        tokenizer = copy.copy(self._tokenizer)
        tokenizer.chat_template = template
        return ConversationWriter(tokenizer)
