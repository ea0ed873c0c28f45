"""What the commands that work through many rows share. A row that fails costs only itself."""

import hashlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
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
    engine: "Engine", rows: Iterable[tuple[int, T, "PromptLike | RequestError"]], params: SamplingParams
) -> Iterator[tuple[T, Result | str]]:
    """Takes each row between its number and its prompt, or the reason it has none.

    Yields the row with its result or its error, in order.
    """
    pending: deque[tuple[T, str | None]] = deque()
    numbers: deque[int] = deque(maxlen=1)

    def prompts() -> Iterator["PromptLike"]:
        for number, row, prompt in rows:
            numbers.append(number)
            pending.append((row, str(prompt) if isinstance(prompt, RequestError) else None))
            # An empty prompt keeps a bad row's place, and costs no work.
            yield "" if isinstance(prompt, RequestError) else prompt

    def seeded(seed: int) -> Iterator[SamplingParams]:
        while numbers:  # The engine takes a prompt, and then its params.
            yield replace(params, seed=row_seed(seed, numbers.pop()))

    for outcome in engine.generate_iter(prompts(), params if params.seed is None else seeded(params.seed)):
        row, error = pending.popleft()
        yield row, error or (outcome if isinstance(outcome, Result) else str(outcome))


def row_seed(seed: int, number: int) -> int:
    """Row 0 has the seed itself. The others' are hashed, as a sum would give the next seed's job the same ones."""
    digest = hashlib.blake2b(f"{seed} row {number}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") if number else seed


def needs_json(params: SamplingParams) -> bool:
    """Whether the results hold more than plain text can show."""
    return params.logprobs or params.top_logprobs > 0


def under_label(label: object, texts: Iterable[str]) -> str:
    return "\n".join(f">>> {label}\n{text}\n" for text in texts)


def exit_if_any_failed(failed: int, total: int, output: Path | None = None) -> None:
    if output and failed == total > 1:
        print(f"Every row failed, so nothing was written to {output}.", file=sys.stderr)
    if failed:
        raise typer.Exit(1 if failed < total else 2)
