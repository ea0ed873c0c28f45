"""What the commands that work through many rows share. A row that fails costs only itself."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

import typer

from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams
from paddle_infer.generation.results import Result

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine
    from paddle_infer.processing.prompt import PromptLike

T = TypeVar("T")


def outcomes(
    engine: "Engine", rows: Iterable[tuple[T, "PromptLike | RequestError"]], params: SamplingParams
) -> Iterator[tuple[T, Result | str]]:
    """Takes each row with its prompt or the reason it has none. Yields it with its result or its error, in order."""
    pending: deque[tuple[T, str | None]] = deque()

    def prompts() -> Iterator["PromptLike"]:
        for row, prompt in rows:
            pending.append((row, str(prompt) if isinstance(prompt, RequestError) else None))
            # An empty prompt keeps a bad row's place, and costs no work.
            yield "" if isinstance(prompt, RequestError) else prompt

    for outcome in engine.generate_iter(prompts(), params):
        row, error = pending.popleft()
        yield row, error or (outcome if isinstance(outcome, Result) else str(outcome))


def needs_json(params: SamplingParams) -> bool:
    """Whether the results hold more than plain text can show."""
    return params.logprobs or params.top_logprobs > 0


def under_label(label: object, texts: Iterable[str]) -> str:
    return "\n".join(f">>> {label}\n{text}\n" for text in texts)


def exit_if_any_failed(failed: int, total: int) -> None:
    if failed:
        raise typer.Exit(1 if failed < total else 2)
