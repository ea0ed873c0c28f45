"""`paddle-infer generate`."""

import itertools
import os
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paddle_infer.cli.options import EngineFlags, SamplingFlags, with_flag_groups
from paddle_infer.cli.outcomes import exit_if_any_failed, needs_json, outcomes, under_label
from paddle_infer.cli.prompt_files import Row, read_rows
from paddle_infer.cli.result_files import json_line, open_output, partial_path, result_row
from paddle_infer.errors import RequestError
from paddle_infer.generation.results import Result
from paddle_infer.progress import progress_bar

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine
    from paddle_infer.processing.prompt import PromptLike


@with_flag_groups
def generate(
    engine_flags: EngineFlags,
    sampling_flags: SamplingFlags,
    prompts: Annotated[list[str] | None, typer.Argument(help="The texts to continue.", show_default=False)] = None,
    input_file: Annotated[
        Path | None, typer.Option("--input", help="A prompt on each line, or .jsonl with a `prompt` field.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Write JSON Lines to this file.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put each prompt into the model's chat template.")] = False,
) -> None:
    """Continue prompts, as one batch."""
    params = sampling_flags.params()
    rows, total = _gather_rows(prompts or [], input_file, output)
    as_json = output is not None or needs_json(params)
    done = failed = 0
    with open_output(output) if output else nullcontext(sys.stdout) as file:
        engine = engine_flags.load()
        if chat:
            engine.chat_prompt([{"role": "user", "content": "?"}])  # A model without a template fails once.
        prompted = ((row, _prompt(engine, row, chat)) for row in rows)
        with progress_bar("Generating", total) as advance:
            for number, (row, outcome) in enumerate(outcomes(engine, prompted, params), 1):
                if isinstance(outcome, str):
                    failed += 1
                    print(f"error: {f'Prompt {number}: ' if total != 1 else ''}{outcome}", file=sys.stderr)
                else:
                    done += 1
                stream = file if output else sys.stdout  # The progress bar may have wrapped stdout.
                if as_json:
                    print(json_line(result_row(row.fields, outcome)), file=stream, flush=True)
                elif isinstance(outcome, Result):
                    print(_as_text(row, outcome, labelled=total != 1 or params.n > 1), file=stream, flush=True)
                advance(1)
    exit_if_any_failed(failed, failed + done)


def _gather_rows(prompts: list[str], input_file: Path | None, output: Path | None) -> tuple[Iterable[Row], int | None]:
    """The rows, and their number unless they come from a pipe."""
    given = [Row({"prompt": prompt}) for prompt in prompts]
    if input_file is None:
        if not given:
            raise RequestError('There is no prompt. Give one, as in `paddle-infer generate "Once upon"`, or --input.')
        return given, len(given)
    rows = itertools.chain(given, read_rows(input_file))
    if os.path.exists(input_file) and not input_file.is_file() and not input_file.is_dir():
        return rows, None
    count = sum(1 for _ in read_rows(input_file))
    if count == 0:
        raise RequestError(f"{input_file} has no prompts. Put one on each line.")
    if output and any(os.path.exists(path) and path.samefile(input_file) for path in (output, partial_path(output))):
        raise RequestError(f"--output would overwrite the input {input_file}. Name another file.")
    return rows, len(given) + count


def _prompt(engine: "Engine", row: Row, chat: bool) -> "PromptLike | RequestError":
    if row.error:
        return RequestError(row.error)
    prompt = row.fields["prompt"]
    try:
        return engine.chat_prompt([{"role": "user", "content": prompt}]) if chat and prompt else prompt
    except RequestError as refusal:
        return refusal


def _as_text(row: Row, result: Result, labelled: bool) -> str:
    prompt = row.fields["prompt"]
    # A model without a tokenizer takes ids and has only ids to show.
    texts = [
        each.text or ("" if isinstance(prompt, str) else str(each.token_ids)) for each in result.candidates or [result]
    ]
    return under_label(prompt, texts) if labelled else texts[0]
