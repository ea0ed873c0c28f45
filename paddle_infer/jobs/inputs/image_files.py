"""Finds image files, and decodes them ahead of their use."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_infer.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image

# Decoding is much faster than the model, so more would only cost memory.
_READ_AHEAD = 2
# Pictures that cannot be read. In a folder they get an error, so that nobody takes them for done.
_UNSUPPORTED_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".svg", ".psd", ".tga", ".exr"),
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


def find_images(sources: Iterable[str]) -> FoundImages:
    """Each image once. A file that is named outright counts whatever its extension."""
    from paddle_infer.processing.images import IMAGE_SUFFIXES

    suffixes = (*IMAGE_SUFFIXES, *_UNSUPPORTED_SUFFIXES)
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


def for_sending(path: str) -> SentImage:
    """What is not a plain file of a sane size is decoded, or refused, here."""
    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= _MOST_SENT_BYTES:
            return SentImage(path, Path(path).read_bytes())
    return SentImage(*_read(path))


def read_ahead(paths: Iterable[str | SentImage]) -> Generator[tuple[str, "Image | RequestError"], None, None]:
    """Each path with its image or its error, in order. A thread decodes the next few meanwhile."""
    pending: deque[Future[tuple[str, Image | RequestError]]] = deque()
    reader = ThreadPoolExecutor(1, "image-reader")
    try:
        for path in paths:
            pending.append(reader.submit(_read, path))
            if len(pending) > _READ_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        reader.shutdown(wait=False, cancel_futures=True)


def _read(file: str | SentImage) -> tuple[str, "Image | RequestError"]:
    from paddle_infer.processing.images import load_file_content, load_image

    path, content = (file, None) if isinstance(file, str) else (file.path, file.content)
    if content is not None and not isinstance(content, bytes):
        return path, content
    if content is None and os.path.isdir(path):
        return path, RequestError(f"Cannot list the folder {path!r}. Check its permissions.")
    try:
        return path, load_image(path) if content is None else load_file_content(path, content)
    except RequestError as error:
        return path, RequestError(str(error))  # Without the traceback, whose frames hold the pixels.
