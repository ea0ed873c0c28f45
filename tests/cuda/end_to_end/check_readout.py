"""What the device reads from logits, against what the host reads.

The CPU's op library cannot be loaded beside the emulated one, so the host's side is the portable backend.
"""

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import Engine, NumericalError, SamplingParams
from paddle_infer.ops import transfers
from paddle_infer.ops.readout.device import DeviceReadout
from paddle_infer.ops.readout.host import answer_on_host
from paddle_infer.query import Draw, Edits, Query, Scoring, TokenMask
from tests.support.chat_model import save_chat_model
from tests.support.oracle import random_prompts

PROMPT = [5, 9, 2, 5, 9, 2, 5, 9]
CASES = {
    "filters": {"temperature": 0.9, "top_k": 30, "top_p": 0.8, "min_p": 0.02, "seed": 1},
    "penalties": {"repetition_penalty": 0.3, "frequency_penalty": 2.5, "presence_penalty": -1.0, "logprobs": True},
    "barred stops": {"stop_token_ids": [*range(5, 211)], "min_new_tokens": 3, "logprobs": True},
    "top tokens": {"temperature": 1.5, "seed": 2, "logprobs": True, "top_logprobs": 4, "repetition_penalty": 1.4},
    "best of": {"temperature": 1.0, "seed": 3, "n": 2, "best_of": 3},
    "beams": {"num_beams": 2, "n": 2, "repetition_penalty": 0.4, "stop_token_ids": [9], "top_logprobs": 2},
    "speculation": {"speculate": True, "repetition_penalty": 0.01, "logprobs": True, "max_new_tokens": 8},
}


@pytest.fixture(scope="module")
def device(tiny_folder):
    return Engine.from_pretrained(tiny_folder, "float32", "cuda", cache_bytes=1 << 20)


@pytest.fixture(scope="module")
def host(tiny_folder):
    return Engine.from_pretrained(tiny_folder, "float32", "portable", device="cpu", cache_bytes=1 << 20)


def params_of(case):
    return SamplingParams(**{"max_new_tokens": 4, "ignore_eos": True} | CASES[case])


def assert_same_scores(actual, expected):
    assert list(actual) == list(expected)
    assert actual == pytest.approx(expected, rel=1e-5, abs=2e-5)


def assert_same_result(actual, expected):
    for one, other in zip([actual, *actual.candidates], [expected, *expected.candidates], strict=True):
        assert (one.token_ids, one.finish_reason) == (other.token_ids, other.finish_reason)
        assert (one.logprobs or []) == pytest.approx(other.logprobs or [], abs=2e-5)
        for scores, expected_scores in zip(one.top_logprobs or (), other.top_logprobs or (), strict=True):
            assert_same_scores(scores, expected_scores)


def test_all_ways_to_generate_in_one_batch(device, host):
    prompts, params = [PROMPT] * len(CASES), [*map(params_of, CASES)]
    for actual, expected in zip(device.generate(prompts, params), host.generate(prompts, params), strict=True):
        assert_same_result(actual, expected)


def test_accepted_drafts_save_steps(device, host):
    before = device.info.steps
    (result,) = device.generate([PROMPT], params_of("speculation"))
    assert device.info.steps - before < len(result.token_ids)
    assert_same_result(result, host.generate([PROMPT], params_of("speculation"))[0])


def test_scores(device, host):
    prompts, continuations = random_prompts([3, 1]), random_prompts([1, 4], seed=1)
    for actual, expected in zip(device.score(prompts, continuations), host.score(prompts, continuations), strict=True):
        assert actual == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("case", ["filters", "penalties", "beams"])
def test_logits_that_are_not_finite_are_an_error(device, monkeypatch, case):
    logits = np.zeros((1, 211), np.float32)
    logits[0, 100] = np.nan
    monkeypatch.setattr(device._runner, "_forward", lambda *_: paddle.to_tensor(logits))
    monkeypatch.setattr(device._core.scheduler.blocks, "publish", lambda _: None)  # The cache was not written.
    with pytest.raises(NumericalError):
        device.generate([PROMPT], params_of(case))


@st.composite
def queries(draw, rows, vocab_size):
    some_rows = st.lists(st.integers(0, rows - 1), unique=True)
    tokens = st.lists(st.integers(0, vocab_size - 1), max_size=6)
    masks = [None, *(TokenMask.barring(draw(tokens), vocab_size) for _ in range(2))]
    biases = st.dictionaries(st.integers(0, vocab_size - 1), st.sampled_from([0.0, -0.5, 1.25]), max_size=6)
    edits = st.builds(
        lambda scaled, factor, bias, mask: Edits(scaled, factor, [*bias], [*bias.values()], mask),
        tokens,
        st.sampled_from([1.0, 0.5, 1.3]),
        biases,
        st.sampled_from(masks),
    )
    scoring = st.builds(Scoring, tokens.filter(len), st.integers(0, 3), st.integers(0, 9), st.none() | edits)
    filters = [st.sampled_from(values) for values in ([0, 0.7, 2], [0, 1, 3], [1, 0.57], [0, 0.13], [0.01, 0.41, 0.93])]
    edited = {row: draw(edits) for row in draw(some_rows)}
    return Query(
        draw(st.lists(st.builds(Draw, st.integers(0, rows - 1), *filters), max_size=5)),
        edited,
        {row: draw(scoring) for row in draw(some_rows)},
        [row for row in draw(some_rows) if row not in edited],
    )


@settings(max_examples=60)
@given(data=st.data(), vocab_size=st.sampled_from([7, 131]), decimals=st.sampled_from([0, 2]), broken=st.booleans())
def test_any_query(gpu_place, host, data, vocab_size, decimals, broken):
    query = data.draw(queries(3, vocab_size))
    logits = (2 * np.random.default_rng(vocab_size).normal(size=(3, vocab_size))).round(decimals).astype(np.float32)
    if broken:
        logits[1, 3] = -np.inf
    readout = DeviceReadout(query, vocab_size)
    actual = readout.answers(*transfers.upload([logits, readout.words], gpu_place))
    expected = answer_on_host(query, logits, host._runner.backend.sample)
    assert actual.drawn == expected.drawn
    np.testing.assert_equal(actual.whole_rows, expected.whole_rows)
    assert actual.logprobs.keys() == expected.logprobs.keys()
    for row, found in actual.logprobs.items():
        assert found.top == expected.logprobs[row].top
        assert found.of == pytest.approx(expected.logprobs[row].of, abs=2e-5)
        assert_same_scores(found.candidates, expected.logprobs[row].candidates)


@pytest.mark.parametrize(
    ("start", "sizes", "message"),
    [
        (0, [1, 0, 0, 0, 0, 0, 0, 0, 0], "10 counts"),
        (0, [2, 0, 0, 0, 0, 0, 0, 0, 0, 2], "within words"),
        (0, [0, 0, 0, -1, 0, 0, 0, 0, 1, 0], "within words"),
        (0, [0, 0, 0, 0, 17, 0, 0, 0, 0, 1], "within words"),
        (0, [1, 0, 0, 0, 0, 0, 0, 0, 0, 0], "a pick"),
        (0, [0] * 10, "nothing to read"),
        (1, [1, 0, 0, 0, 0, 0, 0, 0, 0, 1], "aligned"),
    ],
)
def test_the_op_refuses_bad_tables(device, start, sizes, message):
    logits, words = paddle.zeros([1, 5]), paddle.zeros([16], "int32")._slice(start, 16)
    with pytest.raises(Exception, match=message):
        paddle._C_ops._run_custom_op("paddle_infer_readout", logits, words, sizes)


def test_grammars_and_biases_beside_free_requests(tmp_path):
    save_chat_model(tmp_path)
    modes = [{"speculate": True}, {"temperature": 1.3, "seed": 1, "n": 2}, {"num_beams": 2, "n": 2}]
    params = [SamplingParams(regex="[a-c]xyz[0-9]", logit_bias={70: 3}, **mode) for mode in modes]
    params.append(SamplingParams(max_new_tokens=3))
    device = Engine.from_pretrained(tmp_path, "float32", "cuda", cache_bytes=1 << 20)
    host = Engine.from_pretrained(tmp_path, "float32", "portable", device="cpu", cache_bytes=1 << 20)
    prompts = [PROMPT] * len(params)
    for actual, expected in zip(device.generate(prompts, params), host.generate(prompts, params), strict=True):
        assert_same_result(actual, expected)
