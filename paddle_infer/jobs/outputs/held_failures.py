"""Keeps a run in which every row fails from adding to its output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import Any

from paddle_infer.jobs import exact_json
from paddle_infer.jobs.outputs.write_errors import write_errors

WriteRow = Callable[[dict[str, Any]], None]

_MOST_BYTES_IN_MEMORY = 1 << 20


@contextmanager
def holding_failures(write: WriteRow, has_result: bool = False) -> Iterator[WriteRow]:
    """Yields a `write` that holds failed rows back until the first one with a result, and keeps their order."""
    with SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, "w+") as held:

        def write_or_hold(row: dict[str, Any]) -> None:
            nonlocal has_result
            if not has_result and "error" in row:
                with write_errors("a temporary file"):
                    print(exact_json.dumps(row), file=held, flush=True)
                return
            if not has_result:
                has_result = True
                held.seek(0)
                for line in held:
                    write(exact_json.loads(line))
            write(row)

        yield write_or_hold
