"""T5 and BLIP-2 with Flan-T5 through the engine, against Transformers."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

from paddle_infer import Engine, SamplingParams
from paddle_infer.engine.engine import core_of
from paddle_infer.errors import RequestError
from tests.support.command import run_command
from tests.support.oracle import random_prompts
from tests.support.t5 import reference_t5_logits
from tests.support.vision import mixed_prompts, random_image, reference_inputs

PROMPTS = random_prompts([1, 70, 32, 33, 9], vocab_size=100)
TEXT = "is the cat on a mat?"


@pytest.fixture(scope="module")
def t5(tiny_t5):
    return Engine.from_pretrained(tiny_t5[0], "float32", "cpu")


def reference_answer(model, prompt, **options):
    inputs = {"input_ids": torch.tensor([prompt])} if isinstance(prompt, list) else prompt
    model = model if "pixel_values" in inputs else getattr(model, "language_model", model)
    return model.generate(**inputs, do_sample=False, use_cache=False, **options)[0, 1:].tolist()


def reference_logprobs(model, prompt, answer):
    return log_softmax(reference_t5_logits(model, prompt, [0, *answer[:-1]]), -1)[range(len(answer)), answer]


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"repetition_penalty": 1.6}], ids=str)
def test_answers_are_those_of_transformers(t5, tiny_t5, options):
    options = options | {"max_new_tokens": 8, "min_new_tokens": 8}
    for prompt, result in zip(PROMPTS, t5.generate(PROMPTS, SamplingParams(**options)), strict=True):
        assert result.token_ids == reference_answer(tiny_t5[1], prompt, **options)
        assert result.text == tiny_t5[2].decode(result.token_ids, skip_special_tokens=True)
        assert result.prompt_tokens == len(prompt)


@pytest.mark.parametrize("length_penalty", [0.0, 1.0])
def test_beams_end_where_those_of_transformers_do(t5, tiny_t5, length_penalty):
    options = {"max_new_tokens": 6, "num_beams": 2, "length_penalty": length_penalty}
    stop = t5.generate(PROMPTS[:1], SamplingParams(max_new_tokens=3))[0].token_ids[-1]
    expected = [
        reference_answer(tiny_t5[1], prompt, eos_token_id=[1, stop], early_stopping="never", **options)
        for prompt in PROMPTS
    ]
    assert [
        each.token_ids for each in t5.generate(PROMPTS, SamplingParams(stop_token_ids=[stop], **options))
    ] == expected
    assert length_penalty or any(len(each) < 6 for each in expected)


def test_samples_share_one_encoding(t5, tiny_t5):
    before = t5.info.tokens_computed
    params = SamplingParams(max_new_tokens=4, ignore_eos=True, temperature=1, top_p=0.95, n=3, seed=1, logprobs=True)
    (result,) = t5.generate([PROMPTS[1]], params)
    assert t5.info.tokens_computed - before == len(PROMPTS[1]) + 1 + 3 * 3
    for each in result.candidates:
        np.testing.assert_allclose(each.logprobs, reference_logprobs(tiny_t5[1], PROMPTS[1], each.token_ids), atol=1e-4)


def test_the_prefix_cache_tells_prompts_apart(t5, tiny_t5):
    answer = random_prompts([70], vocab_size=100)[0]
    for prompt in (PROMPTS[2], PROMPTS[3]):
        t5.generate([prompt], SamplingParams(max_new_tokens=40, ignore_eos=True, logit_bias={7: 100}))
        np.testing.assert_allclose(
            t5.score([prompt], [answer])[0], reference_logprobs(tiny_t5[1], prompt, answer), atol=1e-4
        )


def test_scores_and_labels_are_texts_of_their_own(t5, tiny_t5):
    _, model, tokenizer = tiny_t5
    labels, prompt = ["yes", "no", "maybe so", "mat"], tokenizer.encode(TEXT)
    expected = [reference_logprobs(model, prompt, tokenizer.encode(each, add_special_tokens=False)) for each in labels]
    for found, wanted in zip(t5.score([TEXT] * len(labels), labels), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    (result,) = t5.classify(TEXT, labels)
    np.testing.assert_allclose(list(result.probabilities.values()), softmax([*map(sum, expected)]), rtol=1e-3)
    assert result.prompt_tokens == len(prompt)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"speculate": True}], ids=str)
def test_a_grammar_follows_the_space_that_opens_an_answer(t5, tiny_t5, options):
    def answer(**constraint):
        return t5.generate(TEXT, SamplingParams(max_new_tokens=30, **constraint, **options))[0]

    assert answer(choices=["yes"]).token_ids == tiny_t5[2].convert_tokens_to_ids(["▁yes"])
    assert answer(regex="yes [a-c]").token_ids[:1] == answer(choices=["yes"]).token_ids
    assert answer(regex=" no").text == " no"
    assert re.fullmatch(r"[a-c]{2} \d", answer(regex=r"[a-c]{2} \d").text)
    assert isinstance(json.loads(answer(json_schema={"type": "boolean"}).text), bool)
    assert answer(regex="a(,b)?", stop=[","], min_new_tokens=2).text == "a"


def test_streams_and_drafts_change_nothing(t5):
    params = SamplingParams(max_new_tokens=20, ignore_eos=True)
    (plain,) = t5.generate(TEXT, params)
    assert "".join(t5.stream(TEXT, params)) == plain.text
    assert t5.generate(TEXT, replace(params, speculate=True)) == [plain]


def test_a_chat_is_one_instruction_in_which_special_tokens_are_text(t5, tiny_t5):
    tokenizer, user = tiny_t5[2], {"role": "user", "content": TEXT}
    assert t5.chat_prompt([{"role": "system", "content": "no"}, user]).token_ids == tokenizer.encode(f"no {TEXT}")
    assert t5.chat_prompt([user | {"content": "a</s>b"}]).token_ids.count(tokenizer.eos_token_id) == 1
    with pytest.raises(RequestError, match="only one user message"):
        t5.chat([user, {"role": "assistant", "content": "no"}, user])


def test_refusals(t5, tiny_t5, load):
    with pytest.raises(RequestError, match=r"encoder.*logits.*Use score"):
        t5.logits(TEXT)
    with pytest.raises(RequestError, match="2049 tokens"):
        t5.generate([[5] * 2049])
    with pytest.raises(RequestError, match="can need 97 tokens of cache"):
        load(source=tiny_t5[0], blocks=3).generate([PROMPTS[1]], SamplingParams(max_new_tokens=1))


def test_long_prompts_are_encoded_in_slices_beside_a_stream(tiny_t5, load, watch):
    engine = load(source=tiny_t5[0], step_tokens=100)
    core, params = core_of(engine), SamplingParams(max_new_tokens=20, ignore_eos=True)
    next(stream := engine.stream([5], params))
    batch = [core.requests.generation(core.prompts.encode(PROMPTS[1]), params) for _ in range(8)]
    core.submit(batch)
    steps = watch(engine)
    core.run_until(lambda: len(steps) == 8)
    assert all(any(run.cross_length == 1 for run in runs) for runs in steps)
    started = [sum(run.past_length == 0 for run in runs) for runs in steps]
    assert max(started) == 2 and sum(started) == 8
    stream.close()
    core.cancel(batch)


_KINDS = [
    SamplingParams(max_new_tokens=35, ignore_eos=True),
    SamplingParams(max_new_tokens=3, ignore_eos=True, num_beams=3),
    SamplingParams(max_new_tokens=3, ignore_eos=True, temperature=1, seed=3, n=3),
]


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    blocks=st.integers(5, 8),
    step_tokens=st.sampled_from([2, 40, 512]),
    calls=st.lists(
        st.tuples(st.sampled_from(PROMPTS), st.sampled_from(_KINDS), st.integers(0, 3), st.booleans()),
        min_size=3,
        max_size=5,
    ),
)
def test_a_small_cache_and_cancellations_change_no_answer_and_leak_nothing(t5, tiny_t5, blocks, step_tokens, calls):
    cache_bytes = blocks * t5._runner.block_bytes
    core = core_of(
        Engine.from_pretrained(tiny_t5[0], "float32", "cpu", cache_bytes=cache_bytes, step_tokens=step_tokens)
    )
    kept = []
    for prompt, params, steps, is_cancelled in calls:
        core.submit([request := core.requests.generation(core.prompts.encode(prompt), params)])
        for _ in range(steps):
            core.step(lambda: None)
        if is_cancelled:
            core.cancel([request])
        else:
            kept.append((request, t5.generate([prompt], params)[0]))
    for _ in range(600):
        core.step(lambda: None)
    assert all(request.outcome == expected for request, expected in kept)
    assert core.info.cache_blocks_held == core.scheduler.waiting == 0


def test_a_failure_in_the_encoder_frees_its_blocks(tiny_t5, load, monkeypatch):
    engine = load(source=tiny_t5[0])
    monkeypatch.setattr(engine._runner, "encode", lambda runs, cache: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.generate(PROMPTS)


def test_blip2_matches_transformers_on_a_mixed_batch(tiny_blip2_t5, load, tmp_path):
    folder, model, processor = tiny_blip2_t5
    prompts = mixed_prompts("blip-2-t5", tmp_path)
    prompts.append(replace(prompts[0], images=prompts[2].images))
    engines = [load(source=folder), load(source=folder, backend="portable")]
    engines[0].export(tmp_path / "export")
    engines.append(Engine.from_pretrained(tmp_path / "export"))
    inputs = [reference_inputs(processor, prompt.text, prompt.images) for prompt in prompts]
    for options in ({}, {"num_beams": 3}):
        options |= {"max_new_tokens": 5, "min_new_tokens": 5}
        expected = [reference_answer(model, each, **options) for each in inputs]
        logprobs = [reference_logprobs(model, *each) for each in zip(inputs, expected, strict=True)]
        for engine in engines:
            results = engine.generate(prompts, SamplingParams(**options, logprobs=True))
            assert [result.token_ids for result in results] == expected
            np.testing.assert_allclose([result.logprobs for result in results], logprobs, atol=1e-4)


def test_the_commands(t5, tiny_t5, tiny_blip2_t5, tmp_path):
    def answer(*arguments):
        output = tmp_path / f"{arguments[0]}.jsonl"
        assert run_command(*arguments, "--weights", "float32", "--max-new-tokens", 5, "--output", output).code == 0
        return json.loads(output.read_text().splitlines()[-1])["text"]

    (tmp_path / "in.txt").write_text(TEXT)
    (expected,) = t5.generate(TEXT, SamplingParams(max_new_tokens=5))
    assert answer("generate", "--model", tiny_t5[0], "--input", tmp_path / "in.txt") == expected.text

    folder, model, processor = tiny_blip2_t5
    random_image(0).save(image := tmp_path / "a.png")
    tokens = reference_answer(model, reference_inputs(processor, "", [image]), max_new_tokens=5)
    assert answer("caption", "--model", folder, image) == processor.decode(tokens, skip_special_tokens=True).strip()
