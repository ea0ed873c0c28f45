"""Filters and log-probabilities of a row of logits."""

import numpy as np
import pytest
import scipy
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from paddle_infer.ops.readout.host import best_ids, log_softmax
from paddle_infer.ops.selection import select_backend
from paddle_infer.query import Draw


def random_logits(size, seed=0):
    return (3 * np.random.default_rng(seed).normal(size=size)).astype(np.float32)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("vocab_size", [7, 1003])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 0, 1, 0), (0.6, 5, 1, 0), (1, 1, 1, 0), (1.7, 0, 0.8, 0), (1, 0, 1e-6, 0), (2, 0, 1, 0.1), (3, 40, 0.7, 0.3)],
)
def test_filters_match_transformers(backend, vocab_size, temperature, top_k, top_p, min_p):
    logits = random_logits((1, vocab_size))
    processors = [
        transformers.TemperatureLogitsWarper(float(temperature)),
        transformers.TopKLogitsWarper(top_k or vocab_size),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    expected = transformers.LogitsProcessorList(processors)(None, torch.tensor(logits)).softmax(-1)[0].numpy()
    # Evenly spaced random numbers give each token its share to within one draw.
    count = 2000
    draws = [Draw(0, temperature, top_k, top_p, min_p, (index + 0.5) / count) for index in range(count)]
    counts = np.bincount(select_backend(backend).sample(logits, draws), minlength=vocab_size)
    assert not counts[expected == 0].any()
    assert np.abs(counts - count * expected).max() <= 1


def test_log_softmax_survives_large_logits():
    logits = 50 * random_logits((3, 700)) + 1000
    np.testing.assert_allclose(log_softmax(logits), scipy.special.log_softmax(logits.astype(float), -1), atol=1e-4)


@given(size=st.integers(1, 3000), count=st.integers(1, 20), decimals=st.sampled_from([-1, 0, 5]))
def test_best_ids_is_a_stable_sort(size, count, decimals):
    scores = random_logits(size, seed=size).round(decimals)
    assert best_ids(scores, count) == sorted(range(size), key=lambda token: -scores[token])[:count]
