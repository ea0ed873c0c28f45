"""The sampling flags whose text is not yet their value: files of schemas and grammars, choices and biases."""

import json
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

from paddle_infer.cli.flag_groups import flag
from paddle_infer.errors import RequestError

_MOST_BYTES = 4 << 20  # Far above a grammar's own limit, even in UTF-32.


class ParsedFlag(NamedTuple):
    parameter: Parameter
    parse: Callable[[Any], Any]


def _read(flag_name: str, path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise RequestError(f"{path} is too large for {flag_name}: it is over {_MOST_BYTES >> 20} MiB.")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. {flag_name} takes the name of a file.") from None
    except UnicodeError:
        raise RequestError(f"{path} is neither UTF-8 nor UTF-16. Save it again as UTF-8 text.") from None


def _schema(text: str) -> str:
    return text if text.lstrip().startswith("{") else _read("--json-schema", text)


def _grammar(path: str) -> str:
    return _read("--grammar", path).replace("\r\n", "\n")


def _choices(texts: list[str]) -> list[str]:
    return [choice.strip() for choice in texts[0].split(",")] if len(texts) == 1 else texts


def _biases(texts: list[str]) -> list[tuple[int, float]]:
    def pair(text: str) -> tuple[int, float]:
        token, _, bias = text.partition("=")
        try:
            return int(token), float(bias)
        except ValueError:
            raise RequestError(f"--logit-bias must be a token id and a bias, such as 198=-100, not {text!r}.") from None

    return [pair(text) for text in texts]


def _parsed(name: str, kind: Any, metavar: str, parse: Callable[[Any], Any], help: str) -> tuple[str, ParsedFlag]:
    return name, ParsedFlag(flag(name, kind, None, help, metavar), parse)


PARSED_FLAGS = dict(
    [
        _parsed("json_schema", str, "FILE", _schema, "Answer in JSON that fits this schema: a file, or its text."),
        _parsed("grammar", str, "FILE", _grammar, "Answer in the language of this Lark grammar."),
        _parsed("choices", list[str], "A,B", _choices, "Answer with one of these. A single value is split at commas."),
        _parsed("logit_bias", list[str], "ID=BIAS", _biases, "Add this, from -100 to 100, to a token's logit."),
    ]
)
