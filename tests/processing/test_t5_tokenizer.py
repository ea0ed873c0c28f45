"""T5's tokenizer, from each form that it is published in, against SentencePiece."""

import io
import json

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import pre_tokenizers

from paddle_infer.errors import CheckpointError
from paddle_infer.processing.tokenizer import load_tokenizer

WORDS = ["the", "cat", "cats", "sat", "on", "a", "mat", "fine", "\ufb01ne", "1", "\u2460", "."]
TEXTS = st.lists(st.sampled_from([*WORDS, " ", "  ", "\n", "\t", "\u00a0", "\u732b"])).map("".join)


@pytest.fixture(scope="module")
def spiece():
    model = io.BytesIO()
    lines = (" ".join(WORDS[start:]) for start in range(len(WORDS)))
    options = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, vocab_size=40, **options)
    return model.getvalue()


def saved(folder, spiece, **config):
    (folder / "spiece.model").write_bytes(spiece)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module", params=["spiece.model", "tokenizer.json"])
def tokenizer(request, spiece, tmp_path_factory):
    folder = saved(tmp_path_factory.mktemp("t5"), spiece, tokenizer_class="T5Tokenizer")
    if request.param == "tokenizer.json":  # Like Flan-T5's, which keeps spaces that SentencePiece drops.
        model = load_tokenizer(folder)._model
        model.pre_tokenizer = pre_tokenizers.Metaspace()
        model.save(str(folder / "tokenizer.json"))
    found = load_tokenizer(folder)
    assert sorted(found.files) == [request.param, "tokenizer_config.json"]
    return found


@given(text=TEXTS)
def test_ids_and_text_equal_sentencepiece(tokenizer, spiece, text):
    reference = sentencepiece.SentencePieceProcessor(model_proto=spiece)
    ids = reference.encode(text)
    assert tokenizer.encode(text) == [*ids, 1]
    if 2 not in ids:
        assert tokenizer.decode([0, *ids, 1]) == reference.decode(ids)


def test_sentinels_count_down_from_the_last_id(tokenizer, spiece):
    reference = sentencepiece.SentencePieceProcessor(model_proto=spiece)
    the, sat, last = reference.encode("the"), reference.encode("sat"), len(reference) + 99
    assert tokenizer.encode("the <extra_id_0> sat <extra_id_1>") == [*the, last, *sat, last - 1, 1]


def test_the_file_of_another_tokenizer_is_left_alone(spiece, tmp_path):
    assert load_tokenizer(saved(tmp_path, spiece, tokenizer_class="AlbertTokenizer")) is None


def test_bad_files_are_named(spiece, tmp_path):
    with pytest.raises(CheckpointError, match=r"spiece\.model.*cut off"):
        load_tokenizer(saved(tmp_path, spiece[:100]))
    with pytest.raises(CheckpointError, match="extra_ids"):
        load_tokenizer(saved(tmp_path, spiece, extra_ids=-1))
