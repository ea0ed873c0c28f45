"""What a checkpoint's side files say about its tokenizer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenizers import AddedToken

from paddle_infer.files import parse_json

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


class TurnTemplates(NamedTuple):
    """PaddleNLP's chat template, which has a part for the opening, for each past exchange and for the last question."""

    system: str | None
    conversation: list[str] | None
    query: str | None


class TokenizerSettings:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        def read(name: str) -> dict[str, Any]:
            return parse_json(files[name], name) if name in files else {}

        self.values = read("tokenizer_config.json")
        if "added_tokens_decoder" not in self.values:
            self.values |= read("special_tokens_map.json")
        self._legacy_added_tokens = read("added_tokens.json")
        template = read("chat_template.json")
        self._template_file = template.get("chat_template")
        if not self._template_file and any(map(template.get, TurnTemplates._fields)):
            self._template_file = TurnTemplates(*map(template.get, TurnTemplates._fields))
        if "chat_template.jinja" in files:
            self._template_file = files["chat_template.jinja"].decode("utf-8-sig")

    def set_defaults(self, **defaults: Any) -> None:
        self.values = defaults | self.values

    def special_tokens(self) -> dict[str, str]:
        """By role, such as `eos_token`."""
        return {role: _content(self.values[role]) for role in _ROLES if _content(self.values.get(role))}

    def declared_specials(self) -> list[Any]:
        """Each is a string, or an object with its `content` and flags."""
        extra = self.values.get("additional_special_tokens") or self.values.get("extra_special_tokens") or []
        by_role = [self.values[role] for role in self.special_tokens()]
        return [*by_role, *(extra.values() if isinstance(extra, dict) else extra)]

    def added_tokens(self) -> list[AddedToken]:
        """The tokens that are matched whole, before the model splits the text; in the order of their ids."""
        specials = list(map(_content, self.declared_specials()))
        described = {token: {"special": token in specials} for token in self._legacy_added_tokens}
        ids = dict(self._legacy_added_tokens)
        for token_id, token in self.values.get("added_tokens_decoder", {}).items():
            described[token["content"]] = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            ids[token["content"]] = int(token_id)
        listed = [AddedToken(token, **described[token]) for token in sorted(ids, key=ids.__getitem__)]
        return listed + [AddedToken(token, special=True) for token in dict.fromkeys(specials) if token not in ids]

    def chat_template(self) -> str | TurnTemplates | None:
        template = self._template_file or self.values.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        return template if isinstance(template, str | TurnTemplates) else None
