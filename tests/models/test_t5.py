"""T5 and BLIP-2 with Flan-T5, through their runner, against Transformers."""

import pytest

from paddle_infer.checkpoint.contents import read_checkpoint
from paddle_infer.ops.selection import select_backend
from paddle_infer.runtime.dynamic import DynamicRunner
from tests.support.oracle import random_prompts, relative_error
from tests.support.t5 import FLAN, reference_t5_logits, runner_logits, save_t5
from tests.support.vision import random_image, reference_inputs

PROMPTS, ANSWERS = random_prompts((70, 1, 32), 100), random_prompts((2, 41, 5), 100, seed=1)


@pytest.fixture
def backend():
    return "portable"


def load(folder, backend="portable", weights="float32"):
    return DynamicRunner(read_checkpoint(folder), select_backend(backend, "auto"), weights, 1)


def error_of(runner, reference):
    expected = [reference_t5_logits(reference, *each) for each in zip(PROMPTS, ANSWERS, strict=True)]
    return max(map(relative_error, runner_logits(runner, PROMPTS, ANSWERS), expected))


@pytest.mark.parametrize("options", [{}, FLAN], ids=["t5", "flan"])
def test_logits_equal_transformers(tmp_path, backend, options):
    reference, _ = save_t5(tmp_path, **options)
    assert error_of(load(tmp_path, backend), reference) < 2e-5


def test_the_queries_of_blip2_precede_the_text_in_the_encoder(tiny_blip2_t5, backend):
    folder, reference, processor = tiny_blip2_t5
    runner, inputs = load(folder, backend), reference_inputs(processor, "the cat", [random_image(0)])
    features, _ = runner.encode_tile(inputs["pixel_values"][0].numpy())
    prompt = [*range(-1, -1 - len(features), -1), *inputs["input_ids"][0, len(features) :].tolist()]
    with_image, without = runner_logits(runner, [prompt, PROMPTS[0]], ANSWERS[:2], features)
    assert relative_error(with_image, reference_t5_logits(reference, inputs, ANSWERS[0])) < 2e-5
    assert relative_error(without, reference_t5_logits(reference, PROMPTS[0], ANSWERS[1])) < 2e-5
