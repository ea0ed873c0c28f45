"""Writes captions and thumbnails as one HTML file that needs no other."""

import base64
import html
import io
import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.image_files import read_ahead
from paddle_infer.jobs.inputs.pages import DEFAULT_DPI, Page, page_label
from paddle_infer.jobs.outputs.destinations import check_working_file, is_stream, open_output, partial_path
from paddle_infer.jobs.outputs.result_files import Record
from paddle_infer.jobs.outputs.write_errors import write_errors
from paddle_infer.progress import progress_bar

if TYPE_CHECKING:
    from PIL.Image import Image

_THUMBNAIL_SIZE = (400, 300)
_THUMBNAIL_DPI = 72
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")  # Surrogates are a name's undecodable bytes.
_SIGNATURE = "<!DOCTYPE html><!-- A paddle-infer gallery -->"
_HEAD = f"""{_SIGNATURE}
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Captions</title>
"""
_STYLE = """<style>
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
body { margin: 0 auto; padding: 1.5rem; max-width: 90rem; }
h1 { margin: 0; font-size: 1.5rem; }
p { margin: .35rem 0 0; white-space: pre-wrap; }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(18rem, 100%), 1fr)); gap: 1.25rem; }
header { margin-bottom: 1.25rem; }
figure { margin: 0; border: 1px solid #8885; border-radius: .5rem; overflow: hidden; }
img, .absent { display: block; width: 100%; aspect-ratio: 4 / 3; object-fit: scale-down; background: #8882; }
.absent { display: grid; place-items: center; }
figcaption { padding: .4rem .9rem .8rem; }
.minor { font-size: .85rem; opacity: .7; }
.error { color: #e5484d; }
</style>
"""


def check_gallery_path(path: Path) -> None:
    """Fails now rather than after hours of work. Only a gallery is replaced: `--html *.jpg` must not cost a photo."""
    if os.path.isdir(path):
        raise RequestError(f"--html {path} is a folder. Name a file.")
    if is_stream(path):
        return
    check_working_file(partial_path(path))
    with write_errors(path):
        if path.exists():
            with path.open("rb") as file:
                if file.read(len(_SIGNATURE)) not in (b"", _SIGNATURE.encode()):
                    raise RequestError(f"--html would overwrite {path}, which is not a gallery. Name another file.")
        tempfile.TemporaryFile(dir=partial_path(path).parent).close()


def write_gallery(
    path: Path,
    pages: Sequence[Page],
    records: Sequence[Record],
    model: str,
    question: str | None,
    dpi: int = DEFAULT_DPI,
) -> None:
    """Each page has a record as in the JSON Lines. Each thumbnail is written as it is made."""
    failed = sum("error" in record for record in records)
    summary = f"Images: {len(records)} · " + (f"Failed: {failed} · " if failed else "") + f"Model: {model}"
    header = _paragraph(summary, "minor") + (_paragraph(f"Question: {question}") if question else "")
    # A pipe is read only once.
    pictured = ["error" not in record and os.path.isfile(record["image"]) for record in records]
    images = read_ahead(itertools.compress(pages, pictured), min(dpi, _THUMBNAIL_DPI))
    with open_output(path) as file, progress_bar("Writing the gallery", len(records)) as advance:
        file.write(f"{_HEAD}{_STYLE}<header><h1>Captions</h1>{header}</header>\n<main>\n")
        for record, has_picture in zip(records, pictured, strict=True):
            picture = _picture(next(images)[1] if has_picture else None)
            file.write(f"<figure>{picture}<figcaption>{''.join(_paragraphs(record))}</figcaption></figure>\n")
            advance(1)
        file.write("</main>\n</html>\n")


def _picture(image: "Image | RequestError | None") -> str:
    if image is None or isinstance(image, RequestError):
        return '<div class="absent minor">No picture</div>'
    image.thumbnail(_THUMBNAIL_SIZE)
    image.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'


def _paragraphs(record: Record) -> Iterator[str]:
    yield _paragraph(page_label(record), "minor")
    if "error" in record:
        yield _paragraph(record["error"], "error")
        return
    for caption in record.get("candidates") or [record]:
        yield _paragraph(caption["text"])
        if caption.get("finish_reason") == "length":
            yield _paragraph("Cut off at the token limit.", "minor")


def _paragraph(text: str, style: str = "text") -> str:
    """The only way that a name, a question or a caption gets into the page."""
    shown = html.escape(_NOT_TEXT.sub("\N{REPLACEMENT CHARACTER}", text))
    return f'<p class="{style}" dir="auto">{shown}</p>'
