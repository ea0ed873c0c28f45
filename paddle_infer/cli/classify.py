"""`paddle-infer classify`."""

from contextlib import closing
from typing import Annotated

import typer

from paddle_infer.cli.flag_groups import with_flag_groups
from paddle_infer.cli.flags import INPUT_FLAGS, TEXT_ENGINE_FLAGS, WORKER_FLAGS
from paddle_infer.cli.notes import note_arguments
from paddle_infer.cli.output_flags import OutputFlag, TableFlag
from paddle_infer.cli.prompt_flags import PROMPTING_FLAGS
from paddle_infer.cli.reports import exit_if_any_failed, report_prompt_error, report_totals, shown_prompt, under_label
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.errors import RequestError
from paddle_infer.generation.labels import checked_labels
from paddle_infer.jobs.inputs.source import PromptFile
from paddle_infer.jobs.job import Job
from paddle_infer.jobs.outputs.result_files import Record
from paddle_infer.jobs.outputs.table import Table
from paddle_infer.jobs.prompting import Prompting
from paddle_infer.jobs.tasks.classify import ClassifyTask
from paddle_infer.jobs.workers import Workers
from paddle_infer.jobs.worklists.prompts import PromptWorklist

_SHOWN_LABELS = 5


@with_flag_groups
def classify(
    file: Annotated[PromptFile | None, INPUT_FLAGS],
    prompting: Annotated[Prompting, PROMPTING_FLAGS],
    factory: Annotated[EngineFactory, TEXT_ENGINE_FLAGS],
    workers: Annotated[Workers | None, WORKER_FLAGS],
    prompts: Annotated[list[str] | None, typer.Argument(help="The texts to label.", show_default=False)] = None,
    labels: Annotated[
        list[str] | None, typer.Option(help="The labels, separated by commas. Or repeat the flag, once for each.")
    ] = None,
    output: OutputFlag = None,
    table: TableFlag = None,
) -> None:
    """Choose the label that is likeliest to follow each prompt."""
    task = ClassifyTask(_parse_labels(labels or []), prompting)
    if not prompts and not file:
        raise RequestError('There is no prompt. Give one, as in `paddle-infer classify "The film was"`, or --input.')
    worklist = PromptWorklist(prompting.rows(prompts), prompting.file(file), output, Table(table) if table else None)
    note_arguments(prompts, file)
    job = Job(task, factory, workers)
    with worklist.opened(job), closing(job.run(worklist)) as results:
        for row, record in results:
            if "error" in record:
                report_prompt_error(worklist, record)
            elif worklist.destination is None:
                text = _as_text(record)
                print(text if worklist.total == 1 else under_label(shown_prompt(row), [text]), flush=True)
    if file or worklist.destination:
        report_totals(job, worklist.done, worklist.failed, worklist.cut_off)
    exit_if_any_failed(worklist.failed, worklist.done, worklist.destination)


def _parse_labels(values: list[str]) -> tuple[str, ...]:
    """Commas separate labels only in a lone value, so that repeating the flag lets a label hold one."""
    labels = [each.strip() for each in values[0].split(",")] if len(values) == 1 else values
    if len(labels) < 2:
        raise RequestError("Give at least two labels, as in `--labels yes,no` or `--labels yes --labels no`.")
    return checked_labels(labels)


def _as_text(record: Record) -> str:
    """The likeliest labels, best first, each on a line with its probability."""
    ranked = sorted(record["probabilities"].items(), key=lambda item: -item[1])
    return "\n".join(f"{label}\t{probability:.3f}" for label, probability in ranked[:_SHOWN_LABELS])
