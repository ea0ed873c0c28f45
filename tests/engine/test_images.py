"""Prompts with images go through batching, chunking, caching and every decoding mode as text does."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pytest
import scipy

from paddle_infer import Prompt, RequestError, SamplingParams
from tests.support.vision import (
    build,
    mixed_prompts,
    random_image,
    reference_image_logits,
    reference_inputs,
)

GREEDY = SamplingParams(max_new_tokens=40, ignore_eos=True, logprobs=True)
MODES = [
    GREEDY,
    replace(GREEDY, temperature=1.2, top_p=0.9, seed=5, n=2, best_of=3),
    replace(GREEDY, num_beams=3, n=2, max_new_tokens=12),
    replace(GREEDY, speculate=True, repetition_penalty=0.5, frequency_penalty=0.1),
]


class Checkpoint(NamedTuple):
    family: str
    folder: Any
    model: Any
    processor: Any
    prompts: list

    def logprobs(self, prompt, tokens):
        """Transformers' distribution for each of the tokens."""
        inputs = reference_inputs(self.processor, prompt.text, prompt.images)
        logits = reference_image_logits(self.model, inputs, tokens[:-1])[-len(tokens) :]
        return scipy.special.log_softmax(logits.astype(float), -1)

    def scores(self, prompt, tokens):
        return self.logprobs(prompt, tokens)[np.arange(len(tokens)), tokens]


@pytest.fixture(scope="module", params=["blip-2", "paligemma2", "idefics", "idefics3"])
def checkpoint(request, tmp_path_factory):
    family, folder = request.param, tmp_path_factory.mktemp("vision")
    return Checkpoint(family, folder, *build(family, folder), mixed_prompts(family, folder))


@pytest.fixture
def load(load, checkpoint):
    return lambda weights="float32", **options: load(weights, source=checkpoint.folder, threads=1, **options)


@pytest.mark.parametrize("weights", ["float32", "int8"])
def test_batched_chunked_and_preempted_equal_alone(load, checkpoint, weights):
    prompts = checkpoint.prompts * 2
    modes = [MODES[index] for index in (0, 1, 2, 3, 2, 3, 1, 2)][: len(prompts)]
    cold = load(weights, prefix_caching=False)
    alone = [cold.generate(prompt, params)[0] for prompt, params in zip(prompts, modes, strict=True)]
    assert cold.generate(prompts, modes) == alone
    assert load(weights, step_tokens=5).generate(prompts, modes) == alone
    blocks = max(result.prompt_tokens for result in alone) // 32 + 3
    for prefix_caching in (False, True):
        tight = load(weights, blocks=blocks, step_tokens=50, prefix_caching=prefix_caching)
        assert tight.generate(prompts, modes) == alone
        assert tight.info.preemptions > 0


def test_logits_do_not_depend_on_the_batch_or_the_chunks(load, checkpoint):
    whole, chunked = load(), load(step_tokens=5)
    for prompt, logits in zip(checkpoint.prompts, chunked.logits(checkpoint.prompts), strict=True):
        np.testing.assert_array_equal(logits, whole.logits(prompt)[0])


def test_the_portable_ops_chunk_and_preempt_too(load, checkpoint):
    prompts, params = checkpoint.prompts[::-1], replace(GREEDY, max_new_tokens=4, num_beams=3)
    expected = load().generate(prompts, params)
    blocks = (max(result.prompt_tokens for result in expected) + 2) // 32 + 1
    portable = load(backend="portable", blocks=blocks, step_tokens=23)
    assert [each.token_ids for each in portable.generate(prompts, params)] == [each.token_ids for each in expected]
    assert portable.info.preemptions > 0


def test_every_mode_reports_transformers_logprobs(load, checkpoint):
    prompt = checkpoint.prompts[-1]
    for result in load().generate([prompt] * len(MODES), MODES):
        for each in result.candidates or [result]:
            np.testing.assert_allclose(each.logprobs, checkpoint.scores(prompt, each.token_ids), atol=1e-4)


def test_beams_find_what_a_search_on_transformers_finds(load, checkpoint):
    prompt, beams = checkpoint.prompts[-1], [(0.0, [])]
    for _ in range(3):
        following = [(total + checkpoint.logprobs(prompt, [*tokens, 0])[-1], tokens) for total, tokens in beams]
        best = [(totals[new], [*tokens, int(new)]) for totals, tokens in following for new in totals.argsort()[-3:]]
        beams = sorted(best, reverse=True)[:3]
    (result,) = load().generate(prompt, SamplingParams(num_beams=3, n=3, max_new_tokens=3, ignore_eos=True))
    assert [each.token_ids for each in result.candidates] == [tokens for _, tokens in beams]


def test_speculation_gives_the_plain_output_in_fewer_steps(load, checkpoint):
    plain, speculating, prompt = load(), load(), checkpoint.prompts[0]
    params = replace(GREEDY, max_new_tokens=80, frequency_penalty=-2)  # Makes the model repeat itself.
    assert speculating.generate(prompt, replace(params, speculate=True)) == plain.generate(prompt, params)
    assert speculating.info.steps < plain.info.steps


def test_streams_and_generate_iter_equal_generate(load, checkpoint):
    engine, prompts = load(), checkpoint.prompts
    expected = engine.generate(prompts, GREEDY)
    chunks = list(engine.stream(prompts[-1], GREEDY))
    assert ("".join(chunks), chunks[-1].result) == (expected[-1].text, expected[-1])
    broken, *results = engine.generate_iter([Prompt("A", images=[b"no image"]), *prompts * 4], GREEDY)
    assert isinstance(broken, RequestError)
    assert results == expected * 4


def test_scores_match_transformers(load, checkpoint):
    prompts, tokens = checkpoint.prompts, list(range(10, 50))
    for prompt, scores in zip(prompts, load(step_tokens=16).score(prompts, [tokens] * len(prompts)), strict=True):
        np.testing.assert_allclose(scores, checkpoint.scores(prompt, tokens), atol=1e-4)


def test_the_prefix_cache_tells_images_apart(load):
    engine, cold, params = load(), load(prefix_caching=False), replace(GREEDY, max_new_tokens=1)
    edited = random_image(0)
    edited.paste((255, 0, 255), (38, 26, 41, 29))
    results, work = [], []
    for image in (random_image(0), random_image(1), edited, random_image(0)):
        prompt, before = Prompt("Say what you see. " * 5, images=[image]), engine.info.tokens_computed
        results += engine.generate(prompt, params)
        work.append(engine.info.tokens_computed - before)
        assert results[-1:] == cold.generate(prompt, params)
    assert len({result.logprobs[0] for result in results}) == 3
    # PaliGemma's prompt is one bidirectional whole, which is never reused in part.
    length = results[0].prompt_tokens
    assert work[:2] == [length] * 2
    assert work[3] == (length if engine.info.family == "paligemma" else (length - 1) % 32 + 1)


def test_two_questions_about_one_image_run_the_tower_once(load, checkpoint):
    engine, cold, params = load(), load(prefix_caching=False), replace(GREEDY, max_new_tokens=2)
    prompts = [Prompt("Say what you see. " * 5 + ending, images=[random_image(0)]) for ending in ("Be brief", "Go on")]
    for prompt in prompts:
        assert engine.generate(prompt, params) == cold.generate(prompt, params)
    assert engine.info.tiles_encoded == (5 if checkpoint.family == "idefics3" else 1)


@pytest.mark.parametrize("checkpoint", ["idefics"], indirect=True)
def test_cross_attention_keys_and_values_are_computed_once_and_shared_by_beams(load, checkpoint, monkeypatch):
    engine, steps = load(), []
    forward = engine._runner._forward

    def recording(inputs):
        steps.append((inputs["memory"].shape, inputs["memory_spans"].tolist()))
        return forward(inputs)

    monkeypatch.setattr(engine._runner, "_forward", recording)
    engine.generate(checkpoint.prompts[0], replace(GREEDY, num_beams=4, max_new_tokens=6))
    assert engine.info.tiles_encoded == 1
    # One copy of the 7 latents' keys and values, for 2 cross-attention layers 54 wide, serves all 4 beams.
    assert steps[1:] == [([1 + 7, 2 * 2 * 54], [[1, 7]] * 4)] * 5  # The first row is a filler.


def test_a_grammar_holds_for_answers_about_images(load, checkpoint):
    modes = [SamplingParams(regex="[a-z]{3}", **mode) for mode in ({}, {"num_beams": 2})]
    for result in load().generate(checkpoint.prompts[:2], modes):
        assert re.fullmatch("[a-z]{3}", result.text) and result.finish_reason == "stop"
