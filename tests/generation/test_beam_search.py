import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from paddle_infer.generation.beam_search import BeamSearch
from paddle_infer.generation.continuation import Continuation
from paddle_infer.ops.readout.host import read_logprobs
from tests.generation.resolving import resolve

VOCAB_SIZE, LONGEST = 4, 4


@functools.cache
def next_logprobs(seed, tokens):
    logprobs = log_softmax(2 * np.random.default_rng([seed, len(tokens), *tokens]).normal(size=VOCAB_SIZE))
    logprobs.flags.writeable = False
    return logprobs


def advance(beams, distributions):
    beams.advance(
        [read_logprobs(row, beams.scoring(beam)) for beam, row in zip(beams.live, distributions, strict=True)]
    )


def search(seed, eos, **params):
    resolved = resolve(VOCAB_SIZE, eos, max_new_tokens=LONGEST, **params)
    beams = BeamSearch(resolved, Continuation(resolved, None))
    while beams.live:
        advance(beams, [next_logprobs(seed, tuple(beam.continuation.token_ids)) for beam in beams.live])
    return [tuple(continuation.token_ids) for continuation in beams.best()]


def total(seed, tokens, frequency_penalty=0):
    return sum(
        next_logprobs(seed, tokens[:at])[token] - frequency_penalty * tokens[:at].count(token)
        for at, token in enumerate(tokens)
    )


@settings(max_examples=120)
@given(
    seed=st.integers(0, 999),
    eos=st.sets(st.integers(0, VOCAB_SIZE - 1), max_size=2),
    n=st.integers(1, 5),
    shortest=st.integers(0, LONGEST),
    length_penalty=st.sampled_from([0, 0, -1, 0.6, 1, 3]),
    frequency_penalty=st.sampled_from([0, 0, 0.7, -2]),
)
def test_a_wide_beam_is_exhaustive(seed, eos, n, shortest, length_penalty, frequency_penalty):
    endings = [
        tokens
        for length in range(1, LONGEST + 1)
        for tokens in itertools.product(range(VOCAB_SIZE), repeat=length)
        if not eos & set(tokens[:-1]) and (length > shortest if tokens[-1] in eos else length == LONGEST)
    ]
    endings.sort(key=lambda tokens: -total(seed, tokens, frequency_penalty) / len(tokens) ** length_penalty)
    penalties = {"length_penalty": length_penalty, "frequency_penalty": frequency_penalty}
    assert search(seed, eos, num_beams=64, n=n, min_new_tokens=shortest, **penalties) == endings[:n]


@pytest.mark.parametrize("width", [2, 3])
def test_a_narrow_beam_keeps_the_best_extensions_and_scores_each_as_if_it_ended(width):
    for seed in range(40):
        live, finished = [()], []
        for _ in range(LONGEST):
            finished += [(*tokens, 0) for tokens in live]
            extensions = [(*tokens, token) for tokens in live for token in range(1, VOCAB_SIZE)]
            live = sorted(extensions, key=lambda tokens: -total(seed, tokens))[:width]
        best = sorted(finished + live, key=lambda tokens: -total(seed, tokens))[:2]
        assert search(seed, [0], num_beams=width, n=2) == best


def test_the_search_ends_once_no_live_beam_can_win():
    resolved = resolve(3, [0], num_beams=2)
    beams = BeamSearch(resolved, Continuation(resolved, None))
    advance(beams, [np.log([0.5, 0.3, 0.2])])
    assert (beams.live, [best.token_ids for best in beams.best()]) == ([], [[0]])
