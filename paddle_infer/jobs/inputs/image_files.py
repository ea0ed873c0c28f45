"""Finds image files, and decodes them ahead of their use."""

import io
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.pages import DEFAULT_DPI, Page

if TYPE_CHECKING:
    from PIL.Image import Image

# Decoding is much faster than the model, so more would only cost memory.
_READ_AHEAD = 2
# Pictures that cannot be read. In a folder they get an error, so that nobody takes them for done.
_UNSUPPORTED_SUFFIXES = (
    *(".jxl", ".svg", ".psd", ".tga", ".exr"),
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw", ".3fr", ".iiq"),
)
_MOST_SENT_BYTES = 64 << 20


@dataclass(frozen=True)
class SentImage:
    """An image file for a machine that may not have it."""

    path: str
    content: "bytes | Image | RequestError"


@dataclass
class FoundImages:
    paths: dict[str, str] = field(default_factory=dict)  # By `identity`, in order, spelt as they were given.
    skipped: list[str] = field(default_factory=list)


def identity(path: str) -> str:
    """The same for every spelling of a path. A link to a file has a name of its own, and so a row of its own."""
    folder, name = os.path.split(path)
    try:
        return os.path.join(os.path.realpath(folder), name)
    except ValueError:  # A row that was edited may hold what no path can.
        return path


def find_images(sources: Iterable[str], with_pdfs: bool = False) -> FoundImages:
    """Each image once. A file that is named outright counts whatever its extension."""
    from paddle_infer.processing.image_formats import heic
    from paddle_infer.processing.images import IMAGE_SUFFIXES

    suffixes = (*IMAGE_SUFFIXES, *heic.SUFFIXES, *_UNSUPPORTED_SUFFIXES, *([".pdf"] if with_pdfs else []))
    found, visited = FoundImages(), set[str]()

    def search(folder: str) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in visited:  # Links may form a loop.
            return
        visited.add(real)
        try:
            names = sorted(os.listdir(folder), key=os.fsencode)
        except OSError:
            yield folder  # To get a row with the error.
            return
        for name in names:
            path = os.path.join(folder, name)
            is_special = os.path.exists(path) and not os.path.isfile(path)  # Reading a pipe might never end.
            if os.path.isdir(path) and not name.startswith("."):
                yield from search(path)
            elif name.startswith(".") or is_special or not name.lower().endswith(suffixes):
                found.skipped.append(path)
            else:
                yield path

    for source in sources:
        for path in search(source) if os.path.isdir(source) else [source]:
            found.paths.setdefault(identity(path), path)
    found.skipped = [path for path in found.skipped if identity(path) not in found.paths]
    return found


def for_sending(page: Page, dpi: int) -> SentImage:
    """What is not a plain image file of a sane size is decoded, or refused, here. No page takes its document along."""
    with suppress(OSError):
        is_plain = page.number is None and not page.error and os.path.isfile(page.path)
        if is_plain and os.path.getsize(page.path) <= _MOST_SENT_BYTES:
            return SentImage(page.path, Path(page.path).read_bytes())
    path, image = _read(page, dpi)
    if isinstance(image, RequestError) or page.number is None:
        return SentImage(path, image)
    image.save(png := io.BytesIO(), "PNG", compress_level=1)  # A page is mostly white, and many wait at once.
    return SentImage(path, png.getvalue())


def read_ahead(
    pages: Iterable[Page | SentImage], dpi: int = DEFAULT_DPI
) -> Generator[tuple[str, "Image | RequestError"], None, None]:
    """Each path with its image or its error, in order. A thread decodes the next few meanwhile."""
    pending: deque[Future[tuple[str, Image | RequestError]]] = deque()
    reader = ThreadPoolExecutor(1, "image-reader")
    try:
        for page in pages:
            pending.append(reader.submit(_read, page, dpi))
            if len(pending) > _READ_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        reader.shutdown(wait=False, cancel_futures=True)


def _read(file: Page | SentImage, dpi: int) -> tuple[str, "Image | RequestError"]:
    from paddle_infer.processing.images import load_file_content

    try:
        if isinstance(file, Page):
            return file.path, _load(file, dpi)
        path, content = file.path, file.content
        return path, load_file_content(path, content) if isinstance(content, bytes) else content
    except RequestError as error:
        return file.path, RequestError(str(error))  # Without the traceback, whose frames hold the pixels.


def _load(page: Page, dpi: int) -> "Image":
    from paddle_infer.processing.image_formats import pdf
    from paddle_infer.processing.images import load_image, load_tiff_page

    if page.error:
        raise RequestError(page.error)
    if os.path.isdir(page.path):
        raise RequestError(f"Cannot list the folder {page.path!r}. Check its permissions.")
    if page.number is None:
        return load_image(page.path)
    if page.is_pdf:
        return pdf.render_page(page.path, page.number, dpi)
    return load_tiff_page(page.path, page.number, page.index)
