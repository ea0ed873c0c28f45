"""The process in which a new grammar is compiled first.

llguidance's own limits miss some grammars: a long chain of references overflows its stack, and nested counts take
gigabytes. This file runs as a script, so it imports nothing of the package.
"""

import contextlib
import functools
import marshal
import os
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# A vocabulary's size, its EOS ids, and the ids and bytes of its special and one-byte tokens.
Outline = tuple[int, tuple[int, ...], tuple[tuple[int, bytes], ...]]

MEMORY_BYTES = 512 << 20
_STACK_BYTES = 1 << 20  # Less than any thread of the engine has, so that what fits here fits there.
# docs/reference/structured-output.md states these, so they do not follow llguidance's defaults.
LIMITS = LLParserLimits(
    max_grammar_size=500_000,
    initial_lexer_fuel=1_000_000,
    max_lexer_states=250_000,
    step_lexer_fuel=200_000,
    step_max_items=50_000,
    max_items_in_row=2_000,
    verbose_errors=False,
)


class ByteVocabulary:
    """What `TokenizerWrapper` reads. It splits a text into single bytes."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], ends: tuple[int, ...]) -> None:
        self.tokens, self.ends, self.eos_token_id = tokens, ends, ends[0]
        self._single_bytes = {spelt[0]: token for token, spelt in enumerate(tokens) if len(spelt) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._single_bytes[byte] for byte in text if byte in self._single_bytes]

    def for_llguidance(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(self), eos_token=list(self.ends))


@functools.lru_cache(maxsize=4)
def _tokenizer(outline: Outline) -> LLTokenizer:
    size, ends, known = outline[0], outline[1], dict(outline[2])
    return ByteVocabulary([known.get(token, b"") for token in range(size)], ends).for_llguidance()


def _error(grammar: str, outline: Outline | None) -> str:
    """Empty if the grammar compiles."""
    if outline is None:
        is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
        return messages[0] if is_error else ""
    matcher = LLMatcher(_tokenizer(outline), grammar, log_level=0, limits=LIMITS)
    if not (error := matcher.get_error()):
        matcher.compute_bitmask()  # Only its cost counts, as the real vocabulary may allow more.
    return error


def main() -> None:
    """Answers each request on stdin, until that is closed."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A server that is told to stop still finishes its requests.
    for fatal in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(fatal, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # The parent reports a crash, in its own words.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux" and not 0 <= soft <= MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, hard))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread, contextlib.suppress(EOFError):
        while True:
            grammar, outline, cpu_seconds = marshal.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # Its signal ends the process.
            error = thread.submit(_error, grammar, outline).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            marshal.dump(error, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
