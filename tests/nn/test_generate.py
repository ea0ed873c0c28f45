"""Generation from padded batches."""

import numpy as np
import pytest
import torch

from paddle_infer import RequestError, SamplingParams
from tests.nn.padded import MASK, padded_ids, tensors
from tests.support.oracle import reference_greedy

IDS = padded_ids(MASK, pad=0)
PROMPTS = [ids[real].tolist() for ids, real in zip(IDS, MASK.astype(bool), strict=True)]


@pytest.fixture(scope="module")
def greedy(tiny_reference):
    return [reference_greedy(tiny_reference, prompt, 4) if prompt else [] for prompt in PROMPTS]


def test_greedy_tokens_equal_transformers_from_ids_and_embeddings(layer, tiny_reference, greedy):
    with torch.no_grad():
        embeds = tiny_reference.get_input_embeddings()(torch.tensor(IDS)).numpy()
    ids, mask, embeds = tensors(IDS, MASK, embeds)
    for inputs in ({"input_ids": ids}, {"inputs_embeds": embeds}):
        tokens, lengths = layer.generate(**inputs, attention_mask=mask, max_new_tokens=4, ignore_eos=True)
        assert tokens.tolist() == [row or [2] * 4 for row in greedy]  # With no pad token, EOS pads.
        assert lengths.tolist() == [4, 4, 4, 0, 4]


def test_each_row_may_have_its_own_params(layer, greedy):
    counts = [1, 4, 2, 3, 3]
    params = [SamplingParams(max_new_tokens=count) for count in counts]
    tokens, _ = layer.generate(IDS, MASK, params, pad_token_id=-1, ignore_eos=True)
    assert tokens.tolist() == [(row[:count] + [-1] * 4)[:4] for row, count in zip(greedy, counts, strict=True)]


def test_samples_are_the_engines_and_follow_their_row(layer):
    settings = {"n": 2, "seed": 3, "max_new_tokens": 3, "ignore_eos": True}
    tokens, lengths = layer.generate(IDS[2:], MASK[2:], "nucleus(0.9)", **settings)
    results = layer.engine().generate(PROMPTS[2::2], SamplingParams.from_sampler("nucleus(0.9)", **settings))
    assert lengths.tolist() == [3, 3, 0, 0, 3, 3]
    assert tokens.numpy()[[0, 1, 4, 5]].tolist() == [each.token_ids for one in results for each in one.candidates]


def test_a_batch_of_padding_generates_nothing(layer):
    tokens, lengths = layer.generate(IDS, np.zeros_like(MASK))
    assert (tokens.shape, lengths.tolist()) == ([5, 0], [0] * 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_length": 3}, "no parameter 'max_length'.*max_new_tokens"),
        ({"logprobs": True}, r"engine\(\)"),
        ({"params": [None]}, "5 prompts but 1 params"),
        ({"pad_token_id": "x"}, "pad_token_id"),
        ({"stop": "x"}, "Not counting the rows that are all padding.*no tokenizer"),
    ],
)
def test_bad_settings_are_named(layer, arguments, message):
    with pytest.raises(RequestError, match=message):
        layer.generate(IDS, MASK, **arguments)
