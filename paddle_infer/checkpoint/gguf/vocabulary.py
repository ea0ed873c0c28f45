"""What a GGUF file's metadata says about its tokens, checked, and with llama.cpp's defaults filled in."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from gguf import TokenType

from paddle_infer.checkpoint.settings import Settings
from paddle_infer.errors import CheckpointError

_PREFIX = "tokenizer.ggml."
_NO_VOCABULARY = (None, "none", "no_vocab")
_UNSUPPORTED = ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents")
_LONGEST_PIECE = 1024  # Finding a piece's merges takes the square of its length.
_NOT_UTF8 = re.compile("[\udc80-\udcff]")

# By Transformers' name for each. The misspelling is the format's.
_ID_KEYS = {role: f"{role}_token_id" for role in ("bos", "eos", "eot", "eom", "cls", "mask")} | {
    "unk": "unknown_token_id",
    "pad": "padding_token_id",
    "sep": "seperator_token_id",
}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
_NO_ID = (-1, 2**32 - 1)
_ENDS = ("eos", "eot", "eom")
# A file has one EOS id where the checkpoint had several, so llama.cpp knows the others by their text.
_END_TOKENS = frozenset(
    (
        *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"),
        *("<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<EOT>"),
        *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    )
)
_ENDS_IF_CONTROL = ("</s>", "<eos>")  # Qwen and Gemma have the first as a tag of HTML.
_BRACKETED = re.compile(r"<.+>|\[.+\]")


@dataclass(frozen=True)
class Splitting:
    """How byte-level BPE cuts a text into words, which a file only names."""

    words: str
    whole_words: bool = False  # A word that is a token is taken as it is, without merging.
    add_bos: bool = False


_SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "phi-2"), Splitting("gpt2")),
    "smollm": Splitting("smollm"),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), Splitting("llama3", whole_words=True, add_bos=True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Splitting("llama3")),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting("qwen2")),
    "gpt-4o": Splitting("gpt4o"),
    **dict.fromkeys(("tekken", "pixtral"), Splitting("tekken", whole_words=True, add_bos=True)),
}
# For files from before there was a key for it, where the architecture leaves no doubt.
_USUAL_SPLITTINGS = {"gpt2": "gpt-2", "phi2": "phi-2", "qwen2": "qwen2"}


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: list[int]
    splitting: Splitting | None  # None for SentencePiece.
    scores: list[float]  # SentencePiece's only.
    merges: list[str]  # Byte-level BPE's only.
    ids: dict[str, int]  # By role, such as `eos`.
    stop_ids: list[int]
    add_bos: bool
    add_eos: bool
    add_space_prefix: bool


def special_ids(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """As a config has them. `eos_token_id` lists every token that ends an answer."""
    if vocabulary := read_vocabulary(metadata):
        ids, stop_ids = vocabulary.ids, vocabulary.stop_ids
    else:
        ids = _named_ids(metadata, size=_NO_ID[1])
        stop_ids = _named_ends(ids)
    named = {f"{role}_token_id": ids[role] for role in ("bos", "pad") if role in ids}
    return named | {"eos_token_id": stop_ids} if stop_ids else named


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary | None:
    """None if the file has none."""
    if metadata.get(_PREFIX + "model") in _NO_VOCABULARY:
        return None
    own = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    settings = Settings(own, f"The GGUF file's {_PREFIX}")
    byte_level = settings.choice("model", None, {"gpt2": True, "llama": False})
    settings.forbid(*_UNSUPPORTED)
    splitting = _splitting(settings, metadata.get("general.architecture")) if byte_level else None
    tokens = _tokens(own, byte_level)
    defaults = {} if byte_level else {role: index for role, index in _SENTENCEPIECE_IDS.items() if index < len(tokens)}
    ids = defaults | _named_ids(metadata, len(tokens))
    types = _types(own, tokens, ids)
    ends = (
        index
        for index, token in enumerate(tokens)
        if token in _END_TOKENS or (token in _ENDS_IF_CONTROL and types[index] == TokenType.CONTROL)
    )
    add_bos = settings.flag("add_bos_token", splitting.add_bos if splitting else True)
    add_eos = settings.flag("add_eos_token", False)
    for role, added in (("bos", add_bos), ("eos", add_eos)):
        if added and role not in ids:
            refuse(_ID_KEYS[role], "is missing, though that token is to be added to each text")
    return Vocabulary(
        tokens=tokens,
        types=types,
        splitting=splitting,
        scores=[] if byte_level else _scores(own, len(tokens)),
        merges=_texts(own, "merges") if byte_level else [],
        ids=ids,
        stop_ids=list(dict.fromkeys([*_named_ends(ids), *ends])),
        add_bos=add_bos,
        add_eos=add_eos,
        add_space_prefix=not byte_level and settings.flag("add_space_prefix", True),
    )


def refuse(key: str, fault: str) -> NoReturn:
    raise CheckpointError(f"The GGUF file's {_PREFIX}{key} {fault}. Download it again, or convert the model again.")


def _splitting(settings: Settings, architecture: object) -> Splitting:
    if settings.values.get("pre", "default") != "default":
        return settings.choice("pre", None, _SPLITTINGS)
    if not isinstance(architecture, str) or architecture not in _USUAL_SPLITTINGS:
        raise CheckpointError(
            f"The GGUF file does not say how its tokenizer splits a text into words ({_PREFIX}pre). "
            "Use a file that a newer llama.cpp converted."
        )
    return _SPLITTINGS[_USUAL_SPLITTINGS[architecture]]


def _list(own: Mapping[str, Any], key: str, kinds: tuple[type, ...], what: str, size: int | None = None) -> list[Any]:
    values = own.get(key)
    if values is None:
        refuse(key, "is missing")
    if not isinstance(values, list) or not set(map(type, values)).issubset(kinds):
        refuse(key, f"is not a list of {what}")
    if size is not None and len(values) < size:
        refuse(key, f"has {len(values):,} entries for {size:,} tokens")
    return values[:size]


def _texts(own: Mapping[str, Any], key: str) -> list[str]:
    texts = _list(own, key, (str,), "strings")
    if _NOT_UTF8.search("".join(texts)):
        refuse(key, f"is not UTF-8 at index {next(n for n, text in enumerate(texts) if _NOT_UTF8.search(text))}")
    return texts


def _tokens(own: Mapping[str, Any], byte_level: bool) -> list[str]:
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(_texts(own, "tokens"))]
    if not tokens:
        refuse("tokens", "is empty")
    if len(set(tokens)) < len(tokens):
        refuse("tokens", f"has {Counter(tokens).most_common(1)[0][0][:80]!r} more than once")
    if not byte_level and max(map(len, tokens)) > _LONGEST_PIECE:
        refuse("tokens", f"has a token of over {_LONGEST_PIECE:,} characters")
    return tokens


def _types(own: Mapping[str, Any], tokens: list[str], ids: Mapping[str, int]) -> list[int]:
    """Early converters left some control tokens unmarked, and a chat template spells them out."""
    types: list[int] = [TokenType.NORMAL] * len(tokens)
    if "token_type" in own:
        types = _list(own, "token_type", (int,), "integers", len(tokens))
    if unknown := set(types).difference(TokenType):
        refuse("token_type", f"has the unknown type {min(unknown)}")
    framing = (tokens[ids[role]] for role in ("bos", *_ENDS) if role in ids)
    controls = _END_TOKENS.union(filter(_BRACKETED.fullmatch, framing))
    return [TokenType.CONTROL if token in controls else kind for token, kind in zip(tokens, types, strict=True)]


def _scores(own: Mapping[str, Any], size: int) -> list[float]:
    scores = _list(own, "scores", (float, int), "numbers", size) if "scores" in own else [0.0] * size
    if any(map(math.isnan, scores)):
        refuse("scores", "has a value that is not a number")
    return scores


def _named_ids(metadata: Mapping[str, Any], size: int) -> dict[str, int]:
    """Files often name a padding token or the like that they lack, which does no harm."""
    ids = {}
    for role, key in _ID_KEYS.items():
        index = metadata.get(_PREFIX + key, _NO_ID[0])
        if type(index) is not int:
            refuse(key, "is not an integer")
        if 0 <= index < size:
            ids[role] = index
        elif index not in _NO_ID and role in ("bos", *_ENDS):
            refuse(key, f"is {index}, which is no token's id")
    return ids


def _named_ends(ids: Mapping[str, int]) -> list[int]:
    return list(dict.fromkeys(ids[role] for role in _ENDS if role in ids))
