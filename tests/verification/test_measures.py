import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import entropy, gmean

from paddle_infer.verification.divergence import Tally
from paddle_infer.verification.passage import Passage
from paddle_infer.verification.tolerance import logit_difference


@settings(max_examples=25)
@given(st.integers(1, 9), st.integers(0, 9), st.sampled_from([0, -100, 1e4]))
def test_the_tally_is_scipys_however_the_rows_arrive(rows, cut, shift):
    random = np.random.default_rng(rows)
    logits, reference = random.normal(shift, 3, (2, rows, 17))
    tokens = random.integers(17, size=rows)
    tally = Tally()
    for part in (slice(cut), slice(cut, None)):
        tally.add(logits[part], reference[part], tokens[part])
    assert tally.mean_kl == pytest.approx(entropy(softmax(reference, 1), softmax(logits, 1), axis=1).mean())
    assert tally.perplexity == pytest.approx(1 / gmean(softmax(logits, 1)[range(rows), tokens]))


@settings(max_examples=40)
@given(st.integers(2, 80), st.integers(2, 30), st.sampled_from([None, 0]))
def test_windows_fit_the_context_and_predict_each_token_once(length, context, bos):
    windows = Passage(list(range(length)), "", bos=bos).windows(context)
    assert [token for window in windows for token in window[1:]] == list(range(1, length))
    assert all(
        2 <= len(window) <= context and window[0] == (window[1] - 1 if bos is None else bos) for window in windows
    )


def test_neither_a_shift_nor_a_nan_hides_a_difference():
    logits = np.array([[1.0, -1.0], [2.0, -2.0]])
    assert logit_difference(logits * [[1], [1.5]] - 100, logits - 100) == pytest.approx(0.5 / 2**0.5)
    assert logit_difference(logits * [[1], [np.nan]], logits) == math.inf
