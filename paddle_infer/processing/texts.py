"""Tokenises what an embedder or a reranker reads: texts, or pairs of a query and a document."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

from tokenizers import Encoding, normalizers

from paddle_infer.batch import ModelInputs
from paddle_infer.card import ModelCard
from paddle_infer.errors import RequestError, TooLongError, some_of
from paddle_infer.processing.prompt import PromptEncoder
from paddle_infer.processing.tokenizer import check_unicode
from paddle_infer.processing.vocabularies.settings import TokenizerSettings
from paddle_infer.validation import check_flag

_BATCH = 128  # Texts in one call to the tokenizer, which spreads them over its threads.
_SPARE_TOKENS = 256  # Cutting a text changes its tokens only this near the cut.
_CHARACTERS_A_TOKEN = 8  # More than prose has, so that a text which fits is seldom tokenised twice.


@dataclass(slots=True)
class EncodedText:
    token_ids: list[int]
    inputs: ModelInputs
    truncated: bool


class TextEncoder:
    """Reads texts as sentence-transformers does, but cuts one only if `truncate` says so. It serves one call."""

    def __init__(
        self,
        card: ModelCard,
        prompts: PromptEncoder,
        job: str,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> None:
        card.check_job(job)
        check_flag("truncate", truncate)
        self._card, self._prompts, self._limit = card, prompts, card.context_length
        self._truncate = truncate
        kind = card.embedding or card.reranker
        self._lower_case = normalizers.Lowercase() if kind and kind.lower_case else None
        self._prompt_was_chosen = bool(prompt or prompt_name)
        self._prompt = _choose_prompt(card, prompt, prompt_name)
        self._cuts_start: bool | None = None
        self._pooling_start = 0
        if self._prompt and card.embedding and not card.embedding.include_prompt:
            tokenizer = prompts.tokenizer("a prompt")
            ids = tokenizer.encode_batch([self._readable(self._prompt)])[0].ids
            self._pooling_start = len(ids) - bool(ids and ids[-1] in tokenizer.specials)

    def encode(self, texts: Iterable[object]) -> Iterator[EncodedText | RequestError]:
        """Lazily, for each text or list of token ids, or for each of a reranker's pairs: its tokens, or its error."""
        remaining = iter(texts)
        while batch := [self._read(text) for text in islice(remaining, _BATCH)]:
            encodings = iter(self._tokenize([entry for entry in batch if isinstance(entry, str | tuple)]))
            for entry in batch:
                yield entry if isinstance(entry, EncodedText | RequestError) else self._fit(next(encodings))

    def _read(self, given: object) -> str | tuple[str, str] | EncodedText | RequestError:
        try:
            if self._card.reranker:
                return self._read_pair(given)
            return self._readable(self._prompt + given) if isinstance(given, str) else self._read_ids(given)
        except RequestError as error:
            return error

    def _read_pair(self, pair: object) -> tuple[str, str]:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise RequestError("Expected a pair of strings: a query and a document.")
        for name, text in zip(("query", "document"), pair, strict=True):
            if not isinstance(text, str):
                raise RequestError(f"The {name} must be a string, not {type(text).__name__}.")
        return self._readable(pair[0]), self._readable(pair[1])

    def _read_ids(self, given: object) -> EncodedText:
        """They are the model's whole input, so nothing is added to them, and nothing says where they could be cut."""
        ids = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(ids, list | tuple | range):
            raise RequestError(f"Expected a string or a list of token ids, not {type(given).__name__}.")
        if self._prompt_was_chosen:
            raise RequestError("A prompt cannot go before token ids. Give texts, or put its tokens among the ids.")
        if len(ids) > self._limit:
            raise TooLongError(
                f"There are {len(ids)} token ids, but the model takes {self._limit}. Give fewer, or give the text "
                "itself and set `truncate`."
            )
        return self._encoded(self._prompts.checked_ids(ids), 0, 0, False)

    def _readable(self, text: str) -> str:
        """Of a text that is far over the limit, only enough to be sure of the tokens that fit."""
        enough = self._limit + _SPARE_TOKENS
        characters = enough * _CHARACTERS_A_TOKEN
        while characters < len(text):
            part = self._normalized(text[-characters:] if self._keeps_end() else text[:characters])
            if len(self._prompts.tokenizer("a text").encode_batch([part])[0]) > enough:
                if not self._truncate:
                    raise self._too_long(f"more than {enough}")
                return part
            characters *= 4
        return self._normalized(text)

    def _normalized(self, text: str) -> str:
        check_unicode(text)
        return self._lower_case.normalize_str(text) if self._lower_case else text

    def _keeps_end(self) -> bool:
        if self._cuts_start is None:
            files = self._prompts.tokenizer("a text").files
            self._cuts_start = TokenizerSettings(files, exported=True).values.get("truncation_side") == "left"
        return self._cuts_start

    def _tokenize(self, texts: Sequence[str | tuple[str, str]]) -> Sequence[Encoding | RequestError]:
        try:
            return self._prompts.tokenizer("a text").encode_batch(texts) if texts else []
        except RequestError as error:  # It does not say which text it was.
            return [error] if len(texts) == 1 else [self._tokenize([text])[0] for text in texts]

    def _fit(self, encoding: Encoding | RequestError) -> EncodedText | RequestError:
        if isinstance(encoding, RequestError):
            return encoding
        ids, types = encoding.ids, encoding.type_ids if self._card.reranker else []
        if truncated := len(ids) > self._limit:
            if not self._truncate:
                return self._too_long(str(len(ids)))
            kept = _kept_positions(encoding.sequence_ids, self._limit, self._keeps_end())
            ids, types = [ids[index] for index in kept], types and [types[index] for index in kept]
        try:
            if ids and max(ids) >= self._card.vocab_size:
                self._prompts.checked_ids(ids)
            return self._encoded(ids, types.index(1) if 1 in types else 0, self._pooling_start, truncated)
        except RequestError as error:
            return error

    def _encoded(self, ids: list[int], second_start: int, pooling_start: int, truncated: bool) -> EncodedText:
        if not ids:
            raise RequestError("The text is empty. Give some text, or at least one token id.")
        prefix_length = len(ids) if self._card.bidirectional else 0
        inputs = ModelInputs(prefix_length=prefix_length, second_start=second_start, pooling_start=pooling_start)
        return EncodedText(ids, inputs, truncated)

    def _too_long(self, tokens: str) -> TooLongError:
        subject = "The query with the document" if self._card.reranker else "The text"
        return TooLongError(
            f"{subject} has {tokens} tokens, but the model takes {self._limit}. "
            "Shorten it, or set `truncate` to cut it."
        )


def _choose_prompt(card: ModelCard, prompt: object, name: object) -> str:
    if prompt is not None:
        if name is not None:
            raise RequestError("Give either prompt or prompt_name, not both.")
        if not isinstance(prompt, str):
            raise RequestError(f"prompt must be a string, not {type(prompt).__name__}.")
        check_unicode(prompt)
        return prompt
    if card.embedding is None or (name := card.embedding.default_prompt if name is None else name) is None:
        return ""
    named = {each.name: each.text for each in card.embedding.prompts}
    if not isinstance(name, str) or name not in named:
        known = f"Its prompts are {some_of(list(named), 12)}" if named else "It has none"
        raise RequestError(f"The model has no prompt named {name!r}. {known}; `prompt` takes any text.")
    return named[name]


def _kept_positions(owners: Sequence[int | None], limit: int, keep_end: bool) -> list[int]:
    """Cuts the longer text of a pair first. `owners` has each token's text, or None for the tokenizer's own."""
    room, lengths = max(0, limit - owners.count(None)), [owners.count(0), owners.count(1)]
    shorter = int(lengths[0] > lengths[1])
    lengths[shorter] = min(lengths[shorter], room // 2)
    lengths[1 - shorter] = room - lengths[shorter]
    kept: list[int] = []
    for owner, run in groupby(range(len(owners)), owners.__getitem__):
        positions = list(run)
        count = len(positions) if owner is None else min(lengths[owner], len(positions))
        kept += positions[len(positions) - count :] if keep_end else positions[:count]
    return kept
