"""A tokenizer that has only vocab.txt, against Transformers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from paddle_infer import CheckpointError, Engine
from paddle_infer.processing.tokenizer import load_tokenizer
from tests.support.encoder_models import save_embedder, write_json

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<s>", "</s>", "<pad>", "<mask>"]
PIECES = [*SPECIAL, "\u2028", *"abeAé天气,", "ab", *(f"##{letter}" for letter in "abeé气")]


def save(folder, line_end="\n", **config):
    (folder / "vocab.txt").write_bytes("".join(piece + line_end for piece in PIECES).encode())
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"} | config)
    return folder


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"do_lower_case": False, "tokenize_chinese_chars": False, "line_end": "\r\n"},
        {"strip_accents": False},
        {"tokenizer_class": "MPNetTokenizer"},
    ],
    ids=str,
)
def test_it_gives_transformers_ids(config, tmp_path):
    ours, theirs = load_tokenizer(save(tmp_path, **config)), AutoTokenizer.from_pretrained(tmp_path)

    @settings(max_examples=40)
    @given(st.lists(st.sampled_from([*"abeAé天气,z \n\0", theirs.sep_token, theirs.mask_token])).map("".join))
    def check(text):
        assert ours.encode(text) == theirs(text).input_ids

    check()


def test_a_class_that_cuts_words_otherwise_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="BertJapaneseTokenizer"):
        load_tokenizer(save(tmp_path, tokenizer_class="BertJapaneseTokenizer"))


def test_an_encoder_whose_texts_would_lack_their_special_tokens_is_refused(tmp_path):
    (save_embedder(tmp_path, "roberta") / "tokenizer.json").unlink()
    write_json(tmp_path / "vocab.json", {"a": 0})
    (tmp_path / "merges.txt").touch()
    with pytest.raises(CheckpointError, match=r"read from tokenizer\.json or vocab\.txt"):
        Engine.from_pretrained(tmp_path)
