"""Finds a checkpoint's chat template, and the tokens that it knows by name, where Transformers does."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paddle_infer.files import parse_json

_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_CLASS_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2Tokenizer": _GPT2_TOKENS,
    "CodeGenTokenizer": _GPT2_TOKENS,
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}


class TurnTemplates(NamedTuple):
    """PaddleNLP's chat template, which has a part for the opening, for each past exchange and for the last question."""

    system: str | None
    conversation: list[str] | None
    query: str | None


def find_template(
    files: Mapping[str, bytes], of_processor: bool = False, name: str = "default"
) -> str | TurnTemplates | None:
    """A processor and a tokenizer look in different places. Each falls back to the other's."""

    def read(file: str) -> dict[str, Any]:
        return parse_json(files[file], file) if file in files else {}

    own_file, config = read("chat_template.json"), read("tokenizer_config.json").get("chat_template")
    jinja = files["chat_template.jinja"].decode("utf-8-sig") if "chat_template.jinja" in files else None
    turns = TurnTemplates(*map(own_file.get, TurnTemplates._fields))
    tokenizers = [jinja, turns if any(turns) else None, config]
    processors = [read("processor_config.json").get("chat_template"), own_file.get("chat_template")]
    template = next(filter(None, processors + tokenizers if of_processor else tokenizers + processors), None)
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
    if isinstance(template, dict):
        template = template.get(name)
    return template if isinstance(template, str | TurnTemplates) else None


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The usual ones, such as `eos_token`, and a model's own, such as `image_token`."""
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        named |= settings[key] if isinstance(settings.get(key), dict) else {}
    contents = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    return {name: content for name, content in contents.items() if content and isinstance(content, str)}


def class_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Those that the tokenizer's class has by default, and its settings leave out."""
    defaults = _CLASS_TOKENS.get(str(settings.get("tokenizer_class")).removesuffix("Fast"), {})
    return {name: token for name, token in defaults.items() if name not in settings}
