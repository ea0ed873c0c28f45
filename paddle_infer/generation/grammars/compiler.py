"""Compiles a request's constraint for a model, and remembers the most recent ones."""

import functools
import signal
from weakref import WeakKeyDictionary

from llguidance import LLMatcher

from paddle_infer.card import ModelCard
from paddle_infer.errors import RequestError
from paddle_infer.forking import fork_safe_lock
from paddle_infer.generation.grammars import trial_worker
from paddle_infer.generation.grammars.refusals import reason, refusal
from paddle_infer.generation.grammars.sources import lark_grammar
from paddle_infer.generation.grammars.trial_worker import LIMITS, MEMORY_BYTES, Outline
from paddle_infer.generation.grammars.vocabulary import Vocabulary
from paddle_infer.generation.params import SamplingParams, constraint_names
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.processing.worker_pool import WorkerDied, WorkerPool

_CACHED_GRAMMARS = 32  # For each model.
_CPU_SECONDS = 2.0


class _Compiler:
    """Compiles for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._outline = vocabulary.for_llguidance(), vocabulary.outline()
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def _compile(self, name: str, source: str) -> LLMatcher | str:
        """A refusal is returned, so that it is remembered too."""
        grammar = LLMatcher.grammar_from_lark(source)
        if refused := _trial(name, grammar, self._outline):
            return refused
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # A grammar that no token can start fails only here.
        return refusal(name, matcher.get_error()) if matcher.is_error() else matcher


_compilers: WeakKeyDictionary[Tokenizer, dict[tuple[int, tuple[int, ...]], _Compiler]] = WeakKeyDictionary()
_compilers_lock = fork_safe_lock()
_workers = WorkerPool(trial_worker.__file__)


def compile_grammar(params: SamplingParams, tokenizer: Tokenizer, card: ModelCard, opening: str = "") -> LLMatcher:
    """A new matcher at the start of an answer, which `opening` precedes.

    Any thread may call this, and others run while it compiles.
    """
    [name], source = constraint_names(params), lark_grammar(params)
    key = (card.vocab_size, tuple(card.eos_token_ids))
    with _compilers_lock:
        compilers = _compilers.setdefault(tokenizer, {})
        if key not in compilers:
            compilers[key] = _Compiler(Vocabulary(tokenizer, *key))
    compiled = compilers[key].compile(name, source)
    if opening and not isinstance(compiled, str):  # Only now, so that a refusal cites the user's own lines.
        compiled = compilers[key].compile(name, f'start: "{opening}" answer\nanswer: %lark {{\n{source}\n}}')
    if isinstance(compiled, str):
        raise RequestError(compiled)
    return compiled.deep_copy()


def check_grammar(params: SamplingParams) -> None:
    """Refuses a constraint that no model could follow, before one is loaded."""
    source = lark_grammar(params)
    if source and (refused := _trial(constraint_names(params)[0], LLMatcher.grammar_from_lark(source), None)):
        raise RequestError(refused)


def failure(matcher: LLMatcher) -> RequestError:
    """The error for a matcher that gave up in the middle of an answer."""
    return RequestError(f"The grammar could not be followed further: {reason(matcher.get_error())}. Simplify it.")


def _trial(name: str, grammar: str, outline: Outline | None) -> str | None:
    """Compiles in another process, which a grammar can end without harm. Returns the refusal, if there is one."""
    try:
        error = _workers.ask((grammar, outline, _CPU_SECONDS))
    except WorkerDied as died:
        causes: dict[int, str] = {
            signal.SIGPROF: f"takes more than {_CPU_SECONDS:g} seconds of processor time to compile",
            signal.SIGABRT: f"takes more than {MEMORY_BYTES >> 20:,} MiB of memory to compile",
            **dict.fromkeys((signal.SIGSEGV, signal.SIGBUS), "has too long a chain of rules, properties or $ref"),
        }
        if -died.status not in causes:  # It may have been killed, which says nothing lasting about the grammar.
            raise RequestError(f"{name} could not be compiled: {died}. Try again.") from None
        return f"{name} cannot be enforced: it {causes[-died.status]}. Simplify it."
    return refusal(name, error) if error else None
