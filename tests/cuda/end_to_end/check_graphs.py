"""Decoding steps as CUDA graphs, in loaded and exported models, against Transformers."""

import pytest

from paddle_infer import BackendError, Engine, SamplingParams
from tests.cuda.emulation_counts import graph_launches
from tests.support.oracle import random_prompts, reference_greedy

# Four rows become three, which are padded to four. The first crosses into a new cache block while it is replayed.
PROMPTS, COUNTS = random_prompts([27, 1, 4, 9]), [9, 9, 9, 5]


@pytest.fixture(scope="module", params=["loaded", "cuda", "cpu"])
def source(request, tiny_folder, tmp_path_factory):
    if request.param == "loaded":
        return tiny_folder
    folder = tmp_path_factory.mktemp("graphs") / request.param
    Engine.from_pretrained(tiny_folder, "float32", request.param).export(folder)
    return folder


def count_replays(engine, reference, prompts=PROMPTS):
    before = graph_launches()
    results = engine.generate(prompts, [SamplingParams(max_new_tokens=count, ignore_eos=True) for count in COUNTS])
    for prompt, count, result in zip(prompts, COUNTS, results, strict=True):
        assert result.token_ids == reference_greedy(reference, prompt, count)
    return graph_launches() - before


def load(source):
    return Engine.from_pretrained(source, "float32", cache_bytes=1 << 20)


def test_a_graph_follows_new_prompts_and_blocks(source, tiny_reference):
    engine = load(source)
    assert count_replays(engine, tiny_reference) == 7  # All but the prefill and the first decoding step.
    assert count_replays(engine, tiny_reference, random_prompts([3, 60, 30, 2], seed=1)) == 8


def test_a_later_model_does_not_get_an_earlier_one_s_graph(tiny_folder, tiny_reference):
    assert [count_replays(load(tiny_folder), tiny_reference) for _ in range(2)] == [7, 7]


def test_the_switch_turns_graphs_off(source, tiny_reference, monkeypatch):
    monkeypatch.setenv("PADDLE_INFER_CUDA_GRAPHS", "0")
    assert count_replays(load(source), tiny_reference) == 0


def test_a_switch_that_is_neither_on_nor_off_is_refused(tiny_folder, monkeypatch):
    monkeypatch.setenv("PADDLE_INFER_CUDA_GRAPHS", "off")
    with pytest.raises(BackendError, match="PADDLE_INFER_CUDA_GRAPHS is 'off'; set it to 0 or 1"):
        load(tiny_folder)


def test_a_capture_that_fails_falls_back_with_one_warning(source, tiny_reference, monkeypatch, capfd):
    monkeypatch.setenv("CUDA_EMULATION_FAULT", "capture")
    assert count_replays(load(source), tiny_reference) == 0
    assert capfd.readouterr().err.count("On Emulated GPU (GPU 0, sm_80), a decoding step could not be captured") == 1
