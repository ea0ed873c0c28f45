"""NAME.partial, which holds a run's records until the files that the user named are written."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from paddle_infer.jobs.outputs.destinations import check_working_file, creation_mode, is_stream, partial_path
from paddle_infer.jobs.outputs.resumable import AnswerType, ResumableOutput, open_resumable
from paddle_infer.jobs.outputs.write_errors import write_errors


@contextmanager
def open_partial(
    outputs: Iterable[Path | None], key: str, settings: dict[str, Any], answer: str, answer_type: AnswerType = str
) -> Iterator[ResumableOutput]:
    """Continues the partial file of any of the outputs, or starts one beside the first that is a file.

    It is removed if the block ends without an error. If there are only streams, it is temporary.
    """
    files = [path for path in outputs if path and not is_stream(path)]
    with ExitStack() as stack:
        if not files:
            with write_errors("a temporary file"):
                files = [Path(stack.enter_context(tempfile.TemporaryDirectory()), "results")]
        output = next((path for path in files if os.path.lexists(partial_path(path))), files[0])
        partial = partial_path(output)
        check_working_file(partial)
        with write_errors(output):
            mode = creation_mode(output)
        with open_resumable(partial, key, settings, answer, mode, answer_type) as file:
            yield file
        with write_errors(partial):
            partial.unlink(missing_ok=True)
