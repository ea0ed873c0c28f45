"""Compiles a request's constraint for a model, and remembers the most recent ones."""

import functools
import re
from collections.abc import Callable
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from paddle_infer.card import ModelCard
from paddle_infer.errors import RequestError
from paddle_infer.forking import fork_safe_lock
from paddle_infer.generation.grammars.sources import lark_grammar
from paddle_infer.generation.grammars.vocabulary import grammar_tokenizer
from paddle_infer.generation.params import SamplingParams, constraint_names
from paddle_infer.processing.tokenizer import Tokenizer

_CACHED_GRAMMARS = 32  # For each model.
_LONGEST_REASON = 300
# docs/structured-output.md states these, so they do not follow llguidance's defaults.
_LIMITS = LLParserLimits(
    max_grammar_size=500_000,
    initial_lexer_fuel=1_000_000,
    max_lexer_states=250_000,
    step_lexer_fuel=200_000,
    step_max_items=50_000,
    max_items_in_row=2_000,
    verbose_errors=False,
)
# The keywords that llguidance's messages about a schema mean but do not name.
_KEYWORDS = {"range": "minimum or maximum", "regex": "pattern", "Pointer": "$ref", "Resource": "$ref or $schema"}

_Compiler = Callable[[str, str], LLMatcher]
_compilers: WeakKeyDictionary[Tokenizer, dict[tuple[int, tuple[int, ...]], _Compiler]] = WeakKeyDictionary()
_compilers_lock = fork_safe_lock()


def compile_grammar(params: SamplingParams, tokenizer: Tokenizer, card: ModelCard) -> LLMatcher:
    """A new matcher at the start of an answer. Any thread may call this, and others run while it compiles."""
    [name], source = constraint_names(params), lark_grammar(params)
    assert source is not None
    key = (card.vocab_size, tuple(card.eos_token_ids))
    with _compilers_lock:
        compilers = _compilers.setdefault(tokenizer, {})
        if key not in compilers:
            compile_for_model = functools.partial(_compile, grammar_tokenizer(tokenizer, *key))
            compilers[key] = functools.lru_cache(_CACHED_GRAMMARS)(compile_for_model)
    return compilers[key](name, source).deep_copy()


def failure(matcher: LLMatcher) -> RequestError:
    """The error for a matcher that gave up in the middle of an answer."""
    return RequestError(f"The grammar could not be followed further: {_reason(matcher.get_error())}. Simplify it.")


def _compile(tokenizer: LLTokenizer, name: str, source: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(source), log_level=0, limits=_LIMITS)
    if not matcher.is_error():
        matcher.compute_bitmask()  # A grammar that no token can start fails only here.
    if matcher.is_error():
        raise _refusal(name, matcher.get_error())
    return matcher


def _refusal(name: str, error: str) -> RequestError:
    reason = _reason(error)
    if name == "grammar":
        return RequestError(f"grammar cannot be enforced: {reason}. It must be in Lark's syntax, with a rule `start`.")
    # Positions in the Lark that we wrote mean nothing to the user, who cannot set llguidance's options either.
    reason = re.sub(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?|\. Enable 'coerce_one_of'.*", "", reason)
    if name == "json_schema" and (keyword := next((_KEYWORDS[word] for word in _KEYWORDS if word in reason), None)):
        reason = f"in {keyword}, {reason}"
    return RequestError(f"{name} cannot be enforced: {reason}. Change or remove that part.")


def _reason(error: str) -> str:
    """One line, without the excerpt of the grammar that llguidance appends."""
    message = re.split(r"\n +\d+ \| |\n<state>|\n<non-verbose", error)[0]
    line = " ".join(re.sub(r"(?m)^ *\^+$", "", message).split()).rstrip(".")
    half = _LONGEST_REASON // 2
    return line if len(line) <= _LONGEST_REASON else f"{line[:half]} ... {line[-half:]}"
