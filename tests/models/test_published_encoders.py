"""Published embedders and a cross-encoder against sentence-transformers, loaded, exported and in int8."""

import os

import numpy as np
import pytest

from paddle_infer import Engine
from tests.support.encoder_models import reference_embedder, reference_reranker

pytestmark = [
    pytest.mark.skipif(not os.environ.get("PADDLE_INFER_TEST_LARGE"), reason="Set PADDLE_INFER_TEST_LARGE=1."),
    pytest.mark.filterwarnings("ignore:Truncated"),
]

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "The lighthouse keeper climbed the stairs each night, trimmed the wick and wrote the wind into a book.",
    "Hi",
    "¿Dónde está la estación de tren?",
    "今天天气很好。",
    "a <pad> b [PAD] c",
    " ".join(f"Ship {number} passed at dawn." for number in range(100)),  # Over every model's limit.
]


def loaded_and_exported(name, folder):
    engine = Engine.from_pretrained(name, weights="float32")
    engine.export(folder)
    return engine, Engine.from_pretrained(folder)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors(name, tmp_path):
    expected = reference_embedder(name).encode(TEXTS, batch_size=1)
    for engine in loaded_and_exported(name, tmp_path):
        np.testing.assert_allclose(engine.embed(TEXTS, truncate=True), expected, rtol=0, atol=1e-4)
    rounded = Engine.from_pretrained(name, weights="int8").embed(TEXTS, truncate=True)
    cosines = (rounded * expected).sum(1) / np.linalg.norm(rounded, axis=1) / np.linalg.norm(expected, axis=1)
    assert cosines.min() >= 0.995


def test_scores(tmp_path):
    query = "What did the keeper write?"
    expected = reference_reranker(RERANKER).predict([(query, text) for text in TEXTS], batch_size=1)
    for engine in loaded_and_exported(RERANKER, tmp_path):
        np.testing.assert_allclose(engine.rerank(query, TEXTS, truncate=True), expected, rtol=0, atol=1e-4)
