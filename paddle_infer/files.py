"""The small files beside a model's weights."""

import json
from pathlib import Path
from typing import Any

from paddle_infer.errors import CheckpointError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "chat_template.jinja",
    "chat_template.json",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the folder's files.") from None


def parse_json(content: bytes, name: object) -> dict[str, Any]:
    """Takes UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} is cut off or not valid JSON ({error}). Download or save it again.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{name} must hold a JSON object. Download or save it again.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_bytes(path), path)
