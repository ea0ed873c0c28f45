"""Embedders and cross-encoders against sentence-transformers, on random weights."""

import numpy as np
import pytest

from paddle_infer.checkpoint.contents import read_checkpoint
from paddle_infer.ops.selection import select_backend
from paddle_infer.runtime.dynamic import DynamicRunner
from tests.support.encoder_models import (
    FAMILIES,
    reference_embedder,
    reference_reranker,
    run_texts,
    save_embedder,
    save_reranker,
)

# The longest is past the reach of MPNet's position bias.
TEXTS = ["A cat.", "", "It has a [PAD] in it, and two: [PAD]!", "Twelve words " * 14, "b"]
PAIRS = [("Why?", text) for text in TEXTS if text]


def load(folder, backend="cpu", weights="float32"):
    return DynamicRunner(read_checkpoint(folder), select_backend(backend, "cpu"), weights, 1)


def embed(runner, reference, prompt="", pooling_start=0):
    return run_texts(runner, reference.tokenizer([prompt + text for text in TEXTS])["input_ids"], pooling_start)


def rerank(runner, reference):
    encoded = reference.tokenizer(PAIRS, return_token_type_ids=True)
    return run_texts(runner, encoded["input_ids"], 0, [types.index(1) for types in encoded["token_type_ids"]])[:, 0]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_embedder_gives_the_reference_s_vectors(family, tmp_path):
    reference = reference_embedder(save_embedder(tmp_path, family, limit=190))
    for backend in ("cpu", "portable"):
        np.testing.assert_allclose(embed(load(tmp_path, backend), reference), reference.encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cross_encoder_gives_the_reference_s_scores(family, tmp_path):
    reference = reference_reranker(save_reranker(tmp_path, family, limit=190))
    np.testing.assert_allclose(rerank(load(tmp_path), reference), reference.predict(PAIRS), atol=1e-5)
