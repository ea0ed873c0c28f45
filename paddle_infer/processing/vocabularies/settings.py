"""What a checkpoint's side files say about its tokenizer."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers, processors

from paddle_infer.checkpoint.settings import Settings, ignored_if
from paddle_infer.files import parse_json

SPACE = "\u2581"  # As SentencePiece spells it.

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_UNSUPPORTED = (
    "fast_tokenizer_files",
    "split_special_tokens",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
)


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _added_token(token: Any, special: bool) -> AddedToken:
    """`special` makes it so, whatever its own flags say."""
    flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token} if isinstance(token, dict) else {}
    return AddedToken(_content(token), **flags | ({"special": True} if special else {}))


def _adds_a_space(model: Tokenizer) -> bool:
    return "".join(model.encode("a", add_special_tokens=False).tokens).startswith(SPACE)


def piece_decoder(spaced: bool) -> decoders.Decoder:
    """For SentencePiece's pieces."""
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if spaced else steps)


def t5_pre_tokenizer() -> pre_tokenizers.PreTokenizer:
    """Drops whitespace, as SentencePiece does, and then starts each word with a space."""
    return pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE)])


def frame(added: Mapping[str, tuple[str, int]]) -> processors.PostProcessor:
    """Puts `bos_token` before a text and `eos_token` after it, if `added` has their spelling and id."""
    return processors.TemplateProcessing(
        single=[part for part in ("bos_token", "$A", "eos_token") if part in added or part == "$A"],
        special_tokens=[{"id": role, "ids": [index], "tokens": [token]} for role, (token, index) in added.items()],
    )


class TokenizerSettings:
    def __init__(self, files: Mapping[str, bytes], exported: bool = False) -> None:
        def read(name: str) -> dict[str, Any]:
            return parse_json(files[name], name) if name in files else {}

        self.values = read("tokenizer_config.json")
        with ignored_if(exported):
            Settings(self.values, "tokenizer_config.json: ").forbid(*_UNSUPPORTED)
        if "added_tokens_decoder" not in self.values:
            self._merge(read("special_tokens_map.json"))
        self._legacy_added_tokens = read("added_tokens.json")
        self.tokenizer_class = str(self.values.get("tokenizer_class")).removesuffix("Fast")

    def _merge(self, special_tokens: dict[str, Any]) -> None:
        """They replace the config's, except that `extra_special_tokens` add up."""
        key = "extra_special_tokens"
        earlier, later = self.values.get(key) or self.values.get("additional_special_tokens"), special_tokens.get(key)
        self.values |= special_tokens
        if isinstance(earlier, list) and isinstance(later, list):
            self.values[key] = earlier + later

    def set_defaults(self, **defaults: Any) -> None:
        self.values = defaults | self.values

    def special_tokens(self) -> dict[str, str]:
        """By role, such as `eos_token`."""
        return {role: _content(self.values[role]) for role in _ROLES if _content(self.values.get(role))}

    def declared_specials(self) -> list[Any]:
        """Each is a string, or an object with its `content` and flags. New ones take their ids in this order."""
        named = {name: self.values.get(name) for name in (*_ROLES, *self.values) if name.endswith("_token")}
        extra = self.values.get("extra_special_tokens")
        for own in (self.values.get("model_specific_special_tokens"), extra):
            named |= own if isinstance(own, dict) else {}
        listed = extra if extra and isinstance(extra, list) else self.values.get("additional_special_tokens") or []
        return [token for token in (*named.values(), *listed) if _content(token) and isinstance(_content(token), str)]

    def added_tokens(self, paddlenlp: bool = False) -> list[AddedToken]:
        """The tokens that are matched whole, before the model splits the text; in the order of their ids.

        Only PaddleNLP reads added_tokens.json even where tokenizer_config.json lists the tokens.
        """
        specials = {_content(token): token for token in reversed(self.declared_specials())}
        ids = dict(self._legacy_added_tokens) if paddlenlp or "added_tokens_decoder" not in self.values else {}
        tokens = {content: AddedToken(content, special=content in specials) for content in ids}
        for token_id, token in self._described_tokens().items():
            tokens[token.content], ids[token.content] = token, token_id
        unlisted = [content for content in dict.fromkeys(map(_content, self.declared_specials())) if content not in ids]
        listed = [tokens[content] for content in sorted(ids, key=ids.__getitem__)]
        return listed + [_added_token(specials[content], special=True) for content in unlisted]

    def amend(self, model: Tokenizer) -> None:
        """Where tokenizer_config.json contradicts the tokenizer.json that `model` was read from, it wins."""
        described = {token.content: token for token in self._described_tokens().values()}
        roles = set(self.special_tokens().values())
        known = list(model.get_added_tokens_decoder().values())
        wanted = [described.get(token.content, token) for token in known]
        model.add_tokens([new for new, old in zip(wanted, known, strict=True) if repr(new) != repr(old)])
        model.add_special_tokens([token for token in wanted if token.content in roles and not token.special])
        spaced, kind = self.values.get("add_prefix_space"), self.tokenizer_class
        if kind == "T5Tokenizer" and isinstance(model.pre_tokenizer, pre_tokenizers.Metaspace):
            # Flan-T5's file would make a token of a trailing space, which the model has never seen there.
            model.pre_tokenizer = t5_pre_tokenizer()
        if not isinstance(spaced, bool):
            return
        if kind in ("GPT2Tokenizer", "CodeGenTokenizer") and isinstance(model.pre_tokenizer, pre_tokenizers.ByteLevel):
            model.pre_tokenizer.add_prefix_space = spaced
        elif kind == "LlamaTokenizer" and model.token_to_id(SPACE) is not None and _adds_a_space(model) != spaced:
            model.normalizer = None
            model.pre_tokenizer, model.decoder = self.metaspace(spaced), piece_decoder(spaced)

    def metaspace(self, spaced: bool) -> pre_tokenizers.Metaspace:
        """`spaced` puts a space before the text. The legacy way also puts one after each added token."""
        scheme = ("always" if self.values.get("legacy") else "first") if spaced else "never"
        return pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)

    def _described_tokens(self) -> dict[int, AddedToken]:
        roles = set(self.special_tokens().values())
        return {
            int(token_id): _added_token(token, special=token["content"] in roles)
            for token_id, token in self.values.get("added_tokens_decoder", {}).items()
        }
