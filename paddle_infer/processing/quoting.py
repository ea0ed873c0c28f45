"""Keeps text that spells a control token from becoming that token.

Such text is quoted with a mark inside the spelling. Marks travel with it through templates and prompt formats.
"""

import itertools
import re
import secrets
from collections.abc import Collection, Iterable

import tokenizers

MARK = "\ud800"  # Half a character, which no valid text has.
_SECRET = secrets.token_hex(8)  # No text can spell an alias.


def quote(text: str, tokens: Iterable[str]) -> str:
    for token in tokens:
        text = text.replace(token, token[0] + MARK + token[1:])
    return text


def quote_spans(text: str, spans: Collection[tuple[int, int]], tokens: Iterable[str]) -> str:
    """Quotes each spelling of one of `tokens` that has any of its characters in one of the spans."""
    spellings = (found.span() for token in tokens for found in re.finditer(re.escape(token), text))
    marks = {start + 1 for start, end in spellings if any(max(start, low) < min(end, high) for low, high in spans)}
    return MARK.join(text[start:end] for start, end in itertools.pairwise([0, *sorted(marks), len(text)]))


def quote_edges(text: str, tokens: Collection[str]) -> str:
    """Marks each sign that could open or close one of `tokens`, in case the rest is joined to it later."""
    for sign in {token[0] for token in tokens}:
        text = text.replace(sign, sign + MARK) if _is_sign(sign) else text
    for sign in {token[-1] for token in tokens}:
        text = text.replace(sign, MARK + sign) if _is_sign(sign) else text
    return text


def _is_sign(character: str) -> bool:
    return not (character.isalnum() or character.isspace())


def unquote(text: str) -> str:
    return text.replace(MARK, "")


def only_within(text: str, tokens: Iterable[str]) -> str:
    """Drops the marks that are not inside a spelling of one of `tokens`."""
    plain, marks = _split(text)
    spans = (range(at.start() + 1, at.end()) for token in tokens for at in re.finditer(re.escape(token), plain))
    kept = sorted({mark for span in spans for mark in marks.intersection(span)})
    return MARK.join(plain[start:end] for start, end in itertools.pairwise([0, *kept, len(plain)]))


def _split(text: str) -> tuple[str, set[int]]:
    """The text without marks, and where in it they were."""
    pieces = text.split(MARK)
    return "".join(pieces), set(itertools.accumulate(map(len, pieces[:-1])))


def with_aliases(text: str, encoding: tokenizers.Encoding, added: dict[int, tokenizers.AddedToken]) -> str | None:
    """The text for an `AliasTokenizer`, or None if `encoding`, which is of the unquoted text, is right as it is."""
    plain, marks = _split(text)
    pieces, done, misread = [], 0, False
    for token, (start, end), framing in zip(encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True):
        if framing or token not in added:
            continue
        content = added[token].content
        # The offsets may take in the whitespace around a token, or leave out its own.
        slack = len(content) - len(content.strip())
        start = plain.find(content, max(done, start - slack), end + slack)
        if start < 0:  # The normalizer made it of other characters.
            misread |= added[token].special
        elif marks.intersection(range(start + 1, start + len(content))):
            misread = True
        elif not _is_blank(content):
            pieces += [plain[done:start], _alias(token)]
            done = start + len(content)
    return "".join(pieces) + plain[done:] if misread else None


def _is_blank(content: str) -> bool:
    """Some tokenizers add runs of spaces or of word markers, which are text and need no alias."""
    return not content.replace("\u2581", " ").strip()


def _alias(token: int) -> str:
    return f"<{_SECRET}{token}>"


class AliasTokenizer:
    """Shares a tokenizer's model, but knows its added tokens by aliases, so that their own spelling is text."""

    def __init__(self, original: tokenizers.Tokenizer) -> None:
        self.model = tokenizers.Tokenizer(original.model)
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(original, step) is not None:
                setattr(self.model, step, getattr(original, step))
        self._added = added = original.get_added_tokens_decoder()
        names = {index: token.content if _is_blank(token.content) else _alias(index) for index, token in added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        self.model.add_tokens(
            [tokenizers.AddedToken(names[n], **{flag: getattr(added[n], flag) for flag in flags}) for n in added]
        )
        self._originals = {self.model.token_to_id(name): index for index, name in names.items()}
        self._unknown = getattr(original.model, "unk_token", None)

    def original_ids(self, encoding: tokenizers.Encoding, text: str) -> list[int]:
        """`encoding` is what `model` made of `text`."""
        ids: list[int] = []
        columns = (encoding.ids, encoding.tokens, encoding.offsets, encoding.special_tokens_mask)
        for token, piece, (start, end), framing in zip(*columns, strict=True):
            if framing or token in self._originals:
                ids.append(token if framing else self._originals[token])
            elif self._is_added(token, piece, text[start:end]):
                ids += [each.id for character in piece for each in self.model.model.tokenize(character)]
            else:
                ids.append(token)
        return ids

    def _is_added(self, token: int, piece: str, source: str) -> bool:
        """Whether the model, which may have added tokens among its own words, has made one of text."""
        if token not in self._added or piece != self._added[token].content:
            return False
        return piece in source or (self._added[token].special and piece != self._unknown)
