"""Embedders and cross-encoders against sentence-transformers, on random weights."""

import functools

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer.batch import ModelInputs, Run
from paddle_infer.card import POOLING_MODES, NamedPrompt
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.encoder_models import (
    FAMILIES,
    WIDTH,
    load_runner,
    reference_embedder,
    reference_reranker,
    run_texts,
    save_embedder,
    save_model,
    save_reranker,
    save_tokenizer,
    write_json,
)

# The longest is past the reach of MPNet's position bias.
TEXTS = ["A cat.", "", "It has a [PAD] in it, and two: [PAD]!", "Twelve words " * 14, "b"]
PAIRS = [("Why?", text) for text in TEXTS if text]
LONG = 190
assert_close = functools.partial(np.testing.assert_allclose, rtol=0, atol=2e-5)


def embed(runner, reference, prompt="", pooling_start=0):
    return run_texts(runner, reference.tokenizer([prompt + text for text in TEXTS])["input_ids"], pooling_start)


def rerank(runner, reference):
    encoded = reference.tokenizer(PAIRS, return_token_type_ids=True)
    return run_texts(runner, encoded["input_ids"], 0, [types.index(1) for types in encoded["token_type_ids"]])[:, 0]


def check_vectors(folder):
    runner, reference = load_runner(folder), reference_embedder(folder)
    assert_close(embed(runner, reference), reference.encode(TEXTS))
    assert runner.card.context_length == reference.max_seq_length
    return runner.card


@pytest.fixture(scope="module")
def mpnet(tmp_path_factory):
    folder = save_embedder(tmp_path_factory.mktemp("mpnet"), "mpnet", limit=LONG)
    return folder, reference_embedder(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_embedder_gives_the_reference_s_vectors(family, tmp_path):
    card = check_vectors(save_embedder(tmp_path, family, limit=LONG))
    assert (card.jobs, card.bidirectional, card.cache.layers, card.output_width) == (("embed",), True, 1, WIDTH)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cross_encoder_gives_the_reference_s_scores(family, tmp_path):
    reference, runner = reference_reranker(save_reranker(tmp_path, family, limit=LONG)), load_runner(tmp_path)
    assert_close(rerank(runner, reference), reference.predict(PAIRS))
    assert (runner.card.jobs, runner.card.context_length) == (("rerank",), LONG)


def test_a_cross_encoder_s_activation_is_read_wherever_it_was_saved(tmp_path):
    identity, saved = "torch.nn.modules.linear.Identity", tmp_path / "saved"
    reference = reference_reranker(save_reranker(tmp_path, limit=LONG, sbert_ce_default_activation_function=identity))
    reference.save_pretrained(str(saved), create_model_card=False)
    newer = save_reranker(tmp_path / "newer", limit=LONG, sentence_transformers={"activation_fn": identity})
    for runner in map(load_runner, (tmp_path, saved, newer)):
        assert not runner.card.reranker.sigmoid
        assert_close(rerank(runner, reference), reference.predict(PAIRS))


@pytest.mark.parametrize(
    ("weights", "least"), {"float16": 0.9999, "bfloat16": 0.999, "int8": 0.995, "int4": 0.9, "uint4": 0.9}.items()
)
def test_every_weight_format_stays_near(mpnet, backend, weights, least):
    folder, reference = mpnet
    assert (embed(load_runner(folder, backend, weights), reference) * reference.encode(TEXTS)).sum(1).min() > least


def test_a_vector_does_not_depend_on_the_other_texts(mpnet, backend):
    runner = load_runner(mpnet[0], backend)

    @settings(max_examples=8)
    @given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=70), min_size=2, max_size=4))
    def check(texts):
        assert_close(run_texts(runner, texts), np.concatenate([run_texts(runner, [text]) for text in texts]))

    check()


@pytest.mark.parametrize("pooling", ["cls", "lasttoken", list(POOLING_MODES)], ids=str)
def test_pooling_takes_in_the_prompt_or_leaves_it_out(pooling, tmp_path):
    prompts = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
    save_embedder(tmp_path, pooling=pooling, normalize=False, include_prompt=False, limit=LONG, **prompts)
    runner, reference = load_runner(tmp_path), reference_embedder(tmp_path)
    card = runner.card.embedding
    assert (card.prompts, card.default_prompt, card.include_prompt) == ((NamedPrompt("query", "Q: "),), "query", False)
    assert_close(embed(runner, reference, "Q: ", len(["[CLS]", "Q", ":"])), reference.encode(TEXTS))
    assert_close(embed(runner, reference), reference.encode(TEXTS, prompt=""))


def test_dense_modules_and_the_older_pooling_flags(tmp_path):
    dense = [
        {"in_features": 2 * WIDTH, "out_features": 19, "use_residual": True},
        {"in_features": 19, "out_features": 19, "use_residual": True, "activation_function": "torch.nn.GELU"},
        {"in_features": 19, "out_features": 11, "bias": False, "activation_function": "torch.nn.Identity"},
    ]
    save_embedder(tmp_path, dense=dense, limit=LONG, truncate_dim=7)
    flags = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    write_json(tmp_path / "1_Pooling/config.json", flags)
    embedding = check_vectors(tmp_path).embedding
    assert (embedding.width, embedding.normalized) == (7, False)


def test_a_folder_that_the_reference_saved(mpnet, tmp_path):
    mpnet[1].save_pretrained(str(tmp_path), create_model_card=False)
    assert check_vectors(tmp_path).embedding.normalized


def test_a_pretrained_bert_with_old_keys_is_mean_pooled(tmp_path):
    def old(key):
        return key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    save_model(tmp_path, "bert", transformers.AutoModelForPreTraining)
    save_tokenizer(tmp_path, int(1e30))
    edit_tensors(tmp_path, lambda tensors: {old(key): value for key, value in tensors.items()})
    assert check_vectors(tmp_path).embedding.pooling == ("mean",)


def test_roberta_s_limit_leaves_out_the_positions_that_it_skips(tmp_path):
    edit_json(save_embedder(tmp_path, "roberta") / "sentence_bert_config.json", max_seq_length=200)
    assert load_runner(tmp_path).card.context_length == 198


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "phi"])
def test_a_decoder_gives_its_last_token_s_vector_whole_or_in_slices(family, tmp_path):
    card = check_vectors(save_embedder(tmp_path, family, "lasttoken", limit=LONG))
    assert (card.jobs, card.bidirectional) == (("embed",), False)
    runner, ids = load_runner(tmp_path), list(range(4, 44))
    cache = runner.new_cache(2)
    runner.run([Run(ids[:25], 0, [1, 0], 0, ModelInputs())], cache)
    assert_close(runner.run([Run(ids[25:], 25, [1, 0], 1)], cache).copy(), run_texts(runner, [ids]))


@pytest.mark.parametrize(
    "save",
    [
        functools.partial(save_embedder, pooling="mean_sqrt_len_tokens", normalize=False),
        functools.partial(
            save_embedder, dense=[{"in_features": WIDTH, "out_features": 5, "activation_function": "torch.nn.SiLU"}]
        ),
        functools.partial(save_embedder, family="qwen3", pooling="lasttoken", normalize=False),
        save_reranker,
    ],
    ids=["pooling", "dense and normalise", "decoder", "reranker"],
)
def test_batching_changes_no_bit_on_the_cpu_ops(save, tmp_path):
    runner, random = load_runner(save(tmp_path), "cpu"), np.random.default_rng(0)
    texts = [random.integers(4, 100, length).tolist() for length in range(1, 41)]
    alone = np.concatenate([run_texts(runner, [text]) for text in texts])
    np.testing.assert_array_equal(run_texts(runner, texts), alone)
