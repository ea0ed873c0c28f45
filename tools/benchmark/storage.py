"""Where the benchmark keeps environments and converted models between runs."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("PADDLE_INFER_BENCH_CACHE", "~/.cache/paddle-infer-bench")).expanduser().resolve()


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """A temporary folder on the cache's file system: /tmp may be in memory, and renames cannot leave it."""
    CACHE.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="scratch-", dir=CACHE)


def build_once(target: Path, build: Callable[[Path], object]) -> Path:
    """Has `build` write the file or folder `target` if it is absent. An interrupted build leaves nothing."""
    if not target.exists():
        with scratch_folder() as scratch:
            draft = Path(scratch) / target.name
            build(draft)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft, target)
    return target
