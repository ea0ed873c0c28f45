"""How work is divided never changes an answer. On the native ops it does not change a bit."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest

from paddle_infer import Engine, NumericalError, Prompt, RequestError, Result, SamplingParams
from paddle_infer.specs import WEIGHT_FORMATS
from tests.support.oracle import TINY_LLAMA, random_model, random_prompts, reference_greedy

PROMPTS = random_prompts([70, 1, 33, 150, 32, 9, 64])
GREEDY = SamplingParams(max_new_tokens=40, ignore_eos=True, top_logprobs=3)
SAMPLED = replace(GREEDY, temperature=1.2, top_p=0.9, seed=5)
MODES = [
    replace(GREEDY, speculate=True, repetition_penalty=0.7),
    SAMPLED,
    replace(SAMPLED, n=2, best_of=4, top_k=20, ignore_eos=False),
    replace(GREEDY, num_beams=3, n=2, max_new_tokens=12),
    replace(GREEDY, num_beams=4, length_penalty=1, stop_token_ids=[5, 6], min_new_tokens=3),
    replace(SAMPLED, min_p=0.05, frequency_penalty=0.4, presence_penalty=0.2, speculate=True),
    GREEDY,
]
each_format = pytest.mark.parametrize("weights", WEIGHT_FORMATS)


@pytest.fixture(scope="module")
def alone(tiny_folder):
    """The results in a weight format when each request runs by itself, whole, on one thread and a cold cache."""

    @functools.cache
    def alone(weights):
        engine = Engine.from_pretrained(tiny_folder, weights, "cpu", threads=1, prefix_caching=False)
        return [engine.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, MODES, strict=True)]

    return alone


def token_ids(results):
    return [[each.token_ids for each in result.candidates or [result]] for result in results]


def embeddings(seed, rows=70):
    return np.random.default_rng(seed).normal(size=(rows, TINY_LLAMA["hidden_size"])).astype(np.float32)


@each_format
def test_batched_equals_alone_in_any_order(load, alone, weights):
    engine, expected = load(weights, prefix_caching=False), alone(weights)
    assert engine.generate(PROMPTS, MODES) == expected
    assert engine.generate(PROMPTS[::-1], MODES[::-1]) == expected[::-1]


@each_format
@pytest.mark.parametrize("options", [{"step_tokens": 1}, {"step_tokens": 37}, {"threads": 2}, {"threads": 3}], ids=str)
def test_chunks_and_threads_change_nothing(load, watch, alone, weights, options):
    whole, other = load(weights, threads=1), load(weights, **{"threads": 1} | options)
    steps = watch(other)
    assert other.generate(PROMPTS, MODES) == alone(weights)
    for actual, expected in zip(other.logits(PROMPTS), whole.logits(PROMPTS), strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert max(sum(len(run.token_ids) for run in runs) for runs in steps) <= options.get("step_tokens", 512)


@each_format
@pytest.mark.parametrize(("prefix_caching", "blocks"), [(False, 6), (True, 6), (True, 9)])
def test_preempted_equals_uninterrupted(load, alone, weights, prefix_caching, blocks):
    tight = load(weights, blocks=blocks, prefix_caching=prefix_caching, step_tokens=50)
    assert tight.generate(PROMPTS, MODES) == alone(weights)
    assert tight.info.preemptions > 0
    assert tight.info.cache_bytes_used <= tight.info.cache_bytes


@each_format
def test_a_cached_prefix_equals_a_cold_one(load, alone, weights):
    engine, cold = load(weights), load(weights, prefix_caching=False)
    (first,) = engine.generate(PROMPTS[3], GREEDY)
    follow_up = PROMPTS[3] + first.token_ids + [7, 8, 9]
    before = engine.info.tokens_computed
    assert engine.generate(follow_up, GREEDY) == cold.generate(follow_up, GREEDY)
    assert cold.info.tokens_computed - (engine.info.tokens_computed - before) == 160
    assert engine.generate(PROMPTS, MODES) == engine.generate(PROMPTS, MODES) == alone(weights)
    np.testing.assert_array_equal(engine.logits(follow_up)[0], cold.logits(follow_up)[0])
    assert engine.score(PROMPTS[3], first.token_ids) == [first.logprobs]


def test_all_modes_mix_on_an_export(engine, load, alone, tmp_path):
    engine.export(tmp_path / "export")
    exported = load(source=tmp_path / "export", blocks=7)
    assert exported.generate(PROMPTS, MODES) == alone("float32")
    assert exported.info.exported and exported.info.preemptions > 0


def test_all_modes_mix_on_the_portable_ops(load, alone):
    portable = load(backend="portable", blocks=7, step_tokens=50)
    assert token_ids(portable.generate(PROMPTS, MODES)) == token_ids(alone("float32"))
    assert portable.info.preemptions > 0


def test_greedy_tokens_equal_transformers(engine, tiny_reference):
    results = engine.generate(PROMPTS, replace(GREEDY, max_new_tokens=6))
    assert [result.token_ids for result in results] == [reference_greedy(tiny_reference, ids, 6) for ids in PROMPTS]


def test_a_ragged_batch_costs_only_its_tokens(engine, watch, monkeypatch):
    steps, shapes, forward = watch(engine), [], engine._runner._forward

    def measuring(inputs):
        shapes.append((inputs["token_ids"].shape, inputs["wanted_rows"].shape))
        return forward(inputs)

    monkeypatch.setattr(engine._runner, "_forward", measuring)
    engine.generate(random_prompts([300, 10, 1]), SamplingParams(max_new_tokens=1))
    assert [[len(run.token_ids) for run in runs] for runs in steps] == [[300, 10, 1]]
    assert shapes == [([311], [3])]
    assert engine.info.tokens_computed == 311


def test_requests_join_and_leave_at_each_step(load, watch):
    engine = load(step_tokens=8)
    steps = watch(engine)
    engine.generate(random_prompts([3, 14, 2]), [replace(GREEDY, max_new_tokens=count) for count in (4, 1, 3)])
    assert [[len(run.token_ids) for run in runs] for runs in steps] == [[3, 5], [1, 7], [1, 2, 2], [1, 1], [1]]


def test_any_eos_stops_unless_it_is_ignored_or_too_early(engine, load, tmp_path):
    (free,) = engine.generate(PROMPTS[0], GREEDY)
    early, late = list(dict.fromkeys(free.token_ids))[2:4]
    end = free.token_ids.index(early) + 1
    random_model("llama", **TINY_LLAMA, eos_token_id=[late, early]).save_pretrained(tmp_path)
    params = [
        SamplingParams(),
        SamplingParams(max_new_tokens=end, min_new_tokens=end - 1),
        SamplingParams(max_new_tokens=end - 1),
        GREEDY,
        SamplingParams(max_new_tokens=end, min_new_tokens=end),
    ]
    *results, barred = load(source=tmp_path).generate([PROMPTS[0]] * 5, params)
    assert [(result.token_ids, result.finish_reason) for result in results] == [
        (free.token_ids[:end], "stop"),
        (free.token_ids[:end], "stop"),
        (free.token_ids[: end - 1], "length"),
        (free.token_ids, "length"),
    ]
    runner_up = next(token for token in free.top_logprobs[end - 1] if token not in (early, late))
    assert barred.token_ids == [*free.token_ids[: end - 1], runner_up]


@pytest.mark.parametrize("length", [505, 512])
def test_generation_ends_with_the_context(engine, watch, length):
    steps = watch(engine)
    modes = [replace(GREEDY, **mode) for mode in ({}, {"speculate": True}, {"num_beams": 2})]
    for result in engine.generate([([3, 4] * 256)[:length]] * 3, modes):
        assert (len(result.token_ids), result.finish_reason) == (513 - length, "length")
    assert max(run.past_length + len(run.token_ids) for runs in steps for run in runs) == 512


def test_embeddings_of_tokens_act_as_the_tokens(load, tiny_reference):
    engine, prompt = load(step_tokens=17), PROMPTS[0]
    rows = tiny_reference.get_input_embeddings().weight.detach().numpy()[prompt]
    results = engine.generate([prompt, Prompt(embeds=rows), Prompt(embeds=rows[:40], token_ids=prompt[40:])], GREEDY)
    assert results[0] == results[1] == results[2]


def test_the_prefix_cache_tells_embeddings_apart(engine, load):
    cold, params = load(prefix_caching=False), replace(GREEDY, max_new_tokens=1)
    edited = embeddings(0)
    edited[40, 3] += 1
    for rows, work in ((embeddings(0), 70), (embeddings(1), 70), (embeddings(0), 6), (edited, 38)):
        before = engine.info.tokens_computed
        assert engine.generate(Prompt(embeds=rows), params) == cold.generate(Prompt(embeds=rows), params)
        assert engine.info.tokens_computed - before == work


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "empty"),
        ("", "empty"),
        ([1, 211], "211 is out of range"),
        ([-1], "-1 is out of range"),
        ([1.0], "integers"),
        ([1] * 513, "513 tokens.* 512"),
        ("text", "no tokenizer"),
        (None, "empty"),
        (Prompt(embeds=np.zeros((2, 3))), "embeds"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_work(engine, prompt, message):
    with pytest.raises(RequestError, match=f"^Prompt 1: .*{message}"):
        engine.generate([[1, 2], prompt])
    assert engine.info.steps == 0


@pytest.mark.parametrize("prompts", [{"role": "user"}, {1, 2}, b"abc", np.array(3)], ids=str)
def test_what_is_no_list_of_prompts_is_not_taken_for_one(engine, prompts):
    with pytest.raises(RequestError, match=r"^Expected a string"):
        engine.generate(prompts)


def test_a_lone_prompt_is_a_batch_of_one(engine):
    expected = engine.generate([[4, 5]], GREEDY)
    for prompts in ([4, 5], (4, 5), np.array([4, 5]), np.array([[4, 5]]), Prompt(token_ids=[4, 5])):
        assert engine.generate(prompts, GREEDY) == list(engine.generate_iter(prompts, GREEDY)) == expected
    assert engine.generate([]) == []


def test_each_prompt_of_an_iterator_may_have_its_own_params(engine):
    prompts, params = [[4, 5]] * 3, [replace(GREEDY, temperature=1, seed=seed) for seed in range(3)]
    assert list(engine.generate_iter(iter(prompts), iter(params))) == engine.generate(prompts, params)
    for wrong, message in ((params[:2], "more prompts than params"), (params * 2, "more params than prompts")):
        with pytest.raises(RequestError, match=message):
            list(engine.generate_iter(prompts, wrong))


def test_a_request_that_cannot_fit_the_cache_is_refused(load):
    engine = load(blocks=2)
    assert len(engine.generate([1] * 25, GREEDY)[0].token_ids) == 40
    with pytest.raises(RequestError, match=r"65 tokens.* 64\. Raise cache_bytes"):
        engine.generate([1] * 26, GREEDY)


@pytest.mark.parametrize(
    ("name", "value"),
    [("cache_bytes", 10), ("cache_bytes", 2**62), ("step_tokens", 0), ("threads", 0), ("prefix_caching", "no")],
)
def test_a_bad_option_is_refused_by_name(load, name, value):
    with pytest.raises(RequestError, match=name):
        load(**{name: value})


@pytest.fixture(scope="module")
def overflowing_folder(tmp_path_factory):
    """The token 0 overflows to NaN in the first layer's keys and values, and no logit ever favours it."""
    model, folder = random_model("llama", **TINY_LLAMA), tmp_path_factory.mktemp("overflowing")
    model.lm_head.weight.data[0] = 0
    model.model.embed_tokens.weight.data[:, 0] = 0
    model.model.embed_tokens.weight.data[0, 0] = 1e3
    model.model.layers[0].input_layernorm.weight.data[0] = 3e38
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize(
    "mode", [{}, {"temperature": 1, "top_k": 5, "seed": 1, "n": 2}, {"num_beams": 2}, {"logprobs": True}], ids=str
)
def test_non_finite_logits_fail_only_their_own_request(load, overflowing_folder, backend, mode):
    engine = load(backend=backend, source=overflowing_folder, blocks=5)
    params, good, bad = SamplingParams(max_new_tokens=4, **mode), [[5, 6, 7], [9] * 40], [0] * 60
    expected = token_ids(engine.generate(good, params))
    first, failure, last = engine.generate_iter([good[0], bad, good[1]], params)
    assert isinstance(failure, NumericalError)
    assert token_ids([first, last]) == expected
    for call in (engine.generate, engine.logits, lambda prompts: engine.score(prompts, [[1], [1]])):
        with pytest.raises(NumericalError, match=r"^Prompt 1: .*non-finite"):
            call([[5], [0] * 30])
    engine.generate_iter([bad], params).__next__()
    assert token_ids(engine.generate(good * 2, params)) == expected * 2  # In blocks that held NaN.


def test_generate_iter_keeps_order_and_yields_errors_in_place(engine):
    outcomes = list(engine.generate_iter(iter([*PROMPTS[:2], [], *PROMPTS[2:]]), SAMPLED))
    assert isinstance(outcomes.pop(2), RequestError)
    assert outcomes == engine.generate(PROMPTS, SAMPLED)


def test_generate_iter_reads_an_endless_source_lazily(engine):
    source = itertools.count()
    outcomes = engine.generate_iter(([index % 200, 1] for index in source), SamplingParams(max_new_tokens=2))
    assert all(isinstance(outcome, Result) for outcome in itertools.islice(outcomes, 600))
    assert next(source) <= 600 + 512
    outcomes.close()
    assert engine.info.cache_blocks_held == 0
