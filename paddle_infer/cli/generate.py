"""`paddle-infer generate`."""

import functools
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paddle_infer.cli.options import EngineFlags, SamplingFlags, with_flag_groups
from paddle_infer.cli.outcomes import needs_json, outcomes, under_label
from paddle_infer.cli.prompt_jobs import NumberedRows, RunRows, Written, plan_job, prompt_file, run_job
from paddle_infer.cli.workers import WorkerFlags
from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams
from paddle_infer.generation.results import Result
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.outputs.result_files import print_row, result_row
from paddle_infer.jobs.outputs.run_settings import run_settings

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine
    from paddle_infer.processing.prompt import PromptLike

_BATCH_ROWS = 128


@with_flag_groups
def generate(
    engine_flags: EngineFlags,
    sampling_flags: SamplingFlags,
    worker_flags: WorkerFlags,
    prompts: Annotated[list[str] | None, typer.Argument(help="The texts to continue.", show_default=False)] = None,
    input_file: Annotated[
        str | None, typer.Option("--input", metavar="FILE", help="Text, JSON Lines, JSON, CSV or TSV. - is stdin.")
    ] = None,
    input_format: Annotated[
        str | None, typer.Option(help="text, jsonl, json, csv or tsv. By default, the file's name tells.")
    ] = None,
    input_encoding: Annotated[str | None, typer.Option(help="If it is not Unicode, such as cp1252.")] = None,
    prompt_column: Annotated[str | None, typer.Option(help="The column or field to read, if not `prompt`.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write JSON Lines to this file. A killed run resumes.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put each prompt into the model's chat template.")] = False,
    input_quoting: Annotated[
        str | None, typer.Option(help="In a table: csv if quotes enclose cells, or none if they are text.")
    ] = None,
) -> None:
    """Continue prompts, as one batch."""
    params = sampling_flags.params()
    file = prompt_file(input_file, input_format, prompt_column, input_encoding, input_quoting)
    if not prompts and not file:
        raise RequestError('There is no prompt. Give one, as in `paddle-infer generate "Once upon"`, or --input.')
    job = plan_job([Row({"prompt": prompt}, prompt) for prompt in prompts or []], file, output)

    def start() -> RunRows:
        if worker_flags.workers:
            return functools.partial(_rows_from_workers, worker_flags, engine_flags, params, chat)
        engine = engine_flags.load()
        _check_engine(chat, engine)
        return functools.partial(generate_rows, engine, params, chat)

    def show(row: Row, written: Written) -> None:
        if output is None and needs_json(params):
            print_row(written)
        elif output is None and "error" not in written:
            print(_as_text(row, written, labelled=job.total != 1 or params.n > 1), flush=True)

    run_job(job, lambda: run_settings(engine_flags, params, chat=chat or None), start, show)


def generate_rows(
    engine: "Engine", params: SamplingParams, chat: bool, rows: NumberedRows
) -> Iterator[tuple[Row, Written]]:
    """The step between reading and writing. What goes in and what comes out is plain data."""
    for row, outcome in _outcomes(engine, params, chat, rows):
        yield row, result_row(row.fields, outcome)


def _rows_from_workers(
    workers: WorkerFlags, flags: EngineFlags, params: SamplingParams, chat: bool, rows: NumberedRows
) -> Iterator[tuple[Row, Written]]:
    check, work = functools.partial(_check_engine, chat), functools.partial(_do_batch, params, chat)
    items = ((row, (number, Row({}, _sendable(row.prompt), row.error))) for number, row in rows)
    with closing(workers.map(flags, check, work, items, _BATCH_ROWS)) as results:
        for row, outcome in results:
            yield row, result_row(row.fields, outcome)


def _sendable(prompt: object, depth: int = 20) -> object:
    """JSON can nest deeper than pickle can. Such a prompt is refused whatever its depths hold."""
    if isinstance(prompt, list):
        return [_sendable(each, depth - 1) for each in prompt] if depth else []
    if isinstance(prompt, dict):
        return {name: _sendable(each, depth - 1) for name, each in prompt.items()} if depth else {}
    return prompt


def _check_engine(chat: bool, engine: "Engine") -> None:
    if chat:
        engine.chat_prompt([{"role": "user", "content": "?"}])  # A model without a template fails once.


def _do_batch(params: SamplingParams, chat: bool, engine: "Engine", rows: NumberedRows) -> list[Result | str]:
    return [outcome for _, outcome in _outcomes(engine, params, chat, rows)]


def _outcomes(
    engine: "Engine", params: SamplingParams, chat: bool, rows: NumberedRows
) -> Iterator[tuple[Row, Result | str]]:
    return outcomes(engine, ((number, row, _prompt(engine, row, chat)) for number, row in rows), params)


def _prompt(engine: "Engine", row: Row, chat: bool) -> "PromptLike | RequestError":
    if row.error:
        return RequestError(row.error)
    try:
        return engine.chat_prompt([{"role": "user", "content": row.prompt}]) if chat and row.prompt else row.prompt
    except RequestError as refusal:
        return refusal


def _as_text(row: Row, written: Written, labelled: bool) -> str:
    # A model without a tokenizer takes ids and has only ids to show.
    texts = [
        each["text"] or ("" if isinstance(row.prompt, str) else str(each["token_ids"]))
        for each in written.get("candidates", [written])
    ]
    return under_label(row.prompt, texts) if labelled else texts[0]
