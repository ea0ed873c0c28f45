"""`paddle-infer embed`."""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from paddle_infer.cli.flag_groups import FlagGroup, with_flag_groups
from paddle_infer.cli.flags import EMBEDDER_FLAGS, INPUT_FLAGS, WORKER_FLAGS
from paddle_infer.cli.notes import note_arguments
from paddle_infer.cli.output_flags import TableFlag, output_option
from paddle_infer.cli.prompt_flags import TEMPLATE_FLAGS, TruncateFlag
from paddle_infer.cli.reports import exit_if_any_failed, report_prompt_error, report_totals
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.source import PromptFile
from paddle_infer.jobs.job import Job
from paddle_infer.jobs.outputs.result_files import print_record
from paddle_infer.jobs.outputs.table import Table
from paddle_infer.jobs.outputs.vectors import check_vector_output, is_npy
from paddle_infer.jobs.prompting import Prompting
from paddle_infer.jobs.tasks.retrieval import EmbedOptions, EmbedTask
from paddle_infer.jobs.workers import Workers
from paddle_infer.jobs.worklists.prompts import PromptWorklist
from paddle_infer.validation import check_integer


def _options(
    prompt: Annotated[str | None, typer.Option(help='Goes before every text, such as "query: ".')] = None,
    prompt_name: Annotated[str | None, typer.Option(help="Use this one of the model's own prompts.")] = None,
    dimensions: Annotated[int | None, typer.Option(help="Keep only this many of a vector's first values.")] = None,
    truncate: TruncateFlag = False,
) -> EmbedOptions:
    if prompt is not None and prompt_name is not None:
        raise RequestError("Give either --prompt or --prompt-name, not both.")
    if dimensions is not None:
        check_integer("--dimensions", dimensions, 1)
    return EmbedOptions(prompt, prompt_name, dimensions, truncate)


@with_flag_groups
def embed(
    file: Annotated[PromptFile | None, INPUT_FLAGS],
    prompting: Annotated[Prompting, TEMPLATE_FLAGS],
    options: Annotated[EmbedOptions, FlagGroup.of(_options)],
    factory: Annotated[EngineFactory, EMBEDDER_FLAGS],
    workers: Annotated[Workers | None, WORKER_FLAGS],
    texts: Annotated[list[str] | None, typer.Argument(help="The texts to embed.", show_default=False)] = None,
    output: Annotated[
        Path | None, output_option("Write JSON Lines, or an array if the name ends in .npy. A killed run resumes.")
    ] = None,
    table: TableFlag = None,
) -> None:
    """Turn each text into a vector."""
    if not texts and not file:
        raise RequestError('There is no text. Give one, as in `paddle-infer embed "A red fox"`, or --input.')
    check_vector_output(output)
    file = file and replace(file, notes_blanks=is_npy(output))
    worklist = PromptWorklist(prompting.rows(texts), prompting.file(file), output, Table(table) if table else None)
    note_arguments(texts, file, "text")
    job = Job(EmbedTask(options, prompting), factory, workers)
    with worklist.opened(job), closing(job.run(worklist)) as results:
        for _, record in results:
            if "error" in record:
                report_prompt_error(worklist, record, "Text")
            if worklist.destination is None:
                print_record(job.task.layout.shown(record))
    if is_npy(output) and 0 < worklist.failed < worklist.done:
        print(f"In {output}, the rows of the texts that failed are NaN.", file=sys.stderr)
    if file or worklist.destination or worklist.cut_off:
        report_totals(job, worklist.done, worklist.failed, worklist.cut_off)
    exit_if_any_failed(worklist.failed, worklist.done, worklist.destination)
