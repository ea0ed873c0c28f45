"""A checkpoint's tokenizer, from whichever files it has."""

import contextlib
import copy
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import tokenizers

from paddle_infer.checkpoint.folder import VOCABULARY_FILES, is_export
from paddle_infer.checkpoint.gguf.files import is_gguf
from paddle_infer.errors import CheckpointError, PaddleInferError, RequestError, TooLongError
from paddle_infer.files import NAMED_DEFAULT_FILE, TOKENIZER_FILES, read_bytes
from paddle_infer.preprocessing import IMAGE
from paddle_infer.processing.quoting import AliasTokenizer, unquote, with_aliases
from paddle_infer.processing.template_sources import class_tokens, find_template, named_tokens
from paddle_infer.processing.vocabularies.byte_level import BYTE_OF, from_vocab_and_merges
from paddle_infer.processing.vocabularies.paddlenlp import (
    SENTENCEPIECE_FILE,
    from_ranks,
    paddlenlp_class,
    stripping_tokens,
)
from paddle_infer.processing.vocabularies.sentencepiece import from_sentencepiece
from paddle_infer.processing.vocabularies.settings import TokenizerSettings, frame
from paddle_infer.processing.vocabularies.t5 import T5_FILE, from_unigram, is_t5_vocabulary
from paddle_infer.processing.vocabularies.wordpiece import WORDPIECE_FILE, from_wordpiece

_LONG_TEXT = 10_000  # Characters, which take a few milliseconds.
_MOST_PADDING = 64  # Of a small vocabulary.
_LONGEST_WORD = 256  # Characters that a cut can turn from one token into as many.
_NOT_SPACE = re.compile(r"\S")

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


@contextlib.contextmanager
def _failing_as(kind: type[PaddleInferError], cause: str, remedy: str) -> Iterator[None]:
    """The tokenizer libraries raise plain exceptions, and a panic in Rust is not even one of those."""
    try:
        yield
    except PaddleInferError:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise kind(f"{cause}: {str(error).rstrip('.')}. {remedy}") from None


def _encoding_errors() -> contextlib.AbstractContextManager[None]:
    remedy = "Leave out the characters that it lacks, or check the tokenizer's files."
    return _failing_as(RequestError, "The model's tokenizer cannot encode this text", remedy)


def _encoding(
    model: tokenizers.Tokenizer, text: str, add_special_tokens: bool, offsets: bool = True
) -> tokenizers.Encoding:
    with _encoding_errors():
        if len(text) < _LONG_TEXT:
            return model.encode(text, add_special_tokens=add_special_tokens)
        # Only the batch forms let other threads run meanwhile.
        encode_batch = model.encode_batch if offsets else model.encode_batch_fast
        return encode_batch([text], add_special_tokens=add_special_tokens)[0]


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text is not valid Unicode at character {error.start}. Decode its source as UTF-8."
        ) from None


class Tokenizer:
    def __init__(self, files: Mapping[str, bytes], exported: bool = False) -> None:
        self.files = files
        self.image_token = IMAGE  # As a chat template writes it.
        self.kept: frozenset[int] = frozenset()  # Special tokens that an answer's text always has.
        self._context: int | None = None
        self._split_bytes: dict[int, bytes | None] = {}
        settings = TokenizerSettings(files, exported)
        paddlenlp = paddlenlp_class(files, settings)
        # PaddleNLP's goes before the whole text, even one that starts with a space or a special token.
        self._prefix = " " if paddlenlp == "GPTTokenizer" and settings.values.pop("add_prefix_space", False) else ""
        if "tokenizer.json" in files:
            self._model = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode("utf-8-sig"))
            self._model.no_truncation()
            self._model.no_padding()
            settings.amend(self._model)
        elif SENTENCEPIECE_FILE in files:
            self._model = from_sentencepiece(files, SENTENCEPIECE_FILE, settings)
        elif T5_FILE in files:
            self._model = from_unigram(files[T5_FILE], settings)
        elif WORDPIECE_FILE in files:
            self._model = from_wordpiece(files, settings)
        elif paddlenlp == "Llama3Tokenizer":
            self._model = from_ranks(files["tokenizer.model"])
        elif "tokenizer.model" in files:
            self._model = from_sentencepiece(files, "tokenizer.model", settings)
        else:
            self._model = from_vocab_and_merges(files, settings)
        self._add(stripping_tokens(settings) if paddlenlp else settings.added_tokens())
        named = named_tokens(settings.values)
        defaults = {name: token for name, token in class_tokens(settings.values).items() if token in self._added_ids}
        self.special_tokens = defaults | named
        self.chat_template = find_template(files)
        if "tokenizer.json" not in files and WORDPIECE_FILE not in files:
            self._frame_with_bos_and_eos(settings)

    def within(self, context: int) -> "Tokenizer":
        """The same tokenizer, but it refuses a text that is far over `context` tokens without reading all of it."""
        limited = copy.copy(self)
        limited._context = context
        return limited

    def check_length(self, text: str) -> None:
        """Counts the tokens of ever longer starts of the text. No count of characters can tell that it is too long."""
        if self._context is None:
            return
        most = self._context + self._context // 8 + _LONGEST_WORD  # A cut adds tokens, but only near itself.
        cut, following = most // 2, 0
        while 1.25 * cut < len(text):
            # Whether whitespace is dropped can depend on what follows it, however far on.
            following = word.start() if (word := _NOT_SPACE.search(text, max(cut, following))) else len(text)
            sample = text[:cut] + text[following : following + _LONGEST_WORD]
            tokens = len(_encoding(self._model, sample, False, offsets=False))
            if tokens > most:
                raise TooLongError(
                    f"The text has {len(text)} characters, which make more than {most} tokens, but the model's "
                    f"context holds {self._context}. Shorten it."
                )
            # Aims just past the limit, but not far ahead, as the rest may be unlike the start.
            cut = int(cut * min(max(1.1 * most / max(tokens, 1), 1.5), 4))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = self._checked_encoding(text, add_special_tokens).ids
        return ids

    def encode_batch(self, texts: Sequence[str | tuple[str, str]]) -> list[tokenizers.Encoding]:
        """Texts or pairs, with special tokens and without offsets. The caller checks their lengths and Unicode."""
        if self._prefix:
            texts = [self._prefix + text if isinstance(text, str) else text for text in texts]
        with _encoding_errors():
            encodings: list[tokenizers.Encoding] = self._model.encode_batch_fast(texts)
        return encodings

    def encode_quoted(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """An added token that is quoted is split like the ordinary text around it."""
        encoding = self._checked_encoding(unquote(text), add_special_tokens)
        if (aliased := with_aliases(self._prefix + text, encoding, self.added)) is None:
            ids: list[int] = encoding.ids
            return ids
        with _encoding_errors():
            return self._aliases.original_ids(_encoding(self._aliases.model, aliased, add_special_tokens), aliased)

    def _checked_encoding(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        check_unicode(text)
        self.check_length(text)
        return _encoding(self._model, self._prefix + text, add_special_tokens)

    @functools.cached_property
    def _aliases(self) -> AliasTokenizer:
        return AliasTokenizer(self._model)

    def added_id(self, content: str) -> int | None:
        """The id of a token that is matched whole, if there is one that is spelt so."""
        return self._added_ids.get(content)

    def add_tokens(self, contents: Sequence[str], special: bool = False) -> None:
        self._add([tokenizers.AddedToken(content, special=special, normalized=not special) for content in contents])

    def _add(self, tokens: Sequence[tokenizers.AddedToken]) -> None:
        known = {token.content for token in self._model.get_added_tokens_decoder().values()}
        self._model.add_tokens([token for token in tokens if token.content not in known])
        self.added: dict[int, tokenizers.AddedToken] = self._model.get_added_tokens_decoder()
        self._added_ids: dict[str, int] = {token.content: index for index, token in self.added.items()}
        self.specials: dict[int, str] = {index: token.content for index, token in self.added.items() if token.special}

    def encode_continuation(self, text: str) -> list[int]:
        """Without BOS, and without the space that some tokenizers put at the start of a text."""
        # A control character joins with nothing, so what follows it is tokenized as it is within a text.
        try:
            anchor = self.encode("\x01", add_special_tokens=False)
        except RequestError:  # It has no token for that.
            anchor = []
        check_unicode(text)
        if len(anchor) > 1 and (ids := self.encode("\x01" + text, add_special_tokens=False))[: len(anchor)] == anchor:
            return ids[len(anchor) :]
        return self.encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens, and ids that the embedding has but the tokenizer lacks, give no text."""
        text: str = self._model.decode(token_ids, skip_special_tokens=True)
        return text

    def to_json(self) -> str | None:
        """A tokenizer.json that encodes as this does with no other file, unless that format cannot say it."""
        return None if self._prefix else str(self._model.to_str())

    def piece(self, token_id: int) -> str | None:
        """The token as the vocabulary spells it, if it has it."""
        piece: str | None = self._model.id_to_token(token_id)
        return piece

    def gives_text(self, token_id: int) -> bool:
        return token_id not in self.specials and self.piece(token_id) is not None

    def is_byte_token(self, token_id: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self.piece(token_id) or ""))

    def split_bytes(self, token_id: int) -> bytes | None:
        """The bytes of a token that holds a part of a character. None for one that is text by itself."""
        if token_id not in self._split_bytes:
            piece, spelt = self.piece(token_id) or "", None
            if "\ufffd" in self.decode([token_id]):
                if byte := _BYTE_TOKEN.fullmatch(piece):
                    spelt = bytes.fromhex(byte[1])
                elif all(letter in BYTE_OF for letter in piece):
                    spelt = bytes(BYTE_OF[letter] for letter in piece)
            self._split_bytes[token_id] = spelt
        return self._split_bytes[token_id]

    @functools.cached_property
    def some_word(self) -> tuple[int, ...]:
        """A token behind which another is decoded as it is within a text."""
        words = (token for token in range(self._model.get_vocab_size()) if self.decode([token]).isalnum())
        return tuple(itertools.islice(words, 1))

    @functools.cached_property
    def opening(self) -> str:
        """The space that it puts before a text and drops in decoding, as SentencePiece does, or else nothing."""
        word = self.decode(self.some_word)
        ids = self.encode(word, add_special_tokens=False)
        return " " if self.decode(ids) == word and self.decode([*self.some_word, *ids]) == f"{word} {word}" else ""

    def shortfall(self, vocab_size: int) -> str | None:
        """What to tell the user, if the model's vocabulary is larger than any padding explains."""
        size = self._model.get_vocab_size()
        if vocab_size - size <= max(_MOST_PADDING, vocab_size // 4):
            return None
        return (
            f"The tokenizer has {size} tokens, but the model's vocabulary has {vocab_size}, so it is likely to be "
            "another model's, and the other ids give no text. Copy the model's own tokenizer files into its folder."
        )

    def _frame_with_bos_and_eos(self, settings: TokenizerSettings) -> None:
        roles = (role for role in ("bos_token", "eos_token") if settings.values.get(f"add_{role}"))
        added = {role: self.special_tokens[role] for role in roles}
        self._model.post_processor = frame(
            {role: (each, self._model.token_to_id(each)) for role, each in added.items()}
        )


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder, or the GGUF file, has no tokenizer."""
    if is_gguf(folder):
        return _load_from_gguf(folder)
    files = {name: read_bytes(folder / name) for name in TOKENIZER_FILES if (folder / name).exists()}
    if (folder / NAMED_DEFAULT_FILE).exists():  # It takes that file's place, in an export too.
        files["chat_template.jinja"] = read_bytes(folder / NAMED_DEFAULT_FILE)
    if any(name in files for name in VOCABULARY_FILES if name != T5_FILE) or not is_t5_vocabulary(files):
        files.pop(T5_FILE, None)
    if any(name in files for name in VOCABULARY_FILES if name != WORDPIECE_FILE):
        files.pop(WORDPIECE_FILE, None)
    if "tokenizer.json" in files:
        superseded = ("vocab.json", "merges.txt", "tokenizer.model", SENTENCEPIECE_FILE)
        files = {name: files[name] for name in files if name not in superseded}
    elif files.keys().isdisjoint(("tokenizer.model", SENTENCEPIECE_FILE, T5_FILE, WORDPIECE_FILE)):
        absent = [name for name in ("vocab.json", "merges.txt") if name not in files]
        if len(absent) == 2:
            return None
        if absent:
            raise CheckpointError(f"{folder / absent[0]} is missing. Copy all of the tokenizer's files.")
    cause = f"The tokenizer in {folder} ({', '.join(files)}) is cut off or damaged"
    with _failing_as(CheckpointError, cause, "Download or copy it again."):
        return Tokenizer(files, is_export(folder))


def _load_from_gguf(file: Path) -> Tokenizer | None:
    from paddle_infer.processing.vocabularies.gguf import tokenizer_files  # The gguf package is slow to import.

    files = tokenizer_files(file)
    with _failing_as(CheckpointError, f"The tokenizer in {file} is damaged", "Download or copy it again."):
        return Tokenizer(files) if files else None
