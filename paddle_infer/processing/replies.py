"""What a chat's prompt says about the reply that will follow it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from paddle_infer.processing.call_formats import HERMES, PYTHON_TAG, CallFormat
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.processing.tools import ToolChoice

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ReplyFormat:
    opens_reasoning: bool = False  # The prompt ends inside <think>.
    choice: ToolChoice = field(default_factory=ToolChoice)
    calls: CallFormat = HERMES
    special_markers: Mapping[str, int] = field(default_factory=dict)  # The ids of those that are special tokens.

    @classmethod
    def after(cls, prompt: str, tokenizer: Tokenizer, choice: ToolChoice, calls: CallFormat) -> "ReplyFormat":
        markers = (THINK, END_THINK, *((*calls.markers, PYTHON_TAG) if choice.callable_tools else ()))
        special = {
            each: token
            for each in markers
            if (token := tokenizer.added_id(each)) is not None and token in tokenizer.specials
        }
        return cls(prompt.rstrip().endswith(THINK), choice, calls, special)

    @property
    def shown_tokens(self) -> frozenset[int]:
        """The special tokens that the text must spell out for the parser."""
        return frozenset(token for marker, token in self.special_markers.items() if marker != PYTHON_TAG)
