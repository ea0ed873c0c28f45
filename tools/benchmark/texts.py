"""Real texts of mixed lengths: the language reference that comes with Python, so nothing is downloaded."""

import itertools
import random
import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

EMBEDDED_TEXTS = 400
# No engine has to truncate, so all do the same work.
MOST_EMBEDDED_TOKENS = 256
PASSAGES = 32
PASSAGE_TOKENS = (64, 512, 128, 256, 96, 384, 192, 160)  # the most that each may have, in turn


def load_tokenizer(folder: Path | str) -> Tokenizer:
    """Without the padding and truncation that its file may ask for."""
    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def paragraphs() -> list[str]:
    """In the reference's order, each once, with no headings, tables or code."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    return list(dict.fromkeys(" ".join(each.split()) for each in blocks if re.fullmatch(r"(?s)[A-Z].*[.:]\s*", each)))


def split_paragraphs(tokenizer: Tokenizer) -> tuple[list[str], list[str]]:
    """Those to embed, in no order, and the others, on which a peer may calibrate."""
    texts = [text for text in paragraphs() if len(tokenizer.encode(text)) <= MOST_EMBEDDED_TOKENS]
    random.Random(0).shuffle(texts)
    return texts[:EMBEDDED_TEXTS], texts[EMBEDDED_TEXTS:]


def summary_prompts(tokenizer: Tokenizer) -> list[list[int]]:
    """Each asks for a summary of a run of whole sentences."""
    sentences = (sentence for text in paragraphs() for sentence in re.split(r"(?<=\.) (?=[A-Z])", text))
    limits = itertools.islice(itertools.cycle(PASSAGE_TOKENS), PASSAGES)
    return [_fill_prompt(tokenizer, sentences, limit) for limit in limits]


def _fill_prompt(tokenizer: Tokenizer, sentences: Iterator[str], most_tokens: int) -> list[int]:
    text = opening = "summarize:"
    for sentence in sentences:
        if len(tokenizer.encode(longer := f"{text} {sentence}")) <= most_tokens:
            text = longer
        elif text != opening:
            break
    return tokenizer.encode(text).ids
