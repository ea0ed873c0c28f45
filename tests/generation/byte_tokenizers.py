"""Two small tokenizers whose tokens split characters: byte-level like GPT-2's, and byte-fallback like Llama's."""

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from paddle_infer.processing.tokenizer import Tokenizer

ALPHABET = "ab é日本🙂\n"
SPECIAL = ["<unk>", "<s>", "</s>"]
VOCAB_SIZE = 275


def byte_level():
    """Its merges join whole characters to halves of others."""
    model = tokenizers.Tokenizer(models.BPE())
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    corpus = [first + second for first in "ab " for second in "é日本🙂èは😀🎉ж中ab"]
    model.train_from_iterator(corpus + ["b" + chr(0x6000 + 65 * n) for n in range(30)], trainer)
    return model


def byte_fallback():
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "本", "▁a", "ab", "▁▁"]
    merges = [("▁", "a"), ("a", "b"), ("▁", "▁")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    model.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    model.add_special_tokens(SPECIAL)
    return model


TOKENIZERS = {
    build.__name__: Tokenizer({"tokenizer.json": build().to_str().encode()}) for build in (byte_level, byte_fallback)
}
