"""Writes a GGUF file's vocabulary and chat templates as the files that a checkpoint has, which an export can carry."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, decoders, models, normalizers

from paddle_infer.checkpoint.gguf.header import read_header
from paddle_infer.checkpoint.gguf.vocabulary import Vocabulary, read_vocabulary, refuse
from paddle_infer.errors import CheckpointError
from paddle_infer.processing.vocabularies.byte_level import word_splitter
from paddle_infer.processing.vocabularies.sentencepiece import piece_merges
from paddle_infer.processing.vocabularies.settings import SPACE, frame, piece_decoder

_TEMPLATE_KEY = "tokenizer.chat_template"
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_WHOLE = (*_SPECIAL, TokenType.USER_DEFINED)
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_files(file: Path) -> dict[str, bytes]:
    """None of them, if the file has no vocabulary."""
    metadata = read_header(file).metadata
    if (vocabulary := read_vocabulary(metadata)) is None:
        return {}
    contents = {
        "tokenizer.json": _tokenizer(vocabulary, _is_phi3(metadata, vocabulary)),
        "tokenizer_config.json": _config(vocabulary, _templates(metadata)),
    }
    return {name: json.dumps(content, ensure_ascii=False).encode() for name, content in contents.items()}


def _tokenizer(vocabulary: Vocabulary, is_phi3: bool) -> dict[str, Any]:
    tokens, types = vocabulary.tokens, vocabulary.types
    # The padding at the end is left out, so that it gives no text.
    size = next((index + 1 for index in reversed(range(len(tokens))) if types[index] != TokenType.UNUSED), 0)
    ids = {token: index for index, token in enumerate(tokens[:size])}
    if splitting := vocabulary.splitting:
        steps, merges = Tokenizer(models.BPE(ignore_merges=splitting.whole_words)), _checked(vocabulary.merges, ids)
        steps.pre_tokenizer, steps.decoder = word_splitter(splitting.words), decoders.ByteLevel()
    else:
        steps, merges = _sentencepiece_steps(vocabulary), piece_merges(ids, _scores(vocabulary))
    added = [role for role, wanted in (("bos", vocabulary.add_bos), ("eos", vocabulary.add_eos)) if wanted]
    steps.post_processor = frame(
        {f"{role}_token": (tokens[vocabulary.ids[role]], vocabulary.ids[role]) for role in added}
    )
    # The long lists go straight into the JSON: building a model of them only to write it out takes seconds.
    content: dict[str, Any] = json.loads(steps.to_str())
    content["model"] |= {"vocab": ids, "merges": merges}
    content["added_tokens"] = [
        {"id": index, "content": token, "special": types[index] in _SPECIAL}
        | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        | {"rstrip": is_phi3 and token not in _PHI3_UNSTRIPPED}
        for token, index in ids.items()
        if types[index] in _WHOLE
    ]
    return content


def _is_phi3(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> bool:
    """Its added tokens swallow the whitespace that follows them, which the format has no key for."""
    names = (str(metadata.get(key)) for key in ("general.architecture", "general.name"))
    return vocabulary.splitting is None and any(map(_PHI3_NAME.search, names))


def _checked(merges: Sequence[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    pairs = []
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            refuse("merges", f"has {merge[:80]!r}, which is not two tokens that make a third")
        pairs.append((left, right))
    return pairs


def _sentencepiece_steps(vocabulary: Vocabulary) -> Tokenizer:
    unknown = vocabulary.tokens[vocabulary.ids["unk"]]
    steps = Tokenizer(models.BPE(unk_token=unknown, fuse_unk=True, byte_fallback=True))
    # Each stretch of text between added tokens gets the space.
    prefix = [normalizers.Prepend(SPACE)] if vocabulary.add_space_prefix else []
    steps.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    steps.decoder = piece_decoder(vocabulary.add_space_prefix)
    return steps


def _scores(vocabulary: Vocabulary) -> Sequence[float]:
    """A file made from a tokenizer.json has one score for all. SentencePiece numbers its pieces best first."""
    scores = vocabulary.scores
    distinct = {score for score, kind in zip(scores, vocabulary.types, strict=True) if kind == TokenType.NORMAL}
    return scores if len(distinct) > 1 else range(0, -len(scores), -1)


def _config(vocabulary: Vocabulary, templates: Mapping[str, str]) -> dict[str, Any]:
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for role in _ROLES:
        # Naming an ordinary token would make it a special one.
        if role in vocabulary.ids and vocabulary.types[vocabulary.ids[role]] in _WHOLE:
            config[f"{role}_token"] = vocabulary.tokens[vocabulary.ids[role]]
    if templates.keys() == {"default"}:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": template} for name, template in templates.items()]
    return config


def _templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    templates = {}
    for key, template in metadata.items():
        if key != _TEMPLATE_KEY and not key.startswith(f"{_TEMPLATE_KEY}."):
            continue
        if not isinstance(template, str) or template.encode(errors="replace").decode() != template:
            raise CheckpointError(f"The GGUF file's {key} is not UTF-8 text. Download it again.")
        if "{" in template:  # Otherwise it only names a format that is built into llama.cpp, such as `chatml`.
            templates[key[len(_TEMPLATE_KEY) + 1 :] or "default"] = template
    return templates
