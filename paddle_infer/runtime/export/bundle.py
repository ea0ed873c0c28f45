"""The files that let an export run where there is only Paddle. The engine reads none of them."""

import logging
from pathlib import Path

from paddle_infer.card import ModelCard
from paddle_infer.errors import ExportError
from paddle_infer.ops.library import LIBRARY_PREFIX, library_path

_SCRIPT = "run.py"
# The tokenizer with all of the checkpoint's settings applied, whichever files it came from.
_TOKENIZER = "run_tokenizer.json"


def is_bundled_file(name: str) -> bool:
    return name in (_SCRIPT, _TOKENIZER) or name.startswith(LIBRARY_PREFIX)


def check_bundle(backend: str, ranks: int) -> None:
    if ranks > 1:
        raise ExportError(
            "The bundled script runs in one process, so bundle_ops and tensor_parallel exclude each other. Drop one."
        )
    if backend == "portable":
        raise ExportError(
            "The backend 'portable' has no native ops to bundle, and its exports need only Paddle as they are. "
            "Drop bundle_ops, or use the backend 'cpu'."
        )


def bundled_files(card: ModelCard, ranks: int, tokenizer_json: str | None) -> dict[str, bytes]:
    check_bundle(card.backend, ranks)
    library, script = library_path(), Path(__file__).with_name("bundled_script.py")
    files = {library.name: library.read_bytes(), _SCRIPT: script.read_bytes()}
    if card.vision or "generate" not in card.jobs:
        logging.getLogger("paddle_infer").warning(
            "The bundled %s generates only with models of text. For this %s model, import its `load_program` and "
            "feed the programs yourself.",
            _SCRIPT,
            card.family,
        )
    if tokenizer_json:
        files[_TOKENIZER] = tokenizer_json.encode()
    return files
