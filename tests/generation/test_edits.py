"""Penalties and the minimum length, as logit edits."""

import pickle

import numpy as np
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer.generation.continuation import Continuation
from paddle_infer.ops.readout.device import DeviceReadout
from paddle_infer.ops.readout.host import apply_edits, draw_edited
from paddle_infer.query import BARRED_SCORE, Draw, Edits, Query, TokenMask
from tests.generation.resolving import resolve

VOCAB_SIZE = 70
# Few enough to repeat, and at both ends of a mask's words.
tokens = st.sampled_from([0, 1, 2, 30, 31, 32, 33, 63, 64, 69])
logits = st.integers(0, 999).map(lambda seed: (3 * np.random.default_rng(seed).normal(size=VOCAB_SIZE)).astype("f4"))
repetition_penalties = st.just(1.0) | st.floats(0.1, 3) | st.floats(1e-6, 1e6)
count_penalties = st.just(0.0) | st.floats(-3, 3) | st.floats(-1e12, 1e12)


def continued(resolved, generated):
    continuation = Continuation(resolved, None)
    for token in generated:
        continuation.append(token, None)
    return continuation


def edited(scores, edits):
    scores = np.array(scores, np.float32)
    apply_edits(scores, edits)
    return scores


def recounted(scores, params, prompt, generated, stop_ids):
    """The formula of docs/reference/decoding.md, from all of the tokens, rounded as the first release did."""
    scores, new_ids = scores.copy(), np.array(generated, np.intp)
    if params.repetition_penalty != 1:
        seen = np.array([token for token in prompt + generated if token >= 0], np.intp)
        values = scores[seen]
        scores[seen] = np.where(values < 0, values * params.repetition_penalty, values / params.repetition_penalty)
    if params.frequency_penalty or params.presence_penalty:
        ids, counts = np.unique(new_ids, return_counts=True)
        scores[ids] -= counts * params.frequency_penalty + params.presence_penalty
    if len(generated) < params.min_new_tokens:
        scores[list(stop_ids)] = -1e38
    return scores


def test_the_three_penalties_on_a_worked_example():
    resolved = resolve(3, prompt=[-1], repetition_penalty=2, frequency_penalty=0.5, presence_penalty=0.25)
    assert edited([2, -2, 1], continued(resolved, [0, 0, 1]).edits()).tolist() == [-0.25, -4.75, 1]


def test_frequency_and_presence_leave_the_prompt_alone():
    resolved = resolve(3, prompt=[0, 1], frequency_penalty=1, presence_penalty=-0.5)
    assert edited([0, 0, 0], continued(resolved, [1, 2, 2]).edits()).tolist() == [0, -0.5, -1.5]


@settings(max_examples=100)
@given(
    scores=logits,
    prompt=st.lists(tokens | st.just(-1), min_size=1, max_size=5),
    moves=st.lists(st.tuples(st.integers(0, 3), tokens), max_size=14),
    draft=st.lists(tokens, max_size=3),
    eos=st.sets(tokens, max_size=2),
    params=st.fixed_dictionaries(
        {
            "repetition_penalty": repetition_penalties,
            "frequency_penalty": count_penalties,
            "presence_penalty": count_penalties,
            "min_new_tokens": st.integers(0, 8),
        }
    ),
)
def test_edits_equal_a_recount_bit_for_bit_through_forks_and_drafts(scores, prompt, moves, draft, eos, params):
    scores[:2] = 0.0, -0.0
    resolved = resolve(VOCAB_SIZE, eos, prompt, **params)
    continuations = [Continuation(resolved, None)]
    for back, token in moves:
        if back:
            continuations.append(continuations[-back % len(continuations)].fork())
        continuations[-1].append(token, None)
    for continuation in continuations:
        for drafted in (draft, []):
            generated = continuation.token_ids + drafted
            edits = continuation.edits(drafted) if len(generated) < resolved.edited_tokens else Edits()
            expected = recounted(scores, resolved.params, prompt, generated, eos)
            assert edited(scores, edits).tobytes() == expected.tobytes()


@given(
    scores=logits,
    prompt=st.lists(tokens, min_size=1, max_size=5),
    generated=st.lists(tokens, max_size=6),
    eos=st.lists(tokens, min_size=1, max_size=2),
    penalty=repetition_penalties,
    presence=st.sampled_from([0.0, -0.75, 1.5]),
    shortest=st.integers(0, 7),
)
def test_edits_match_transformers(scores, prompt, generated, eos, penalty, presence, shortest):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.SequenceBiasLogitsProcessor({(0,): 0.0} | {(token,): -presence for token in generated}),
        transformers.MinNewTokensLengthLogitsProcessor(len(prompt), shortest, eos),
    ]
    ids = torch.tensor([prompt + generated])
    expected = transformers.LogitsProcessorList(processors)(ids, torch.tensor(scores[None]))[0]
    params = {"repetition_penalty": penalty, "presence_penalty": presence, "min_new_tokens": shortest}
    actual = edited(scores, continued(resolve(VOCAB_SIZE, eos, prompt, **params), generated).edits())
    np.testing.assert_array_equal(actual, expected.clamp(min=BARRED_SCORE).numpy())


@given(vocab_size=st.integers(1, 100), words=st.lists(st.integers(-(2**31), 2**31 - 1), min_size=4, max_size=4))
def test_a_mask_allows_the_tokens_whose_bits_are_set(vocab_size, words):
    mask = TokenMask(np.array(words[: (vocab_size + 31) // 32], np.int32), vocab_size)
    expected = [1 if words[token // 32] >> token % 32 & 1 else BARRED_SCORE for token in range(vocab_size)]
    np.testing.assert_array_equal(edited([1] * vocab_size, Edits(mask=mask)), np.float32(expected))


def test_a_batch_of_requests_with_equal_stop_tokens_uploads_their_mask_once():
    vocab_size, rows = 32 * 4096, range(64)
    edits = {row: Continuation(resolve(vocab_size, [row % 2], min_new_tokens=1 + row), None).edits() for row in rows}
    query = Query([*map(Draw, rows)], edits, {}, [])
    sent_to_a_rank = pickle.loads(pickle.dumps(query))
    for each in (query, sent_to_a_rank):
        assert len(DeviceReadout(each, vocab_size).words) // 4096 == 2


@settings(max_examples=60)
@given(rows=st.lists(st.tuples(logits, st.sets(st.integers(0, VOCAB_SIZE - 1), max_size=40)), min_size=1, max_size=4))
def test_greedy_draws_that_skip_a_mask_take_the_best_allowed_token(rows):
    scores = np.stack([row.round() for row, _ in rows])  # Rounded, so that some tie.
    expected = [max(sorted(set(range(VOCAB_SIZE)) - barred), key=row.round().item) for row, barred in rows]
    edits = {row: Edits(mask=TokenMask.barring(barred, VOCAB_SIZE)) for row, (_, barred) in enumerate(rows) if barred}
    query = Query([*map(Draw, range(len(rows)))], edits, {}, [])
    assert draw_edited(query, lambda: scores.argmax(-1).tolist(), lambda: scores) == expected


@settings(max_examples=30)
@given(scores=logits, order=st.permutations(range(VOCAB_SIZE)), count=st.integers(0, VOCAB_SIZE))
def test_a_mask_may_bar_any_share_of_the_tokens(scores, order, count):
    expected = [np.float32(BARRED_SCORE) if token in order[:count] else score for token, score in enumerate(scores)]
    assert edited(scores, Edits(mask=TokenMask.barring(order[:count], VOCAB_SIZE))).tolist() == expected
