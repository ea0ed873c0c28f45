"""What the benchmark's commands share: their flags, timing in turns, and the writing of tables."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import typer

Repeats = Annotated[int, typer.Option(min=1, help="Timed runs of each side, after a warm-up.")]
Threads = Annotated[int, typer.Option(min=1, help="Threads for each engine.")]
TableFile = Annotated[Path, typer.Option(help="File for the table.")]
AGAINST = typer.Option(help="A commit of this project to run in turns with, or a folder that has one with its ops.")

LEFT, RIGHT = "---", "--:"

T = TypeVar("T")


def medians_of_turns(turn: Callable[[], Sequence[float]], repeats: int) -> list[float]:
    """A turn runs each side once, so that a change in the machine's speed falls on all. The first warms up."""
    turns = [turn() for _ in range(repeats + 1)][1:]
    return [statistics.median(side) for side in zip(*turns, strict=True)]


def alternating(sides: Sequence[T], round_number: int) -> Sequence[T]:
    """The order of a round. Every other one is reversed, so that a steady drift favours no side."""
    return sides[::-1] if round_number % 2 else sides


def percentile(samples: Sequence[float], percent: int) -> float:
    """By nearest rank, so it is always one of the samples."""
    return sorted(samples)[max(1, math.ceil(len(samples) * percent / 100)) - 1]


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: Sequence[int] = (0,)) -> str:
    """Columns are aligned to the right, but for `text_columns`, where -1 is the last."""
    alignments = [RIGHT] * len(headings)
    for column in text_columns:
        alignments[column] = LEFT
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, alignments, *rows))


def format_speed(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.0f}" if tokens_per_second >= 100 else f"{tokens_per_second:.1f}"


def yes_or_no(is_met: bool) -> str:
    return "yes" if is_met else "no"


def publish(output: Path, *sections: str) -> None:
    """Prints first, so that a file that cannot be written does not lose the run."""
    report = "\n\n".join(sections)
    print(report)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(report + "\n", encoding="utf-8")
