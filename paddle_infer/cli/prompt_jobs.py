"""Takes prompts from their source, through whatever runs them, to their output."""

import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_infer.cli.outcomes import exit_if_any_failed
from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.inputs.source import PromptFile
from paddle_infer.jobs.outputs.destinations import is_stream, open_output
from paddle_infer.jobs.outputs.held_failures import holding_failures
from paddle_infer.jobs.outputs.ordered_output import open_ordered, touched_paths
from paddle_infer.jobs.outputs.result_files import json_line
from paddle_infer.progress import progress_bar

Written = dict[str, Any]  # A row of the output.
NumberedRows = Iterable[tuple[int, Row]]  # From 0, and counting the rows of earlier runs.
RunRows = Callable[[NumberedRows], Iterable[tuple[Row, Written]]]  # In the order of the rows.


@dataclass(frozen=True)
class Job:
    rows: Iterator[Row]
    total: int | None  # Not known for a pipe.
    output: Path | None


def prompt_file(
    path: str | None, format: str | None, column: str | None, encoding: str | None, quoting: str | None = None
) -> PromptFile | None:
    if path is not None:
        return PromptFile(path, format, column, encoding, quoting)
    flags = ("--input-format", "--prompt-column", "--input-encoding", "--input-quoting")
    for flag, value in zip(flags, (format, column, encoding, quoting), strict=True):
        if value is not None:
            raise RequestError(f"{flag} describes a file of prompts. Give one with --input, or `--input -` for stdin.")
    return None


def plan_job(given: list[Row], file: PromptFile | None, output: Path | None) -> Job:
    """Refuses what it can before a model is loaded."""
    if file is None:
        return Job(iter(given), len(given), output)
    if any(map(file.is_same_file, touched_paths(output) if output else ())) or file.is_same_file(sys.stdout):
        raise RequestError(f"The output would overwrite the input ({file.name}). Name another file.")
    count, rows = file.count(), file.rows()
    if (first := next(rows, None)) is None:
        raise RequestError(f"{file.name} has no prompts. Put one on each line.")
    return Job(itertools.chain(given, [first], rows), None if count is None else len(given) + count, output)


def run_job(
    job: Job,
    settings: Callable[[], dict[str, Any]],
    start: Callable[[], RunRows],
    show: Callable[[Row, Written], None],
    answer: str = "text",
) -> None:
    """`start` loads the model, and is called only if rows remain. `answer` is the field that holds a row's text."""
    done = failed = 0
    with ExitStack() as stack:
        ordered = to_stream = None
        if job.output and is_stream(job.output):
            stream = stack.enter_context(open_output(job.output))
            to_stream = stack.enter_context(
                holding_failures(lambda row: print(json_line(row), file=stream, flush=True))
            )
        elif job.output:
            ordered = stack.enter_context(open_ordered(job.output, settings(), answer))
            done, failed = ordered.skip_done(job.rows)
        if done:
            print(f"Resuming after prompt {done}{f'; {failed} failed so far' if failed else ''}.", file=sys.stderr)
        if (first := next(job.rows, None)) is not None:
            run = start()
            advance = stack.enter_context(progress_bar("Generating", job.total and job.total - done))
            results = run(enumerate(itertools.chain([first], job.rows), done))
            if isinstance(results, Generator):
                stack.enter_context(closing(results))  # It may have a cluster to stop.
            for row, written in results:
                done, failed = done + 1, failed + ("error" in written)
                if ordered:
                    ordered.append(row, written)
                if to_stream:
                    to_stream(written)
                if "error" in written:
                    print(f"error: {f'Prompt {done}: ' if job.total != 1 else ''}{written['error']}", file=sys.stderr)
                show(row, written)
                advance(1)
    exit_if_any_failed(failed, done, job.output)
