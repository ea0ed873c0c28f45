"""Keeps a run in which every row fails from adding to its output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile

from paddle_infer.jobs import exact_json
from paddle_infer.jobs.outputs.result_files import Record
from paddle_infer.jobs.outputs.write_errors import write_errors

WriteRecord = Callable[[Record], None]

_MOST_BYTES_IN_MEMORY = 1 << 20


@contextmanager
def holding_failures(write: WriteRecord, has_result: bool = False) -> Iterator[WriteRecord]:
    """Yields a `write` that holds failed rows back until the first one with a result, and keeps their order."""
    with SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, "w+") as held:

        def write_or_hold(record: Record) -> None:
            nonlocal has_result
            if not has_result and "error" in record:
                with write_errors("a temporary file"):
                    print(exact_json.dumps(record), file=held, flush=True)
                return
            if not has_result:
                has_result = True
                held.seek(0)
                for line in held:
                    write(exact_json.loads(line))
            write(record)

        yield write_or_hold
