"""Which of a row's columns make its prompt, whatever the file's format."""

from dataclasses import dataclass
from typing import Any

from paddle_infer.jobs.inputs.conversations import MESSAGES, conversation_row, is_conversation
from paddle_infer.jobs.inputs.row import Row, matching, named_like, nearest_name, quoted
from paddle_infer.jobs.inputs.template import Template


@dataclass(frozen=True)
class PromptColumns:
    named: str | None = None  # By --prompt-column.
    template: Template | None = None
    chat: bool = False

    @property
    def required(self) -> list[str]:
        """The columns that a table's header must name."""
        return self.template.columns if self.template else [self.named or "prompt"]

    @property
    def are_chosen(self) -> bool:
        """Whether the user has named columns, and so has said that the input has some."""
        return self.named is not None or [column.casefold() for column in self.required] != ["prompt"]

    @property
    def may_be_messages(self) -> bool:
        """Whether `messages` stand in for a `prompt` that is absent."""
        return self.chat and self.named is None and self.template is None

    def unread_row(self, source: str, error: str) -> Row:
        """Keeps the text of a row that could not be split into its columns."""
        return Row({self.required[0]: source}, error=error)

    def text_row(self, text: str, place: str) -> Row:
        """A line, an argument or a bare JSON string, which is a row of one column."""
        return self.row({self.named or "prompt": text}, place)

    def row(self, fields: dict[str, Any], place: str, repeated: frozenset[str] = frozenset()) -> Row:
        """`repeated` has the names that a JSON object has more than once, of which `fields` kept only the last."""
        if self.template:
            if twice := sorted(name for name in repeated if named_like(name, self.template.columns)):
                return Row(fields, error=f"{place} has {quoted(twice)} more than once. Keep one of each.")
            return self.template.row(fields, place)
        [column] = self.required
        found = matching(column, fields)
        if stands_in := not found and self.may_be_messages:
            found = matching(MESSAGES, fields)
        if not found:
            return Row(fields, error=self._absent_error(fields, place))
        if len(found) > 1 or found[0] in repeated:
            several = found if len(found) > 1 else found * 2
            return Row(fields, error=f"{place} has several prompts: {quoted(several)}. Keep one of them.")
        column = MESSAGES if stands_in else column
        fields = {column if name == found[0] else name: each for name, each in fields.items()}
        return conversation_row(fields, column, place) if stands_in else self._prompt_row(fields, column, place)

    def _prompt_row(self, fields: dict[str, Any], column: str, place: str) -> Row:
        prompt = fields[column]
        if is_conversation(prompt) and self.chat:
            return conversation_row(fields, column, place)
        if is_conversation(prompt):
            return Row(fields, error=f'{place} has a conversation in "{column}". Give --chat.')
        if not isinstance(prompt, str | list):
            return Row(fields, error=f'{place} must have a "{column}" that is a string or a list of token ids.')
        if self.chat and named_like(MESSAGES, [column]) and not (row := conversation_row(fields, column, place)).error:
            return row  # A column of that name may also hold plain text.
        return Row(fields, prompt)

    def _absent_error(self, fields: dict[str, Any], place: str) -> str:
        fix = "Name the field that holds the prompt with --prompt-column, or several with --template"
        if self.named is None and matching(MESSAGES, fields):
            fix = f'Give --chat if "{MESSAGES}" is a conversation, or name a field with --prompt-column'
        elif any(isinstance(each, list) for each in fields.values()):
            fix += ", or if a list in it holds the rows, save that list by itself"
        [column] = self.required
        return f'{place} has no "{column}" among its fields ({quoted(fields)}).{nearest_name(column, fields)} {fix}.'
