"""Rotary positions on three axes go through batching, chunks, prefix reuse, pre-emption, beams and drafts."""

from dataclasses import replace

import numpy as np
import pytest
import scipy

from paddle_infer import Prompt, SamplingParams
from tests.support.paddleocr import IMAGE_TEXT, reference_inputs, reference_logits
from tests.support.vision import random_image

GREEDY = SamplingParams(max_new_tokens=24, ignore_eos=True, logprobs=True)
MODES = [
    GREEDY,
    replace(GREEDY, temperature=1.2, top_p=0.9, seed=5, n=2, best_of=3),
    replace(GREEDY, num_beams=3, n=2, max_new_tokens=12),
    replace(GREEDY, speculate=True, frequency_penalty=-2),
]
WIDE, TALL, SMALL = random_image(0, 168, 112), random_image(1, 56, 196), random_image(2, 30, 41)
PROMPTS = [
    Prompt(f"Read {IMAGE_TEXT} and {IMAGE_TEXT}{IMAGE_TEXT} aloud", images=[WIDE, SMALL, TALL]),
    Prompt(f"{IMAGE_TEXT}OCR:", images=[TALL]),
    Prompt(f"A long lead puts this across blocks: {IMAGE_TEXT}OCR:", images=[WIDE]),
    Prompt(f"{IMAGE_TEXT}Table:", images=[SMALL]),
    Prompt("No image at all", images=[]),
]


@pytest.fixture
def load(load, tiny_paddleocr):
    return lambda **options: load(source=tiny_paddleocr[0], threads=1, **options)


@pytest.fixture
def reference(tiny_paddleocr):
    """Transformers' logits for a prompt, and for tokens after it."""
    _, model, processor = tiny_paddleocr
    return lambda prompt, tokens=(): reference_logits(
        model, reference_inputs(processor, prompt.text, prompt.images), tokens
    )


def logprobs_after(reference, prompt, tokens):
    return scipy.special.log_softmax(reference(prompt, tokens[:-1])[-len(tokens) :].astype(float), -1)


def assert_reports_transformers_logprobs(reference, prompt, result):
    for each in result.candidates or [result]:
        expected = logprobs_after(reference, prompt, each.token_ids)[np.arange(len(each.token_ids)), each.token_ids]
        np.testing.assert_allclose(each.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize(("backend", "step_tokens"), [("cpu", 512), ("cpu", 5), ("portable", 37)])
def test_logits_match_transformers_in_a_batch_and_in_chunks(load, reference, backend, step_tokens):
    for prompt, logits in zip(PROMPTS, load(backend=backend, step_tokens=step_tokens).logits(PROMPTS), strict=True):
        np.testing.assert_allclose(logits, reference(prompt), atol=1e-4)


def test_greedy_tokens_are_those_that_transformers_generates(load, tiny_paddleocr):
    _, model, processor = tiny_paddleocr
    for prompt, result in zip(PROMPTS[:2], load().generate(PROMPTS, GREEDY), strict=False):
        inputs = reference_inputs(processor, prompt.text, prompt.images)
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=24, eos_token_id=None, pad_token_id=0)
        assert result.token_ids == expected[0, -24:].tolist()


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_every_mode_survives_preemption(load, reference, prefix_caching):
    prompts, modes = PROMPTS[:4] + PROMPTS[:4][::-1], MODES * 2
    tight = load(blocks=5, step_tokens=50, prefix_caching=prefix_caching)
    results = tight.generate(prompts, modes)
    assert tight.info.preemptions > 0
    cold = load(prefix_caching=False)
    for prompt, params, result in zip(prompts, modes, results, strict=True):
        assert cold.generate(prompt, params) == [result]
        if not params.frequency_penalty:
            assert_reports_transformers_logprobs(reference, prompt, result)


def test_beams_find_what_a_search_on_transformers_finds(load, reference):
    prompt, beams = PROMPTS[0], [(0.0, [])]
    for _ in range(3):
        following = [(total + logprobs_after(reference, prompt, [*tokens, 0])[-1], tokens) for total, tokens in beams]
        best = [(totals[new], [*tokens, int(new)]) for totals, tokens in following for new in totals.argsort()[-3:]]
        beams = sorted(best, reverse=True)[:3]
    (result,) = load().generate(prompt, SamplingParams(num_beams=3, n=3, max_new_tokens=3, ignore_eos=True))
    assert [each.token_ids for each in result.candidates] == [tokens for _, tokens in beams]


def test_accepted_drafts_have_transformers_logprobs(load, reference):
    engine, params = load(), replace(GREEDY, max_new_tokens=60, speculate=True, frequency_penalty=-2)
    (result,) = engine.generate(PROMPTS[0], params)
    assert engine.info.steps < 50
    assert_reports_transformers_logprobs(reference, PROMPTS[0], result)


def test_a_second_question_reuses_the_features_and_the_prefix(load, reference):
    engine, work = load(), []
    for question in ("Be brief", "Go on"):
        prompt, before = replace(PROMPTS[0], text=PROMPTS[0].text + question), engine.info.tokens_computed
        (result,) = engine.generate(prompt, GREEDY)
        assert_reports_transformers_logprobs(reference, prompt, result)
        work.append(result.prompt_tokens + 23 - (engine.info.tokens_computed - before))
    assert (engine.info.tiles_encoded, work) == (3, [0, 64])


def test_the_same_pixels_in_another_shape_share_no_prefix(load, reference):
    engine = load()
    for size in ((168, 112), (112, 168)):
        prompt = Prompt(f"{IMAGE_TEXT} What colour is all of this?", images=[WIDE.resize((1, 1)).resize(size)])
        assert_reports_transformers_logprobs(reference, prompt, engine.generate(prompt, GREEDY)[0])


def test_embed_images_is_the_mean_of_transformers_tokens(load, tiny_paddleocr):
    _, model, processor = tiny_paddleocr
    for image, vector in zip([WIDE, SMALL], load().embed_images([WIDE, SMALL]), strict=True):
        inputs = reference_inputs(processor, IMAGE_TEXT, [image])
        tokens = model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"]).last_hidden_state
        np.testing.assert_allclose(vector, tokens.detach().numpy().reshape(-1, len(vector)).mean(0), atol=1e-4)
