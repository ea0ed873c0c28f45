"""`paddle-infer generate`."""

from contextlib import closing
from typing import Annotated

import typer

from paddle_infer.cli.flag_groups import with_flag_groups
from paddle_infer.cli.flags import INPUT_FLAGS, TEXT_GENERATION_FLAGS, WORKER_FLAGS, Generation
from paddle_infer.cli.notes import note_arguments, note_cut_off, note_empty_without_chat
from paddle_infer.cli.output_flags import OutputFlag, TableFlag
from paddle_infer.cli.prompt_flags import PROMPTING_FLAGS
from paddle_infer.cli.reports import exit_if_any_failed, report_prompt_error, report_totals, shown_prompt, under_label
from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.inputs.source import PromptFile
from paddle_infer.jobs.job import Job
from paddle_infer.jobs.outputs.result_files import Record, needs_json, print_record
from paddle_infer.jobs.outputs.table import Table
from paddle_infer.jobs.prompting import Prompting
from paddle_infer.jobs.tasks.generate import GenerateTask
from paddle_infer.jobs.workers import Workers
from paddle_infer.jobs.worklists.prompts import PromptWorklist


@with_flag_groups
def generate(
    file: Annotated[PromptFile | None, INPUT_FLAGS],
    prompting: Annotated[Prompting, PROMPTING_FLAGS],
    generation: Annotated[Generation, TEXT_GENERATION_FLAGS],
    workers: Annotated[Workers | None, WORKER_FLAGS],
    prompts: Annotated[list[str] | None, typer.Argument(help="The texts to continue.", show_default=False)] = None,
    output: OutputFlag = None,
    table: TableFlag = None,
) -> None:
    """Continue prompts, as one batch."""
    if not prompts and not file:
        raise RequestError('There is no prompt. Give one, as in `paddle-infer generate "Once upon"`, or --input.')
    factory, params = generation
    table_file = Table(table, params.json_schema) if table else None
    worklist = PromptWorklist(prompting.rows(prompts), prompting.file(file), output, table_file)
    note_arguments(prompts, file)
    task = GenerateTask(params, prompting)
    job = Job(task, factory, workers)
    with worklist.opened(job), closing(job.run(worklist)) as results:
        for row, record in results:
            if "error" in record:
                report_prompt_error(worklist, record)
            if worklist.destination is None and needs_json(params):
                print_record(record)
            elif worklist.destination is None and "error" not in record:
                print(_as_text(row, record, labelled=worklist.total != 1 or params.n > 1), flush=True)
    note_empty_without_chat(task.empty_without_chat)
    if file or worklist.destination:
        report_totals(job, worklist.done, worklist.failed, worklist.cut_off)
    else:
        note_cut_off(worklist.cut_off, worklist.done, params)
    exit_if_any_failed(worklist.failed, worklist.done, worklist.destination)


def _as_text(row: Row, record: Record, labelled: bool) -> str:
    shown = shown_prompt(row)
    # A model without a tokenizer takes ids and has only ids to show.
    texts = [
        each["text"] or ("" if isinstance(shown, str) else str(each["token_ids"]))
        for each in record.get("candidates", [record])
    ]
    return under_label(shown, texts) if labelled else texts[0]
