"""`paddle-infer rerank`."""

from contextlib import closing
from typing import Annotated

import typer

from paddle_infer.cli.flag_groups import with_flag_groups
from paddle_infer.cli.flags import INPUT_FLAGS, RERANKER_FLAGS, WORKER_FLAGS
from paddle_infer.cli.notes import note_arguments
from paddle_infer.cli.output_flags import OutputFlag, TableFlag
from paddle_infer.cli.prompt_flags import TEMPLATE_FLAGS, TruncateFlag, check_unicode_flag
from paddle_infer.cli.reports import exit_if_any_failed, report_prompt_error, report_totals
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.source import PromptFile
from paddle_infer.jobs.job import Job
from paddle_infer.jobs.outputs.result_files import print_record
from paddle_infer.jobs.outputs.table import Table
from paddle_infer.jobs.outputs.vectors import is_npy
from paddle_infer.jobs.prompting import Prompting
from paddle_infer.jobs.tasks.retrieval import RerankTask
from paddle_infer.jobs.workers import Workers
from paddle_infer.jobs.worklists.prompts import PromptWorklist


@with_flag_groups
def rerank(
    file: Annotated[PromptFile | None, INPUT_FLAGS],
    prompting: Annotated[Prompting, TEMPLATE_FLAGS],
    factory: Annotated[EngineFactory, RERANKER_FLAGS],
    workers: Annotated[Workers | None, WORKER_FLAGS],
    documents: Annotated[list[str] | None, typer.Argument(help="The texts to score.", show_default=False)] = None,
    query: Annotated[str | None, typer.Option(help="What every document is scored against.")] = None,
    query_column: Annotated[str | None, typer.Option(help="Or the column or field with each row's own query.")] = None,
    truncate: TruncateFlag = False,
    output: OutputFlag = None,
    table: TableFlag = None,
) -> None:
    """Score how well each document answers a query."""
    if (query is None) == (query_column is None) or not (query or query_column or "").strip():
        raise RequestError('Give either a query, as in --query "How do I pay?", or --query-column.')
    check_unicode_flag("--query", query)
    if not documents and not file:
        raise RequestError("There is no document. Give some as arguments, or --input.")
    if is_npy(output):
        raise RequestError("Only `embed` writes .npy. Give --output a .jsonl file, or --table a .csv file.")
    task = RerankTask(query, query_column, truncate, prompting)
    worklist = PromptWorklist(prompting.rows(documents), prompting.file(file), output, Table(table) if table else None)
    if query_column is not None and worklist.first and not worklist.first.error:
        task.check_query_column(worklist.first)
    note_arguments(documents, file, "document")
    job, scored = Job(task, factory, workers), []
    with worklist.opened(job), closing(job.run(worklist)) as results:
        for row, record in results:
            if "error" in record:
                report_prompt_error(worklist, record, "Document")
            if worklist.destination is None and query is None:  # Scores for different queries make no ranking.
                print_record(record)
            elif worklist.destination is None and "error" not in record:
                scored.append((record["score"], " ".join(row.prompt.split())))
    for score, document in sorted(scored, key=lambda each: -each[0]):
        print(f"{score:.4g}\t{document}")
    if file or worklist.destination or worklist.cut_off:
        report_totals(job, worklist.done, worklist.failed, worklist.cut_off)
    exit_if_any_failed(worklist.failed, worklist.done, worklist.destination)
