"""Where PaddleNLP's tokenizers differ from those of Transformers that have the same vocabulary."""

import base64
from collections.abc import Mapping

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from paddle_infer.processing.vocabularies.byte_level import BYTE_OF, word_splitter
from paddle_infer.processing.vocabularies.settings import TokenizerSettings

SENTENCEPIECE_FILE = "sentencepiece.bpe.model"

_LLAMA3_NAMED = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}


def paddlenlp_class(files: Mapping[str, bytes], settings: TokenizerSettings) -> str | None:
    """The class of PaddleNLP that reads these files, if they are its own."""
    if "tokenizer.json" in files:
        return None
    if SENTENCEPIECE_FILE in files:
        return "LlamaTokenizer"
    name = settings.values.get("tokenizer_class") or settings.values.get("init_class")
    return name if name in ("GPTTokenizer", "Llama3Tokenizer") else None


def stripping_tokens(settings: TokenizerSettings) -> list[AddedToken]:
    """An added token swallows the whitespace on both sides, unless it is a special one that says otherwise."""
    described = {token["content"]: token for token in settings.declared_specials() if isinstance(token, dict)}

    def strips(content: str, side: str) -> bool:
        return content not in described or bool(described[content].get(side))

    return [
        AddedToken(
            token.content,
            lstrip=strips(token.content, "lstrip"),
            rstrip=strips(token.content, "rstrip"),
            normalized=False,
            special=token.special,
        )
        for token in settings.added_tokens(paddlenlp=True)
    ]


def from_ranks(content: bytes) -> Tokenizer:
    """Llama 3's file, of which each line is a token in Base64 and its rank."""
    letters = {byte: letter for letter, byte in BYTE_OF.items()}
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(letters): int(rank)
        for token, rank in map(bytes.split, content.strip().splitlines())
    }
    if sorted(ranks.values()) != list(range(len(ranks))) or len(ranks) < 256:
        raise ValueError("it lacks some ranks")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = word_splitter("llama3")
    tokenizer.decoder = decoders.ByteLevel()
    reserved = (f"reserved_special_token_{index}" for index in range(256))
    names = [_LLAMA3_NAMED.get(index) or next(reserved) for index in range(256)]
    tokenizer.add_tokens([AddedToken(f"<|{name}|>", special=True, normalized=False) for name in names])
    return tokenizer
