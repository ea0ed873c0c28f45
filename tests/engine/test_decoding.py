import itertools
from dataclasses import replace

import numpy as np
import pytest
import scipy
import torch
import transformers

from paddle_infer import RequestError, SamplingParams
from tests.support.oracle import TINY_LLAMA, random_model, random_prompts, reference_logits

(PROMPT,) = random_prompts([70])


def reference_logprobs(model, prompt, continuation):
    """The distribution from which each token of the continuation comes."""
    logits = reference_logits(model, [*prompt, *continuation])[len(prompt) - 1 : -1]
    return scipy.special.log_softmax(logits.astype(float), -1)


def chosen(logprobs, tokens):
    return logprobs[np.arange(len(tokens)), list(tokens)]


@pytest.fixture(scope="module")
def four_tokens(tmp_path_factory):
    """A model whose every short continuation can be listed. The ids 0 and 1 are both EOS."""
    model = random_model("llama", **TINY_LLAMA | {"vocab_size": 4}, eos_token_id=[0, 1])
    model.save_pretrained(folder := tmp_path_factory.mktemp("four"))
    return model, folder


def test_logprobs_are_the_models_own(engine, tiny_reference):
    base = SamplingParams(max_new_tokens=8, top_logprobs=4, repetition_penalty=1.5, min_new_tokens=8)
    modes = [{}, {"temperature": 2, "top_k": 9, "seed": 0, "n": 2}, {"num_beams": 3, "n": 2}, {"speculate": True}]
    for result in engine.generate([PROMPT] * 4, [replace(base, **mode) for mode in modes]):
        for each in result.candidates or [result]:
            expected = reference_logprobs(tiny_reference, PROMPT, each.token_ids)
            np.testing.assert_allclose(each.logprobs, chosen(expected, each.token_ids), atol=1e-4)
            assert [list(top) for top in each.top_logprobs] == np.argsort(-expected)[:, :4].tolist()
            values = [list(top.values()) for top in each.top_logprobs]
            np.testing.assert_allclose(values, -np.sort(-expected)[:, :4], atol=1e-4)
    assert engine.generate(PROMPT)[0].logprobs is None


def test_scores_match_transformers_a_step_at_a_time(load, watch, tiny_reference):
    engine = load(step_tokens=16)
    steps = watch(engine)
    prompts, continuations = random_prompts([70, 1, 5]), random_prompts([1, 90, 33], seed=1)
    for prompt, tokens, scores in zip(prompts, continuations, engine.score(prompts, continuations), strict=True):
        np.testing.assert_allclose(
            scores, chosen(reference_logprobs(tiny_reference, prompt, tokens), tokens), atol=1e-4
        )
    rows = [sum(run.logit_rows for run in runs) for runs in steps]
    assert (sum(rows), max(rows)) == (124, 16)


def test_penalized_greedy_equals_transformers(engine, tiny_reference):
    options = {"max_new_tokens": 30, "min_new_tokens": 20, "repetition_penalty": 1.4}
    stops = engine.generate(PROMPT[:5], SamplingParams(**options))[0].token_ids[3:9]
    expected = tiny_reference.generate(torch.tensor([PROMPT[:5]]), eos_token_id=[2, *stops], pad_token_id=0, **options)
    assert engine.generate(PROMPT[:5], SamplingParams(stop_token_ids=stops, **options))[0].token_ids == (
        expected[0, 5:].tolist()
    )


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_sampled_frequencies_follow_the_filtered_distribution(load, tiny_reference, backend):
    params = SamplingParams(max_new_tokens=1, temperature=1.3, top_k=30, top_p=0.85, n=2000, seed=0)
    processors = [
        transformers.TemperatureLogitsWarper(1.3),
        transformers.TopKLogitsWarper(30),
        transformers.TopPLogitsWarper(0.85),
    ]
    logits = torch.tensor(reference_logits(tiny_reference, [7])[-1:], dtype=torch.float64)
    expected = transformers.LogitsProcessorList(processors)(None, logits).softmax(-1)[0].numpy()
    (result,) = load(backend=backend).generate([7], params)
    counts = np.bincount([each.token_ids[0] for each in result.candidates], minlength=len(expected))
    assert ((counts > 0) == (expected > 0)).all()
    assert scipy.stats.chisquare(counts[expected > 0], params.n * expected[expected > 0]).pvalue > 0.01


def test_seeds_and_positions_draw_independently(load, four_tokens):
    model, folder = four_tokens
    params = [SamplingParams(max_new_tokens=2, temperature=2, ignore_eos=True, seed=seed) for seed in range(2000)]
    drawn = [tuple(result.token_ids) for result in load(source=folder).generate([[3]] * len(params), params)]
    pairs = list(itertools.product(range(4), repeat=2))
    expected = [chosen(scipy.special.softmax(reference_logprobs(model, [3], p) / 2, -1), p).prod() for p in pairs]
    assert scipy.stats.chisquare([drawn.count(pair) for pair in pairs], np.multiply(expected, 2000)).pvalue > 0.01


def test_without_a_seed_each_request_draws_anew(engine):
    results = engine.generate([PROMPT] * 4, SamplingParams(temperature=5, max_new_tokens=20, ignore_eos=True))
    assert len({tuple(result.token_ids) for result in results}) == 4


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("temperature", [1e-299, 1, 1e299])
def test_eos_is_barred_below_the_minimum_at_any_temperature(load, four_tokens, backend, temperature):
    params = SamplingParams(min_new_tokens=4, max_new_tokens=4, temperature=temperature, n=20, seed=0)
    (result,) = load(source=four_tokens[1], backend=backend).generate([3], params)
    assert {token for each in result.candidates for token in each.token_ids} <= {2, 3}


def test_best_of_keeps_the_highest_sums_up_to_eos(load, four_tokens):
    model, folder = four_tokens
    engine, params = load(source=folder), SamplingParams(max_new_tokens=6, temperature=3, seed=1, n=12)
    samples = [each.token_ids for each in engine.generate([3, 2], params)[0].candidates]
    assert len({len(tokens) for tokens in samples}) > 2
    assert engine.generate([3, 2], replace(params, n=1))[0].token_ids == samples[0]
    samples.sort(key=lambda tokens: -chosen(reference_logprobs(model, [3, 2], tokens), tokens).sum())
    best, several = engine.generate([[3, 2]] * 2, [replace(params, n=n, best_of=12) for n in (1, 11)])
    assert (best.token_ids, best.candidates, best.logprobs) == (samples[0], [], None)
    assert [each.token_ids for each in several.candidates] == samples[:11]


@pytest.mark.parametrize("blocks", [None, 2, 5])
def test_wide_beams_equal_exhaustive_search(load, four_tokens, blocks):
    model, folder = four_tokens
    engine, (prompt,) = load(source=folder, blocks=blocks), random_prompts([30], 4)
    bodies = [body for length in range(5) for body in itertools.product([2, 3], repeat=length)]
    endings = [[*body, last] for body in bodies for last in range(4 if len(body) == 4 else 2)]
    totals = [(chosen(reference_logprobs(model, prompt, tokens), tokens).sum(), tokens) for tokens in endings]
    for length_penalty, shortest in itertools.product([-1, 0, 1, 2], [0, 3]):
        ranked = sorted((-total / len(ids) ** length_penalty, ids) for total, ids in totals if len(ids) > shortest)
        params = SamplingParams(
            num_beams=16, n=3, max_new_tokens=5, length_penalty=length_penalty, min_new_tokens=shortest
        )
        (result,) = engine.generate(prompt, params)
        assert [each.token_ids for each in result.candidates] == [ids for _, ids in ranked[:3]]
    assert (engine.info.preemptions > 0) == (blocks is not None)


@pytest.mark.parametrize("mode", [{"n": 4, "temperature": 1}, {"best_of": 4, "temperature": 1}, {"num_beams": 4}])
def test_the_prompt_runs_once_and_its_blocks_are_shared(load, watch, mode):
    engine = load(prefix_caching=False)
    steps = watch(engine)
    engine.generate(PROMPT, SamplingParams(max_new_tokens=10, ignore_eos=True, **mode))
    assert [[len(run.token_ids) for run in runs] for runs in steps] == [[70]] + [[1] * 4] * 9
    for runs in steps[1:]:
        assert all(run.blocks[:2] == steps[0][0].blocks[:2] for run in runs)
        assert len({run.blocks[2] for run in runs}) == 4
    assert engine.info.cache_bytes_used == 6 * engine._runner.block_bytes


@pytest.mark.parametrize(
    "mode",
    [
        {},
        {"top_logprobs": 2, "repetition_penalty": 1.2, "frequency_penalty": 0.05},
        {"temperature": 0.5, "seed": 3, "n": 2},
        {"ignore_eos": False, "min_new_tokens": 25},
    ],
    ids=str,
)
def test_speculation_gives_the_plain_output_in_fewer_steps(load, four_tokens, mode):
    plain, speculating = load(source=four_tokens[1]), load(source=four_tokens[1])
    for length, prompt in enumerate(random_prompts(range(1, 60, 5), 4), start=30):
        params = SamplingParams(**{"max_new_tokens": length, "ignore_eos": True} | mode)
        assert speculating.generate(prompt, replace(params, speculate=True)) == plain.generate(prompt, params)
    assert speculating.info.steps < plain.info.steps
    assert speculating.info.tokens_computed > plain.info.tokens_computed  # Some drafts were wrong.


def test_a_real_model_copies_in_half_the_steps(smollm2):
    sentence = "The ferry had crossed the river at the same place for nearly two hundred years."
    prompt, params = f"{sentence}\n{sentence}\nThe ferry", SamplingParams(stop="hundred ye")
    before = smollm2.info.steps
    (result,) = smollm2.generate(prompt, replace(params, speculate=True))
    assert smollm2.info.steps - before <= len(result.token_ids) / 2
    assert result.text == " had crossed the river at the same place for nearly two "
    assert smollm2.generate(prompt, params) == [result]


def test_a_chat_turn_reuses_the_turns_before(smollm2):
    messages, params = [{"role": "user", "content": "Name three rivers."}], SamplingParams(max_new_tokens=32)
    first = smollm2.chat(messages, params)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And a lake?"}]
    before = smollm2.info.tokens_computed
    second = smollm2.chat(messages, SamplingParams(max_new_tokens=1))
    reused = (first.prompt_tokens + len(first.token_ids) - 1) // 32 * 32
    assert reused > 0
    assert smollm2.info.tokens_computed - before == second.prompt_tokens - reused


def test_a_sampler_string_stands_for_params(engine):
    assert engine.generate([PROMPT] * 2, ["greedy", "top_k(1, t=3)"]) == engine.generate([PROMPT] * 2)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (SamplingParams(stop_token_ids=[211]), "stop_token_ids"),
        (SamplingParams(stop_token_ids=range(211), min_new_tokens=1), "min_new_tokens"),
        (SamplingParams(top_logprobs=212), "top_logprobs"),
        (SamplingParams(min_new_tokens=500, max_new_tokens=500), "min_new_tokens"),
        (SamplingParams(stop="x"), "stop"),
        ("nucleus(3)", "top_p"),
        ({"temperature": 1}, "params"),
    ],
)
def test_params_that_do_not_suit_the_model_are_refused_before_any_work(engine, params, message):
    with pytest.raises(RequestError, match=message):
        engine.generate([[1], PROMPT], [None, params])
    with pytest.raises(RequestError, match=message):
        engine.stream(PROMPT, params)
    assert engine.info.steps == 0


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("generate", ([[1], [2]], [None]), "2 prompts but 1 params"),
        ("generate_iter", ([[1]], "nucleus(3)"), "top_p"),
        ("stream", ([1], SamplingParams(num_beams=2)), "num_beams"),
        ("score", ([[1], [2]], [[1]]), "2 prompts but 1 continuations"),
        ("score", ([[1]], [[]]), "continuation is empty"),
        ("score", ([[1]], [[211]]), "out of range"),
        ("score", ([[1] * 500], [[1] * 14]), "513 tokens.* 512"),
    ],
)
def test_a_bad_call_is_refused_at_once(engine, method, arguments, message):
    with pytest.raises(RequestError, match=message):
        getattr(engine, method)(*arguments)
    assert engine.info.steps == 0
