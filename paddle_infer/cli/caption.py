"""`paddle-infer caption`."""

import functools
import os
import sys
from collections.abc import Generator, Iterable
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paddle_infer.cli.image_files import FoundImages, SentImage, find_images, for_sending, identity, read_ahead
from paddle_infer.cli.options import CaptionFlags, SamplingFlags, with_flag_groups
from paddle_infer.cli.outcomes import exit_if_any_failed, needs_json, outcomes, under_label
from paddle_infer.cli.outputs.gallery import check_gallery_path, write_gallery
from paddle_infer.cli.outputs.result_files import json_line, partial_path, result_row
from paddle_infer.cli.outputs.resumable import ResumableOutput, open_resumable
from paddle_infer.cli.outputs.run_settings import run_settings
from paddle_infer.cli.workers import WorkerFlags
from paddle_infer.errors import RequestError, some_of
from paddle_infer.generation.params import SamplingParams
from paddle_infer.generation.results import Result
from paddle_infer.progress import progress_bar

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine
    from paddle_infer.processing.prompt import Prompt

Row = dict[str, Any]

_BATCH_ROWS = 16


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
        if output and output.resolve() in (html.resolve(), partial_path(html)):
            raise RequestError(f"--html would overwrite the output {output}. Name another file.")
    settings = run_settings(engine_flags, params, prompt=prompt, max_tiles=engine_flags.max_tiles) if output else {}
    with open_resumable(output, "image", settings) if output else nullcontext() as file:
        rows = _earlier_rows(file, found) if file else {}
        remaining = [path for key, path in found.paths.items() if key not in rows]
        is_one_file = len(sources) == 1 and not os.path.isdir(sources[0])
        with closing(_new_rows(engine_flags, worker_flags, remaining, prompt, params)) as new_rows:
            for row in new_rows:
                if file:
                    file.append(row)
                _show(row, params, on_stdout=file is None, labelled=not is_one_file or params.n > 1)
                rows[identity(row["image"])] = _brief(row)
        ordered = [rows[key] | {"image": path} for key, path in found.paths.items()]
        if html:
            write_gallery(html, ordered, engine_flags.model, prompt)
    _note("Skipped, as hidden or not named like an image", found.skipped)
    cut_off = [row["image"] for row in ordered if row.get("finish_reason") == "length"]
    _note("Cut off by --max-new-tokens or the context", cut_off)
    failed = sum("error" in row for row in ordered)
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
    if rows:
        print(f"Resuming: the output has rows for {len(rows)} of {len(found.paths)}.", file=sys.stderr)
    again = "(delete a row to have it done again)"
    _note(f"Failed in an earlier run {again}", [found.paths[key] for key, row in rows.items() if "error" in row])
    changed = [found.paths[key] for key, row in rows.items() if row.get("file_bytes") != _size(found.paths[key])]
    _note(f"Changed since an earlier run {again}", changed)
    _note("Kept in the output, though not among this run's images", others)
    return rows


def _new_rows(
    flags: CaptionFlags, workers: WorkerFlags, paths: list[str], question: str | None, params: SamplingParams
) -> Generator[Row, None, None]:
    if not paths:
        return
    with progress_bar("Captioning", len(paths)) as advance:
        check = functools.partial(_check_can_caption, flags.model, question)
        if workers.workers:
            work = functools.partial(_do_batch, question, params)
            results = workers.map(flags, check, work, ((path, for_sending(path)) for path in paths), _BATCH_ROWS)
        else:
            engine = flags.load()
            check(engine)
            results = _outcomes(engine, paths, question, params)
        advance(0)  # Shows the bar now, as the first caption may take a while.
        with closing(results):
            for path, outcome in results:
                trimmed = outcome if isinstance(outcome, str) else _trimmed(outcome)
                yield result_row({"image": path}, trimmed) | {"file_bytes": _size(path)}
                advance(1)


def _do_batch(
    question: str | None, params: SamplingParams, engine: "Engine", images: list[SentImage]
) -> list[Result | str]:
    return [outcome for _, outcome in _outcomes(engine, images, question, params)]


def _outcomes(
    engine: "Engine", files: Iterable[str | SentImage], question: str | None, params: SamplingParams
) -> Generator[tuple[str, Result | str], None, None]:
    with closing(_prompts(engine, files, question)) as prompts:
        yield from outcomes(engine, prompts, params)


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
    kept = {name: row[name] for name in ("text", "finish_reason", "error", "file_bytes") if name in row}
    return kept | {"candidates": [_brief(each) for each in row.get("candidates", [])]}


def _size(path: str) -> int | None:
    try:
        return os.path.getsize(path)
    except OSError:
        return None


def _show(row: Row, params: SamplingParams, on_stdout: bool, labelled: bool) -> None:
    if "error" in row:
        place = "" if repr(row["image"]) in row["error"] else f"{row['image']}: "
        print(f"error: {place}{row['error']}", file=sys.stderr)
    if on_stdout and needs_json(params):
        print(json_line(row), flush=True)
    elif on_stdout and "error" not in row:
        texts = [each["text"] for each in row.get("candidates", [row])]
        print(under_label(row["image"], texts) if labelled else texts[0], flush=True)


def _note(what: str, paths: list[str]) -> None:
    if paths:
        print(f"{what}: {some_of(paths, 1)}.", file=sys.stderr)
