"""Byte-level BPE: how each family cuts a text into words, and the tokenizer of vocab.json with merges.txt."""

from collections.abc import Mapping

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from paddle_infer.files import parse_json
from paddle_infer.processing.vocabularies.settings import TokenizerSettings

_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEADER = r"[^\r\n\p{L}\p{N}]?"  # A space or a sign goes with the word that follows it.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEADER}{_UPPER}*{_LOWER}+", f"{_LEADER}{_UPPER}+{_LOWER}*")
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_WHITESPACE = (r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")
# The first alternative that matches makes the next word.
_WORDS = {
    "llama3": (_ENDING, _LEADER + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*", *_WHITESPACE),
    "qwen2": (_ENDING, _LEADER + r"\p{L}+", r"\p{N}", _SIGNS + r"[\r\n]*", *_WHITESPACE),
    "gpt4o": (*(f"{word}{_ENDING}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*", *_WHITESPACE),
    "tekken": (*_CASED_WORDS, r"\p{N}", _SIGNS + r"[\r\n/]*", *_WHITESPACE),
}
# A byte-level vocabulary spells a visible byte as itself, and the others with the characters from 256 on.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)).difference(_VISIBLE_BYTES)), 256)
}


def word_splitter(words: str, add_prefix_space: bool = False) -> pre_tokenizers.PreTokenizer:
    """`words` is gpt2, smollm, llama3, qwen2, gpt4o or tekken."""
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=words not in _WORDS)
    if words == "gpt2":
        return as_bytes
    if words == "smollm":
        return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), as_bytes])
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex("|".join(_WORDS[words])), "isolated"), as_bytes])


def from_vocab_and_merges(files: Mapping[str, bytes], settings: TokenizerSettings) -> Tokenizer:
    lines = files["merges.txt"].decode("utf-8-sig").splitlines()
    merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    vocab = parse_json(files["vocab.json"], "vocab.json")
    # Any run of whole lines is a valid file. What gives a cut away is the many words that no merge makes.
    unmade = vocab.keys() - {"".join(merge) for merge in merges}
    joinable = sum(any(word[:n] in vocab and word[n:] in vocab for n in range(1, len(word))) for word in unmade)
    if joinable > len(vocab) / 20:
        raise ValueError(f"merges.txt lacks the merges of {joinable} tokens")
    model, is_qwen = Tokenizer(models.BPE(vocab, merges)), settings.tokenizer_class == "Qwen2Tokenizer"
    if is_qwen:
        model.normalizer = normalizers.NFC()
    model.pre_tokenizer = word_splitter("qwen2" if is_qwen else "gpt2", bool(settings.values.get("add_prefix_space")))
    model.decoder = decoders.ByteLevel()
    roles = ("pad_token" if is_qwen else "bos_token", "eos_token", "unk_token")
    settings.set_defaults(**dict.fromkeys(roles, "<|endoftext|>"))
    return model
