"""Writes each kind of constraint as a Lark grammar, so that one can be nested in another."""

import json

from llguidance import regex_to_lark

from paddle_infer.generation.grammars.patterns import narrowed_pattern
from paddle_infer.generation.grammars.schemas import enforceable_schema
from paddle_infer.generation.params import SamplingParams


def lark_grammar(params: SamplingParams) -> str | None:
    """None if the answer is unconstrained."""
    if params.json_schema is not None:
        return f"start: %json {enforceable_schema(params.json_schema)}"
    if params.regex is not None:
        return f"start: /{regex_to_lark(narrowed_pattern(params.regex), 'd')}/"
    if params.choices is not None:
        # As one terminal, because the parser's limit on alternatives does not bind the lexer.
        return f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, params.choices))}"
    return params.grammar


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
