"""The process in which PDFium reads PDFs.

A page is a program: a few kilobytes of it can draw for hours, or unpack to gigabytes. PDFium can neither be interrupted
nor be used by two threads. This file runs as a script, so it imports nothing of the package.
"""

import contextlib
import marshal
import math
import os
import resource
import signal
import sys
from typing import IO, Any

import pypdfium2 as pdfium

_POINTS_PER_INCH = 72
_DEEPEST_FORM = 64  # As deep as PDFium draws.
_TAIL_BYTES = 1 << 20  # Some programs leave padding or other data after a PDF's end.
_LOCKS = {pdfium.raw.FPDF_ERR_PASSWORD: "password", pdfium.raw.FPDF_ERR_SECURITY: "protected"}

# The outcome is "done" or the kind of fault.
Reply = tuple[str, Any]


def _is_cut_off(file: IO[bytes]) -> bool:
    """PDFium opens some files that lack their end, and draws what is missing as blank."""
    file.seek(max(os.fstat(file.fileno()).st_size - _TAIL_BYTES, 0))
    tail = file.read()
    return max(tail.rfind(b"%%EOF"), tail.rfind(b"startxref")) <= tail.rfind(b" obj")


def _render(document: pdfium.PdfDocument, index: int, dpi: int, limits: dict[str, int]) -> Reply:
    document.init_forms()  # Without it, what was filled into a form is not drawn.
    page = document[index]
    scale = dpi / _POINTS_PER_INCH
    width, height = (math.ceil(side * scale) for side in page.get_size())
    if width * height > limits["pixels"] or max(width, height) > limits["side"]:
        return "too large", (width, height)
    # PDFium leaves out a picture for which it gets no memory, and does not say so.
    for picture in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE], max_depth=_DEEPEST_FORM):
        if math.prod(size := picture.get_px_size()) > limits["picture_pixels"]:
            return "large picture", size
    bitmap = page.render(scale=scale, rev_byteorder=True)
    return "done", (bitmap.mode, (bitmap.width, bitmap.height), bitmap.stride, bytes(bitmap.buffer))


def _answer(path: bytes, index: int | None, dpi: int, limits: dict[str, int]) -> Reply:
    """A page's pixels, or without an index the number of pages."""
    try:
        with open(path, "rb") as file:
            if _is_cut_off(file):
                return "damaged", "its end is missing"
            # For a file without pages PDFium reports its previous error, so make that one of format.
            pdfium.raw.FPDF_LoadMemDocument(b"", 0, None)
            with contextlib.closing(pdfium.PdfDocument(file)) as document:
                return ("done", len(document)) if index is None else _render(document, index, dpi, limits)
    except pdfium.PdfiumError as error:
        return _LOCKS.get(error.err_code, "damaged"), str(error).rstrip(".")
    except OSError as error:
        return "unreadable", error.strerror


def main() -> None:
    """Answers each request on stdin, until that is closed."""
    for fatal in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(fatal, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # The parent reports a crash, in its own words.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    with contextlib.suppress(EOFError):
        while True:
            path, index, dpi, limits = marshal.load(sys.stdin.buffer)
            if not 0 <= soft <= limits["memory_bytes"]:
                resource.setrlimit(resource.RLIMIT_DATA, (limits["memory_bytes"], hard))
            signal.setitimer(signal.ITIMER_PROF, limits["cpu_seconds"])  # Its signal ends the process.
            reply = _answer(path, index, dpi, limits)
            signal.setitimer(signal.ITIMER_PROF, 0)
            marshal.dump(reply, sys.stdout.buffer)
            sys.stdout.buffer.flush()
            del reply  # The next page has the whole limit.


if __name__ == "__main__":
    main()
