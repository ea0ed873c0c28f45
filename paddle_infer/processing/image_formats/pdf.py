"""A PDF's pages as images. They are drawn in another process, so that no file can crash or stall this one."""

import importlib.util
import math
import os
import signal
from pathlib import Path
from typing import Any

from PIL import Image

from paddle_infer.errors import RequestError
from paddle_infer.processing.images import MAX_PIXELS, MAX_SIDE
from paddle_infer.processing.worker_pool import WorkerDied, WorkerPool

LIMITS = {
    "pixels": MAX_PIXELS,
    "side": MAX_SIDE,
    "picture_pixels": 300_000_000,  # Of a picture within a page. An A3 scan at 1,200 dpi has 278 million.
    "memory_bytes": 4 << 30,
    "cpu_seconds": 60,
}

_workers = WorkerPool(str(Path(__file__).with_name("pdf_worker.py")))


def count_pages(path: str) -> int:
    count: int = _ask(path, f"The PDF {path[:300]!r}")
    return count


def render_page(path: str, number: int, dpi: int) -> Image.Image:
    """As a viewer shows it: cropped, upright, on white, with annotations and filled forms. Pages count from 1."""
    mode, size, stride, pixels = _ask(path, f"Page {number} of {path[:300]!r}", number - 1, dpi)
    return Image.frombytes(mode, size, pixels, "raw", mode, stride).convert("RGB")


def _ask(path: str, name: str, index: int | None = None, dpi: int = 0) -> Any:
    if not importlib.util.find_spec("pypdfium2"):
        raise RequestError(f'{name} needs pypdfium2. Run `pip install "paddle-infer[documents]"`.')
    try:
        outcome, value = _workers.ask((os.fsencode(os.path.abspath(path)), index, dpi, LIMITS))
    except WorkerDied as death:
        outcome, value = "slow" if death.status == -signal.SIGPROF else "crash", death
    if outcome != "done":
        raise RequestError(f"{name} {_fault(outcome, value, dpi)}")
    return value


def _fault(outcome: str, value: Any, dpi: int) -> str:
    simplify = "Save it as an image from a PDF viewer."
    match outcome:
        case "password":
            return "is encrypted, and needs a password. Save a copy without one, as with `qpdf --decrypt`."
        case "protected":
            return "is encrypted with a certificate or DRM, which is not supported. Save a copy without that."
        case "unreadable":
            return f"cannot be read: {value}. Check the path."
        case "too large":
            width, height = value
            share = min(math.sqrt(MAX_PIXELS / (width * height)), MAX_SIDE / max(width, height))
            fitting = int(dpi * share * 0.99)  # The sides are rounded up.
            return (
                f"is too large at {dpi} dpi ({width} x {height}). The limit is {MAX_PIXELS:,} pixels, and "
                f"{MAX_SIDE:,} on a side. {f'Give --dpi {fitting} or less.' if fitting else simplify}"
            )
        case "large picture":
            return f"holds a picture of {value[0]} x {value[1]}, over {LIMITS['picture_pixels']:,} pixels. {simplify}"
        case "slow":
            return f"takes more than {LIMITS['cpu_seconds']} seconds to read. {simplify}"
        case "crash":
            return f"is damaged, or needs more than {LIMITS['memory_bytes'] >> 20:,} MiB to read ({value}). {simplify}"
    return f"is cut off or damaged ({value}). Copy or save it again."
