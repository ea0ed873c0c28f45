"""Small vocabularies, and texts that tell the ways of splitting apart."""

import io
import json
import random

import sentencepiece
from hypothesis import strategies as st
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

FRAGMENTS = [" ", "  ", " " * 9, "\t", "\n", "\r\n", "\xa0", "the", " keeper", "camelCase", "HTTP", "'s", "'LL", "."]
FRAGMENTS += ["!?", "/", "2024", "3", "²", "é", "É", "e\u0301", "北京", "，", "👩‍🔬", "f(x):", "<", "|>"]
PLAIN = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)


def texts(*tokens, plain=PLAIN):
    return st.lists(plain | st.sampled_from(tokens), max_size=5).map("".join)


def _corpus():
    choose = random.Random(0).choices
    return ["".join(choose(FRAGMENTS, k=12)) for _ in range(400)]


def byte_level_vocabulary():
    """Its merges cross the edges of words, so a text that is split elsewhere gets other ids."""
    model = Tokenizer(models.BPE())
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    model.train_from_iterator(
        _corpus(), trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    )
    content = json.loads(model.to_str())["model"]
    return content["vocab"], [tuple(merge) for merge in content["merges"]]


def sentencepiece_proto(tied_spaces=False, **options):
    """With Llama's settings. `tied_spaces` gives all runs of spaces the lowest score, as Llama does."""
    llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "split_digits": True}
    llama |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "vocab_size": 420}
    content = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus()), model_writer=content, minloglevel=2, num_threads=1, **llama | options
    )
    proto = sentencepiece_model_pb2.ModelProto.FromString(content.getvalue())
    for entry in proto.pieces:
        if tied_spaces and set(entry.piece) == {"▁"}:
            entry.score = -1e9
    return proto


def processor_of(proto):
    return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
