"""Engine.embed and Engine.rerank, against sentence-transformers."""

import itertools
import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from paddle_infer import Engine, RequestError
from paddle_infer.engine.engine import core_of
from paddle_infer.processing.texts import TextEncoder
from tests.support.encoder_models import (
    LIMIT,
    WIDTH,
    reference_embedder,
    reference_reranker,
    save_embedder,
    save_reranker,
    write_json,
)

LONG, HUGE = "Some more words. " * 5, "Ab cd, ef. " * 2000
TEXTS = ["A cat sleeps.", "", " Rain [SEP] is due? ", "x" * (LIMIT - 2)]
PROMPTS = {"prompts": {"query": "Ask: ", "document": "Read: "}, "default_prompt_name": "document"}


@pytest.fixture(scope="module")
def embedder_folder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def embedder(embedder_folder):
    return Engine.from_pretrained(embedder_folder, "float32", "cpu", step_tokens=40)


@pytest.fixture(scope="module")
def reranker_folder(tmp_path_factory):
    return save_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="module")
def reranker(reranker_folder):
    return Engine.from_pretrained(reranker_folder, "float32", "cpu")


@pytest.mark.parametrize(
    "model", [{}, {"include_prompt": False, "normalize": False}, {"family": "qwen3", "pooling": "lasttoken"}], ids=str
)
def test_prompts_and_truncation_give_the_references_vectors(load, tmp_path, model):
    folder = save_embedder(tmp_path, **model, **PROMPTS)
    if not model:
        write_json(folder / "sentence_bert_config.json", {"max_seq_length": LIMIT, "do_lower_case": True})
    engine, reference = load(source=folder, step_tokens=40, blocks=3), reference_embedder(folder)
    texts = [*TEXTS[:2], "Rain is due?", LONG, HUGE, LONG]
    for options in ({}, {"prompt_name": "query"}, {"prompt": "So, "}, {"prompt": ""}):
        with pytest.warns(UserWarning, match=f"Truncated 3 of 6 texts to {LIMIT} tokens"):
            found = engine.embed(texts, truncate=True, **options)
        np.testing.assert_allclose(found, reference.encode(texts, **options), atol=1e-4)


def test_a_vector_does_not_depend_on_its_batch_and_dimensions_are_normalised_again(embedder, embedder_folder):
    reference, found = reference_embedder(embedder_folder), embedder.embed(iter(TEXTS))
    assert found.dtype == np.float32 and embedder.embed([]).shape == (0, WIDTH)
    np.testing.assert_allclose(found, reference.encode(TEXTS), atol=1e-5)
    np.testing.assert_array_equal(found, np.concatenate([embedder.embed(text) for text in TEXTS]))
    expected = reference.encode(TEXTS, truncate_dim=7, normalize_embeddings=True)
    np.testing.assert_allclose(embedder.embed(TEXTS, dimensions=7), expected, atol=1e-5)


def test_scores_are_the_references(reranker, reranker_folder):
    reference, documents = reference_reranker(reranker_folder), [*TEXTS, LONG, HUGE]
    for query in ("Who?", LONG):
        with pytest.warns(UserWarning, match="of 6 documents"):
            found = reranker.rerank(query, documents, truncate=True)
        np.testing.assert_allclose(found, reference.predict([(query, each) for each in documents]), atol=1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pairs_are_cut_as_transformers_cuts_them(load, reranker_folder, tmp_path, side):
    folder = shutil.copytree(reranker_folder, tmp_path / "model")
    file = folder / "tokenizer_config.json"
    write_json(file, json.loads(file.read_text()) | {"truncation_side": side})
    core, reference = core_of(load(source=folder)), AutoTokenizer.from_pretrained(folder)
    encoder = TextEncoder(core.card, core.prompts, "rerank", truncate=True)
    lengths = st.integers(0, 2 * LIMIT)

    @settings(max_examples=60, derandomize=True, deadline=None)
    @given(lengths, lengths | st.just(len(HUGE)))
    def check(first, second):
        pair = HUGE[3 : 3 + first], HUGE[:second]
        (found,), expected = encoder.encode([pair]), reference([pair], truncation=True, max_length=LIMIT)
        assert found.token_ids == expected["input_ids"][0]
        assert found.inputs.second_start == expected["token_type_ids"][0].index(1)
        assert found.truncated == (len(reference([pair])["input_ids"][0]) > LIMIT)

    check()


def test_an_endless_input_is_read_lazily_and_a_bad_text_fails_alone(embedder):
    read = itertools.count()
    texts = (text for text, _ in zip(itertools.cycle(["a", LONG, None, "\ud800", [0, 4, 2]]), read, strict=False))
    outcomes = embedder.embed_iter(texts)
    good, too_long, wrong, broken, ids = itertools.islice(outcomes, 5)
    outcomes.close()
    assert next(read) <= 640 and embedder.info.cache_blocks_held == 0
    assert (good.tokens, good.truncated) == (3, False) and np.array_equal(good.vector, ids.vector)
    for error, words in ((too_long, "`truncate`"), (wrong, "not NoneType"), (broken, "Unicode")):
        assert isinstance(error, RequestError) and words in str(error)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (
            ["a", "x" * (LIMIT - 1)],
            {},
            f"Text 1: The text has {LIMIT + 1} tokens, but the model takes {LIMIT}.*truncate",
        ),
        (HUGE, {}, "more than .* tokens.*truncate"),
        ([4] * (LIMIT + 1), {"truncate": True}, "give the text itself"),
        ([4], {"prompt": "a"}, "before token ids"),
        ("a", {"prompt": "a", "prompt_name": "b"}, "not both"),
        ("a", {"prompt_name": "query"}, "no prompt named 'query'"),
        ("a", {"dimensions": WIDTH + 1}, f"from 1 to {WIDTH}"),
        ("a", {"truncate": "no"}, "True or False"),
        ({"a"}, {}, "no order"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(embedder, texts, options, message):
    with pytest.raises(RequestError, match=message):
        embedder.embed(texts, **options)
    assert embedder.info.cache_blocks_held == 0


def test_a_model_names_the_jobs_that_it_can_do(engine, embedder, reranker):
    calls = {
        "generate": [
            lambda model: model.generate("a"),
            lambda model: model.generate_iter("a"),
            lambda model: model.stream("a"),
            lambda model: model.chat([{"role": "user", "content": "a"}]),
        ],
        "score": [lambda model: model.score("a", "b"), lambda model: model.logits("a")],
        "classify": [lambda model: model.classify("a", ["b", "c"]), lambda model: model.classify_iter("a", ["b", "c"])],
        "embed": [lambda model: model.embed("a"), lambda model: model.embed_iter("a")],
        "rerank": [lambda model: model.rerank("a", "b"), lambda model: model.rerank_iter([])],
    }
    for model, able in ((engine, "generate, score and classify"), (embedder, "only embed"), (reranker, "only rerank")):
        for job in calls.keys() - model.info.jobs:
            for call in calls[job]:
                with pytest.raises(RequestError, match=f"cannot {job}: it can {able}"):
                    call(model)
