"""How the commands that run a job show its results and its failures."""

import sys
from collections.abc import Iterable
from pathlib import Path

import typer

from paddle_infer.jobs.inputs.conversations import is_conversation
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.job import Job
from paddle_infer.jobs.outputs.result_files import Record
from paddle_infer.jobs.worklists.prompts import PromptWorklist


def report_prompt_error(worklist: PromptWorklist, record: Record, noun: str = "Prompt") -> None:
    """`record` is the one that was added last."""
    print(f"error: {f'{noun} {worklist.done}: ' if worklist.total != 1 else ''}{record['error']}", file=sys.stderr)


def shown_prompt(row: Row) -> object:
    """What stands above the answer to a row that did not fail: its prompt, or the text of its last message."""
    if not is_conversation(row.prompt):
        return row.prompt
    content = row.prompt[-1].get("content") or ""
    return content if isinstance(content, str) else "".join(str(part.get("text", "")) for part in content)


def under_label(label: object, texts: Iterable[str]) -> str:
    return "\n".join(f">>> {label}\n{text}\n" for text in texts)


def report_totals(job: Job, rows: int, failed: int, cut_off: int) -> None:
    """Prints a job's closing line. The counts cover earlier runs too, and the speed only this one."""
    if rows == failed == 1:  # Its error says it all.
        return
    run = job.throughput
    earlier = f" ({rows - run.rows} in an earlier run)" if rows > run.rows else ""
    line = (
        f"{rows} {'row' if rows == 1 else 'rows'} done{earlier}, {failed} failed, {cut_off} cut off by the token limit"
    )
    if run.tokens and run.seconds:
        line += f"; {run.tokens / run.seconds:.1f} {job.task.counted_tokens} tokens/s"
    print(f"{line}.", file=sys.stderr)


def exit_if_any_failed(failed: int, total: int, output: Path | None = None) -> None:
    if output and failed == total > 1:
        print(f"Every row failed, so nothing was written to {output}.", file=sys.stderr)
    if failed:
        raise typer.Exit(1 if failed < total else 2)
