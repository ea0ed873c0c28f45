"""How a row becomes the model's prompt: --template, --chat and --system."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.columns import PromptColumns
from paddle_infer.jobs.inputs.conversations import is_conversation
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.inputs.source import PromptFile
from paddle_infer.jobs.inputs.template import Template
from paddle_infer.jobs.outputs.run_settings import Settings

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine
    from paddle_infer.processing.prompt import PromptLike


@dataclass(frozen=True)
class Prompting:
    chat: bool = False
    system: str | None = None  # Only with `chat`.
    template: Template | None = None

    def rows(self, prompts: list[str] | None) -> list[Row]:
        """The rows of a command's arguments, whose one column is `prompt`."""
        if prompts and self.template:
            self.template.check(["prompt"], "An argument")
        return [PromptColumns(template=self.template).text_row(each, "The argument") for each in prompts or []]

    def file(self, file: PromptFile | None) -> PromptFile | None:
        """The same file, read through the template, and with its conversations if this is a chat."""
        return file and replace(file, template=self.template, chat=self.chat)

    def settings(self) -> Settings:
        return {"chat": self.chat or None, "system": self.system, "template": self.template and self.template.text}

    def prepare(self, engine: "Engine") -> None:
        """Refuses a model that has no chat template, or whose template takes no system message."""
        if self.chat:
            engine.chat_prompt(self._conversation("?"))

    def prompt(self, engine: "Engine", row: Row) -> "PromptLike":
        """Raises RequestError to fail the row."""
        if row.error:
            raise RequestError(row.error)
        if self.chat and row.prompt:
            return engine.chat_prompt(self._conversation(row.prompt))
        if row.cell_spans and row.prompt:
            from paddle_infer.engine.engine import core_of  # It imports Paddle.

            return core_of(engine).prompts.literal_prompt(row.prompt, row.cell_spans)
        prompt: PromptLike = row.prompt
        return prompt

    def _conversation(self, prompt: Any) -> list[Any]:
        """A conversation's own system message outranks --system."""
        messages = prompt if is_conversation(prompt) else [{"role": "user", "content": prompt}]
        has_own = isinstance(messages[0], dict) and messages[0].get("role") in ("system", "developer")
        return messages if self.system is None or has_own else [{"role": "system", "content": self.system}, *messages]
