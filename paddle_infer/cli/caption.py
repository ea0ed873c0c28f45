"""`paddle-infer caption`."""

import os
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from paddle_infer.cli.flag_groups import with_flag_groups
from paddle_infer.cli.flags import CAPTION_GENERATION_FLAGS, WORKER_FLAGS, Generation
from paddle_infer.cli.output_flags import STDOUT, TableFlag, output_option
from paddle_infer.cli.reports import exit_if_any_failed, report_totals, under_label
from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams
from paddle_infer.jobs.inputs.pages import DEFAULT_DPI, MOST_DPI, PageRanges, page_label
from paddle_infer.jobs.job import Job
from paddle_infer.jobs.outputs.destinations import partial_path
from paddle_infer.jobs.outputs.gallery import check_gallery_path, write_gallery
from paddle_infer.jobs.outputs.result_files import Record, is_cut_off, needs_json, print_record
from paddle_infer.jobs.outputs.table import Table
from paddle_infer.jobs.tasks.caption import CaptionTask
from paddle_infer.jobs.workers import Workers
from paddle_infer.jobs.worklists.images import ImageWorklist, note_paths
from paddle_infer.preprocessing import TASKS
from paddle_infer.validation import check_integer

_TASK_TOKENS = 4096  # As PaddleOCR's pipeline allows. A page's text is far longer than a caption.


@with_flag_groups
def caption(
    context: typer.Context,
    generation: Annotated[Generation, CAPTION_GENERATION_FLAGS],
    workers: Annotated[Workers | None, WORKER_FLAGS],
    sources: Annotated[
        list[str],
        typer.Argument(metavar="IMAGE_OR_FOLDER...", help="Images, PDFs, or folders to search with their subfolders."),
    ],
    prompt: Annotated[str | None, typer.Option(help="A question to ask of each image, in place of a caption.")] = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(TASKS),
            help=f"Use a document model's own prompt. It implies --pages all and --max-new-tokens {_TASK_TOKENS}.",
        ),
    ] = None,
    output: Annotated[Path | None, output_option("Write JSON Lines to this file, or continue it.")] = None,
    html: Annotated[Path | None, output_option("Also write a self-contained gallery to this file.")] = None,
    table: TableFlag = None,
    pages: Annotated[
        str | None, typer.Option(help="The pages of each PDF and TIFF, such as 1-3,7,10- or `all`. Each is a row.")
    ] = None,
    dpi: Annotated[
        int | None, typer.Option(help=f"The resolution at which PDFs are drawn. The default is {DEFAULT_DPI}.")
    ] = None,
) -> None:
    """Caption images and the pages of documents, or ask one question about each."""
    factory, params = generation
    if dpi is not None:
        check_integer("--dpi", dpi, 1, MOST_DPI)
    if task is not None:
        _check_task(task, prompt)
        params = _with_task_defaults(params, task, context)
    if pages is None and (task or dpi):
        pages = "all"
    ranges = None if pages is None else PageRanges.parse(pages)
    table_file = Table(table, params.json_schema) if table else None
    worklist = ImageWorklist(sources, output, table_file, ranges)
    if html:
        check_gallery_path(html)
        if table_file:
            table_file.check_apart_from("--html", html)
        if output and Path(os.path.realpath(output)) in (Path(os.path.realpath(html)), partial_path(html)):
            raise RequestError(f"--html would overwrite the output {output}. Name another file.")
    is_one_row = len(sources) == len(worklist.pages()) == 1 and not os.path.isdir(sources[0])
    job = Job(CaptionTask(params, prompt, factory.model, dpi or DEFAULT_DPI, task), factory, workers)
    on_stdout = not worklist.destination and html != STDOUT
    with worklist.opened(job), closing(job.run(worklist)) as results:
        for _, record in results:
            _show(record, params, on_stdout, labelled=not is_one_row or params.n > 1)
        summaries = worklist.summaries()
        failed = sum("error" in each for each in summaries)
        if failed == len(summaries):
            report_totals(job, failed, failed, 0)
            # Before the gallery or the output is changed.
            exit_if_any_failed(failed, failed, worklist.destination or html)
        if html:
            write_gallery(html, worklist.pages(), summaries, factory.model, prompt, dpi or DEFAULT_DPI)
    note_paths("Skipped, as hidden or not named like an image", worklist.skipped)
    cut_off = [page_label(each) for each in summaries if is_cut_off(each)]
    note_paths("Cut off by --max-new-tokens or the context", cut_off)
    if worklist.destination or not is_one_row:
        report_totals(job, len(summaries), failed, len(cut_off))
    exit_if_any_failed(failed, len(summaries))


def _check_task(task: str, prompt: str | None) -> None:
    if task not in TASKS:
        raise RequestError(f"--task must be one of {', '.join(TASKS)}, not {task!r}.")
    if prompt is not None:
        raise RequestError("--task picks the model's own prompt. Give it or --prompt, not both.")


def _with_task_defaults(params: SamplingParams, task: str, context: typer.Context) -> SamplingParams:
    """A flag that was given stays. Spotting's locations are special tokens."""
    defaults: dict[str, Any] = {"max_new_tokens": _TASK_TOKENS, "skip_special_tokens": task != "spotting"}
    unset = [name for name in defaults if (source := context.get_parameter_source(name)) and source.name == "DEFAULT"]
    return replace(params, **{name: defaults[name] for name in unset})


def _show(record: Record, params: SamplingParams, on_stdout: bool, labelled: bool) -> None:
    if "error" in record:
        place = "" if repr(record["image"]) in record["error"] else f"{page_label(record)}: "
        print(f"error: {place}{record['error']}", file=sys.stderr)
    if on_stdout and needs_json(params):
        print_record(record)
    elif on_stdout and "error" not in record:
        texts = [each["text"] for each in record.get("candidates", [record])]
        print(under_label(page_label(record), texts) if labelled else texts[0], flush=True)
