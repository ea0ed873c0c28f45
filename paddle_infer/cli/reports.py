"""How the commands that run a job show its results and its failures."""

import sys
from collections.abc import Iterable
from pathlib import Path

import typer

from paddle_infer.jobs.outputs.result_files import Record
from paddle_infer.jobs.worklists.prompts import PromptWorklist


def report_prompt_error(worklist: PromptWorklist, record: Record) -> None:
    """`record` is the one that was added last."""
    print(f"error: {f'Prompt {worklist.done}: ' if worklist.total != 1 else ''}{record['error']}", file=sys.stderr)


def under_label(label: object, texts: Iterable[str]) -> str:
    return "\n".join(f">>> {label}\n{text}\n" for text in texts)


def exit_if_any_failed(failed: int, total: int, output: Path | None = None) -> None:
    if output and failed == total > 1:
        print(f"Every row failed, so nothing was written to {output}.", file=sys.stderr)
    if failed:
        raise typer.Exit(1 if failed < total else 2)
