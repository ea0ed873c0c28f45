"""`paddle-infer caption`."""

import functools
import os
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paddle_infer.cli.options import CaptionFlags, SamplingFlags, with_flag_groups
from paddle_infer.cli.outcomes import exit_if_any_failed, needs_json, outcomes, under_label
from paddle_infer.cli.workers import WorkerFlags
from paddle_infer.errors import RequestError, some_of
from paddle_infer.generation.params import SamplingParams
from paddle_infer.generation.results import Result
from paddle_infer.jobs.inputs.image_files import FoundImages, SentImage, find_images, for_sending, identity, read_ahead
from paddle_infer.jobs.outputs.checksums import image_checksum
from paddle_infer.jobs.outputs.destinations import partial_path
from paddle_infer.jobs.outputs.gallery import check_gallery_path, write_gallery
from paddle_infer.jobs.outputs.held_failures import holding_failures
from paddle_infer.jobs.outputs.result_files import print_row, result_row
from paddle_infer.jobs.outputs.resumable import ResumableOutput, open_resumable
from paddle_infer.jobs.outputs.run_settings import run_settings
from paddle_infer.progress import progress_bar

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine
    from paddle_infer.processing.prompt import Prompt

Row = dict[str, Any]

_BATCH_ROWS = 16
_FILE_FIELDS = ("file_bytes", "file_checksum")


@with_flag_groups
def caption(
    engine_flags: CaptionFlags,
    sampling_flags: SamplingFlags,
    worker_flags: WorkerFlags,
    sources: Annotated[
        list[str], typer.Argument(metavar="IMAGE_OR_FOLDER...", help="Folders are searched with their subfolders.")
    ],
    prompt: Annotated[str | None, typer.Option(help="A question to ask of each image, in place of a caption.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write JSON Lines to this file, or continue it.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write a self-contained gallery to this file.")] = None,
) -> None:
    """Caption images, or ask one question about each."""
    params = sampling_flags.params()
    found = _find(sources)
    if html:
        check_gallery_path(html)
        if output and Path(os.path.realpath(output)) in (Path(os.path.realpath(html)), partial_path(html)):
            raise RequestError(f"--html would overwrite the output {output}. Name another file.")
    with ExitStack() as stack:
        rows: dict[str, Row] = {}
        write = None
        if output:
            settings = run_settings(engine_flags, params, prompt=prompt)
            file = stack.enter_context(open_resumable(output, "image", settings))
            rows = _earlier_rows(file, found)
            write = stack.enter_context(holding_failures(file.append, any("error" not in row for row in rows.values())))
        remaining = {number: path for number, (key, path) in enumerate(found.paths.items()) if key not in rows}
        is_one_file = len(sources) == 1 and not os.path.isdir(sources[0])
        with closing(_new_rows(engine_flags, worker_flags, remaining, prompt, params)) as new_rows:
            for row in new_rows:
                if write:
                    write(row)
                _show(row, params, on_stdout=not output, labelled=not is_one_file or params.n > 1)
                rows[identity(row["image"])] = _brief(row)
        ordered = [rows[key] | {"image": path} for key, path in found.paths.items()]
        failed = sum("error" in row for row in ordered)
        if failed == len(ordered):
            exit_if_any_failed(failed, failed, output or html)  # Before the gallery or the output is changed.
        if html:
            write_gallery(html, ordered, engine_flags.model, prompt)
    _note("Skipped, as hidden or not named like an image", found.skipped)
    cut_off = [row["image"] for row in ordered if row.get("finish_reason") == "length"]
    _note("Cut off by --max-new-tokens or the context", cut_off)
    if output:
        print(f"Captioned {len(ordered) - failed} of {len(ordered)} in {output}.", file=sys.stderr)
    exit_if_any_failed(failed, len(ordered))


def _find(sources: list[str]) -> FoundImages:
    if not any(map(os.path.lexists, sources)):
        raise RequestError(f"There is no file or folder {sources[0]!r}. Check the path.")
    found = find_images(sources)
    if not found.paths:
        raise RequestError(
            f"There are no images in {', '.join(sources)}. Hidden files and other extensions are skipped, "
            "so name such a file itself."
        )
    return found


def _earlier_rows(file: ResumableOutput, found: FoundImages) -> dict[str, Row]:
    """The rows that the output already has for these images, by `identity`."""
    rows, others = {}, []
    for row in file.earlier_rows():
        if (key := identity(str(row["image"]))) in found.paths:
            rows[key] = _brief(row)
        else:
            others.append(str(row["image"]))
    file.note_unchecked_rows()
    if rows:
        print(f"Resuming: the output has rows for {len(rows)} of {len(found.paths)}.", file=sys.stderr)
    again = "(delete a row to have it done again)"
    _note(f"Failed in an earlier run {again}", [found.paths[key] for key, row in rows.items() if "error" in row])
    changed = []
    with progress_bar("Checking earlier images", len(rows)) as advance:
        for key, row in rows.items():
            # A row from the first release has only the size.
            if any(row.get(name, now) != now for name, now in _file_fields(found.paths[key]).items()):
                changed.append(found.paths[key])
            advance(1)
    _note(f"Changed since an earlier run {again}", changed)
    _note("Kept in the output, though not among this run's images", others)
    return rows


def _new_rows(
    flags: CaptionFlags, workers: WorkerFlags, paths: dict[int, str], question: str | None, params: SamplingParams
) -> Generator[Row, None, None]:
    """`paths` go by their numbers among all of the run's images."""
    if not paths:
        return
    file_fields: deque[Row] = deque()

    def files() -> Iterator[str]:
        for path in paths.values():
            file_fields.append(_file_fields(path))  # Before it is read, so that no later change can pass as done.
            yield path

    with progress_bar("Captioning", len(paths)) as advance:
        check = functools.partial(_check_can_caption, flags.model, question)
        if workers.workers:
            work = functools.partial(_do_batch, question, params)
            items = ((path, (number, for_sending(path))) for number, path in zip(paths, files(), strict=True))
            results = workers.map(flags, check, work, items, _BATCH_ROWS)
        else:
            engine = flags.load()
            check(engine)
            results = _outcomes(engine, paths.keys(), files(), question, params)
        advance(0)  # Shows the bar now, as the first caption may take a while.
        with closing(results):
            for path, outcome in results:
                trimmed = outcome if isinstance(outcome, str) else _trimmed(outcome)
                yield result_row({"image": path}, trimmed) | file_fields.popleft()
                advance(1)


def _do_batch(
    question: str | None, params: SamplingParams, engine: "Engine", batch: list[tuple[int, SentImage]]
) -> list[Result | str]:
    numbers, images = zip(*batch, strict=True)
    return [outcome for _, outcome in _outcomes(engine, numbers, images, question, params)]


def _outcomes(
    engine: "Engine",
    numbers: Iterable[int],
    files: Iterable[str | SentImage],
    question: str | None,
    params: SamplingParams,
) -> Generator[tuple[str, Result | str], None, None]:
    with closing(_prompts(engine, files, question)) as prompts:
        yield from outcomes(engine, ((number, *each) for number, each in zip(numbers, prompts, strict=True)), params)


def _check_can_caption(model: str, question: str | None, engine: "Engine") -> None:
    """What is wrong with the model or the question fails once, rather than in every row."""
    from PIL import Image

    if not engine.info.takes_images:
        raise RequestError(f"{model} is a {engine.info.family} model, which takes no images. Name another --model.")
    engine.caption_prompt(Image.new("RGB", (1, 1)), question)


def _prompts(
    engine: "Engine", files: Iterable[str | SentImage], question: str | None
) -> Generator[tuple[str, "Prompt | RequestError"], None, None]:
    for path, image in read_ahead(files):
        yield path, image if isinstance(image, RequestError) else engine.caption_prompt(image, question)


def _trimmed(result: Result) -> Result:
    """Models start a caption with a space, and BLIP-2 ends it with a newline."""
    return replace(result, text=result.text.strip(), candidates=[_trimmed(each) for each in result.candidates])


def _brief(row: Row) -> Row:
    """What is kept of every row until the end of the run."""
    kept = {name: row[name] for name in ("text", "finish_reason", "error", *_FILE_FIELDS) if name in row}
    return kept | {"candidates": [_brief(each) for each in row.get("candidates", [])]}


def _file_fields(path: str) -> Row:
    """By which a later run knows the image."""
    fields: Row = dict.fromkeys(_FILE_FIELDS)
    with suppress(OSError):
        fields["file_bytes"] = os.path.getsize(path)
        if os.path.isfile(path):  # A pipe can be read only once.
            fields["file_checksum"] = image_checksum(path)
    return fields


def _show(row: Row, params: SamplingParams, on_stdout: bool, labelled: bool) -> None:
    if "error" in row:
        place = "" if repr(row["image"]) in row["error"] else f"{row['image']}: "
        print(f"error: {place}{row['error']}", file=sys.stderr)
    if on_stdout and needs_json(params):
        print_row(row)
    elif on_stdout and "error" not in row:
        texts = [each["text"] for each in row.get("candidates", [row])]
        print(under_label(row["image"], texts) if labelled else texts[0], flush=True)


def _note(what: str, paths: list[str]) -> None:
    if paths:
        print(f"{what}: {some_of(paths, 1)}.", file=sys.stderr)
