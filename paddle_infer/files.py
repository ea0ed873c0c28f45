"""The small files beside a model's weights, and the files of prose that it is measured or calibrated on."""

import io
import json
from pathlib import Path
from typing import Any

from paddle_infer.errors import CheckpointError, RequestError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "spiece.model",
    "chat_template.jinja",
    "chat_template.json",
)
NAMED_DEFAULT_FILE = "additional_chat_templates/default.jinja"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
GENERATION_FILE = "generation_config.json"


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the folder's files.") from None


def parse_json_value(content: bytes, name: object) -> object:
    """Takes UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} is cut off or not valid JSON ({error}). Download or save it again.") from None


def parse_json(content: bytes, name: object) -> dict[str, Any]:
    if not isinstance(value := parse_json_value(content, name), dict):
        raise CheckpointError(f"{name} must hold a JSON object. Download or save it again.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_bytes(path), path)


def read_prose(path: str | Path, most_characters: int, remedy: str) -> tuple[str, bool]:
    """The start of a Unicode text file, and whether that is all of it. `remedy` is for one that does not open."""
    try:
        with open(path, "rb") as file:
            reader = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))
            text, is_whole = reader.read(most_characters), not reader.read(1)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. {remedy}") from None
    except UnicodeError:
        raise RequestError(f"{path} is neither UTF-8 nor UTF-16. Save it again as UTF-8 text.") from None
    if not text.strip() or "\0" in text:
        raise RequestError(f"{path} is empty or is not text. Give a file of prose in UTF-8.")
    return text, is_whole
