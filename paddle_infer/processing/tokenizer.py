"""A checkpoint's tokenizer, from whichever files it has."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.files import TOKENIZER_FILES, parse_json, read_bytes
from paddle_infer.processing.paddlenlp_tokenizer import (
    SENTENCEPIECE_FILE,
    from_ranks,
    paddlenlp_class,
    stripping_tokens,
)
from paddle_infer.processing.sentencepiece_model import from_sentencepiece
from paddle_infer.processing.tokenizer_settings import TokenizerSettings

_QUOTE = "\ud800"  # Half a character, which no valid text has.
_LONG_TEXT = 10_000  # Characters, which take a few milliseconds.
_MOST_PADDING = 64  # Of a small vocabulary.


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text is not valid Unicode at character {error.start}. Decode its source as UTF-8."
        ) from None


class Tokenizer:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        settings = TokenizerSettings(files)
        paddlenlp = paddlenlp_class(files, settings)
        # PaddleNLP's goes before the whole text, even one that starts with a space or a special token.
        self._prefix = " " if paddlenlp == "GPTTokenizer" and settings.values.pop("add_prefix_space", False) else ""
        if "tokenizer.json" in files:
            self._model = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode("utf-8-sig"))
            self._model.no_truncation()
            self._model.no_padding()
        elif SENTENCEPIECE_FILE in files:
            self._model = from_sentencepiece(files[SENTENCEPIECE_FILE], settings, piecewise=True)
        elif paddlenlp == "Llama3Tokenizer":
            self._model = from_ranks(files["tokenizer.model"])
        elif "tokenizer.model" in files:
            self._model = from_sentencepiece(files["tokenizer.model"], settings)
        else:
            self._model = _from_vocab_and_merges(files, settings)
        self._add(stripping_tokens(settings) if paddlenlp else settings.added_tokens())
        self.special_tokens = settings.special_tokens()
        self.chat_template = settings.chat_template()
        if "tokenizer.json" not in files:
            self._frame_with_bos_and_eos(settings)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_unicode(text)
        ids: list[int] = self._encoding(self._prefix + text, add_special_tokens).ids
        return ids

    def _encoding(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        if len(text) < _LONG_TEXT:
            return self._model.encode(text, add_special_tokens=add_special_tokens)
        # Only the batch form lets other threads run meanwhile.
        return self._model.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def quote(self, text: str, tokens: Collection[str]) -> str:
        """Marks where `text` spells one of `tokens`, so that `encode_quoted` takes it as ordinary characters."""
        check_unicode(text)
        for token in tokens:
            text = text.replace(token, token[0] + _QUOTE + token[1:])
        return text

    def encode_quoted(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if _QUOTE not in text:
            return self.encode(text, add_special_tokens)
        pieces = (self._prefix + text).split(_QUOTE)
        check_unicode(text := "".join(pieces))
        marks = set(itertools.accumulate(map(len, pieces[:-1])))
        encoding, added = self._encoding(text, add_special_tokens), self._added()
        ids = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in added and marks.intersection(range(start + 1, end)):
                ids += [piece.id for piece in self._model.model.tokenize(added[token].content)]
            else:
                ids.append(token)
        return ids

    def control_tokens(self) -> list[str]:
        return [token.content for token in self._added().values() if token.special]

    def added_id(self, content: str) -> int | None:
        """The id of a token that is matched whole, if there is one that is spelt so."""
        return self._added_ids.get(content)

    def add_tokens(self, contents: Sequence[str], special: bool = False) -> None:
        self._add([tokenizers.AddedToken(content, special=special, normalized=not special) for content in contents])

    def _add(self, tokens: Sequence[tokenizers.AddedToken]) -> None:
        known = {token.content for token in self._added().values()}
        self._model.add_tokens([token for token in tokens if token.content not in known])
        self._added_ids: dict[str, int] = {token.content: index for index, token in self._added().items()}

    def _added(self) -> dict[int, tokenizers.AddedToken]:
        return dict(self._model.get_added_tokens_decoder())

    def encode_continuation(self, text: str) -> list[int]:
        """Without BOS, and without the space that some tokenizers put at the start of a text."""
        # A control character joins with nothing, so what follows it is tokenized as it is within a text.
        anchor = self.encode("\x01", add_special_tokens=False)
        if len(anchor) > 1 and (ids := self.encode("\x01" + text, add_special_tokens=False))[: len(anchor)] == anchor:
            return ids[len(anchor) :]
        return self.encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens, and ids that the embedding has but the tokenizer lacks, give no text."""
        text: str = self._model.decode(token_ids, skip_special_tokens=True)
        return text

    def piece(self, token_id: int) -> str | None:
        """The token as the vocabulary spells it, if it has it."""
        piece: str | None = self._model.id_to_token(token_id)
        return piece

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
        added = {
            role: self.special_tokens[role] for role in ("bos_token", "eos_token") if settings.values.get(f"add_{role}")
        }
        self._model.post_processor = processors.TemplateProcessing(
            single=[part for part in ("bos_token", "$A", "eos_token") if part in added or part == "$A"],
            special_tokens=[
                {"id": role, "ids": [self._model.token_to_id(token)], "tokens": [token]}
                for role, token in added.items()
            ],
        )


def _from_vocab_and_merges(files: Mapping[str, bytes], settings: TokenizerSettings) -> tokenizers.Tokenizer:
    lines = files["merges.txt"].decode("utf-8-sig").splitlines()
    merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    vocab = parse_json(files["vocab.json"], "vocab.json")
    # Any run of whole lines is a valid file. What gives a cut away is the many words that no merge makes.
    unmade = vocab.keys() - {"".join(merge) for merge in merges}
    joinable = sum(any(word[:n] in vocab and word[n:] in vocab for n in range(1, len(word))) for word in unmade)
    if joinable > len(vocab) / 20:
        raise ValueError(f"merges.txt lacks the merges of {joinable} tokens")
    model = tokenizers.Tokenizer(models.BPE(vocab, merges))
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.values.get("add_prefix_space")))
    model.decoder = decoders.ByteLevel()
    settings.set_defaults(**dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"))
    return model


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder has no tokenizer."""
    files = {name: read_bytes(folder / name) for name in TOKENIZER_FILES if (folder / name).exists()}
    if "tokenizer.json" in files:
        superseded = ("vocab.json", "merges.txt", "tokenizer.model", SENTENCEPIECE_FILE)
        files = {name: files[name] for name in files if name not in superseded}
    elif "tokenizer.model" not in files and SENTENCEPIECE_FILE not in files:
        absent = [name for name in ("vocab.json", "merges.txt") if name not in files]
        if len(absent) == 2:
            return None
        if absent:
            raise CheckpointError(f"{folder / absent[0]} is missing. Copy all of the tokenizer's files.")
    try:
        return Tokenizer(files)
    except CheckpointError:
        raise
    except Exception as error:  # The tokenizer libraries raise plain exceptions.
        raise CheckpointError(
            f"The tokenizer in {folder} ({', '.join(files)}) is cut off or damaged: {error}. Download or copy it again."
        ) from None
