"""What makes the comparison of encoders fair. Nothing here is timed, and no peer is installed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from tools.benchmark import texts
from tools.benchmark.adapters.padded import PaddedEmbedder
from tools.benchmark.encoders.contenders import EMBEDDERS
from tools.benchmark.encoders.workloads import Embeddings, Summaries
from tools.benchmark.race import Entrant, fastest_rival

WORDS = "abcdef"
TABLE = np.random.default_rng(0).normal(size=(len(WORDS), 4)).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tokenizer whose file pads and truncates, as MiniLM's does."""
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_padding(length=3)
    tokenizer.enable_truncation(3)
    path = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(path / "tokenizer.json"))
    return path


class TableEmbedder(PaddedEmbedder):
    def hidden_states(self, inputs):
        return TABLE[inputs["input_ids"]]

    def describe(self):
        return {}


@given(st.lists(st.text(WORDS, min_size=1, max_size=9), min_size=1, max_size=12), st.integers(1, 5))
def test_sorting_and_padding_change_no_vector(folder, words, group_size):
    actual = TableEmbedder(folder, group_size, streams=2).embed([" ".join(each) for each in words])
    means = np.array([TABLE[[WORDS.index(word) for word in each]].mean(axis=0) for each in words])
    np.testing.assert_allclose(actual, means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-5)


def test_the_texts_are_distinct_and_mixed_in_length_and_calibration_sees_none(folder):
    tokenizer = texts.load_tokenizer(folder)
    timed, spare = texts.split_paragraphs(tokenizer)
    assert len(set(timed)) == texts.EMBEDDED_TEXTS
    assert spare and not set(timed) & set(spare)
    prompt_lengths = [len(prompt) for prompt in texts.summary_prompts(tokenizer)]
    assert len(prompt_lengths) == texts.PASSAGES
    assert 1 < min(prompt_lengths) <= 64 and 400 < max(prompt_lengths) <= 512


def test_a_rival_is_the_fastest_peer_that_is_at_least_as_precise():
    speeds = {"OpenVINO float32": 5, "OpenVINO default": 4, "ONNX Runtime int8": 9, "paddle-infer float32": 99}
    entrants = [
        Entrant(precision, each, [speeds.get(each.label, 1)])
        for precision in EMBEDDERS
        for each in EMBEDDERS[precision]
    ]
    rivals = [fastest_rival(each, entrants).contender.label for each in entrants if each.contender.engine.is_ours]
    assert rivals == ["OpenVINO float32", "OpenVINO float32", "ONNX Runtime int8"]


def test_summaries_are_compared_up_to_the_references_eos():
    reference = [[5, 6, 1, 7], [5, 6, 7, 8], [5, 1, 0, 0]]
    outputs = [[5, 6, 1, 9], [5, 9, 7, 8], [5, 6, 1, 0]]
    assert Summaries.quality_cells(outputs, reference) == ["1 of 3", "56%"]


def test_cosines_do_not_depend_on_the_vectors_lengths():
    assert Embeddings.quality_cells([[2, 0], [3, 4]], [[5, 0], [0, 1]]) == ["0.9000", "0.8000"]
