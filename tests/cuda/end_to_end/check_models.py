"""Tiny models on the backend `cuda`, against Transformers."""

import numpy as np
import paddle
import pytest
import torch

from paddle_infer import Engine, FusedCausalLM, Prompt, SamplingParams
from paddle_infer.ops.host import CPU
from paddle_infer.runtime.export.predictor import PredictorRunner
from tests.support.checkpoints import OPT_350M, save_tiny
from tests.support.encoder_models import load_runner, run_texts, save_embedder, save_reranker
from tests.support.oracle import TINY_LLAMA, random_model, random_prompts, reference_logits, relative_error
from tests.support.t5 import reference_t5_logits, runner_logits
from tests.support.vision import assert_matches_transformers, build, random_image, randomise

TOLERANCE = 2e-5
# Together they take the prefill kernels and the dense product; the short ones alone, those for decoding.
PROMPTS = random_prompts([34, 1, 4])
GEMMA2 = {"sliding_window": 7, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}


@pytest.fixture(autouse=True)
def tensors_are_made_on_a_chosen_device(monkeypatch, gpu_place):
    """Here all memory is the host's, so a tensor that is left to Paddle's default device would go unnoticed."""

    def checked(create):
        def create_on_a_chosen_device(*arguments, **options):
            place = paddle.base.framework._current_expected_place_()
            assert place is gpu_place or place is CPU, f"paddle.{create.__name__} is called outside on_device"
            return create(*arguments, **options)

        return create_on_a_chosen_device

    for name in ("zeros", "ones", "full", "arange"):
        monkeypatch.setattr(paddle, name, checked(getattr(paddle, name)))


def load(folder, weights="float32", **options):
    engine = Engine.from_pretrained(folder, weights, cache_bytes=1 << 20, **options)
    assert (engine.info.backend, engine.info.device) == ("cuda", "gpu:0")
    return engine


def assert_matches(engine, reference):
    results = engine.generate(PROMPTS, SamplingParams(max_new_tokens=3, ignore_eos=True))
    for prompt, logits, result in zip(PROMPTS, engine.logits(PROMPTS), results, strict=True):
        expected = reference_logits(reference, prompt + result.token_ids[:-1])
        assert relative_error(logits, expected[: len(prompt)]) < TOLERANCE
        assert result.token_ids == expected[len(prompt) - 1 :].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("family", "options"),
    [("phi", {"qk_layernorm": True}), ("opt", OPT_350M), ("gemma3_text", {"num_hidden_layers": 2})],
    ids=["parallel residual", "post-norm", "two rotary tables"],
)
def test_families(tmp_path, family, options):
    reference = save_tiny(tmp_path, family, **options)
    assert_matches(load(tmp_path), reference)


def test_windows_and_soft_caps_with_prompts_in_chunks(tmp_path):
    reference = random_model("gemma2", **TINY_LLAMA | GEMMA2)
    randomise(reference)
    reference.save_pretrained(tmp_path)
    assert_matches(load(tmp_path, step_tokens=20), reference)


@pytest.mark.parametrize(("family", "text"), [("paligemma", "A"), ("idefics", "A<image>B")])
def test_images(tmp_path, family, text):
    tower = {"vision_config": {"image_size": 8, "num_hidden_layers": 1}}
    model, processor = build(family, tmp_path, **tower)
    prompts = [Prompt(text, images=[random_image(0)]), Prompt("B", images=[])]
    assert_matches_transformers([load(tmp_path)], model, processor, prompts, new_tokens=2)


@pytest.mark.parametrize(
    ("weights", "tolerance"), [("float16", 3e-3), ("bfloat16", 3e-2), ("int8", 3e-2), ("int4", 3e-2), ("uint4", 3e-2)]
)
def test_each_format_differs_from_the_portable_backend_only_by_rounding(tiny_folder, weights, tolerance):
    """The portable backend holds the same weight values, and computes in float32."""
    engine, portable = (
        load(tiny_folder, weights),
        Engine.from_pretrained(tiny_folder, weights, "portable", device="cpu"),
    )
    expected = portable.logits(PROMPTS)
    batched, (alone,) = engine.logits(PROMPTS), engine.logits(PROMPTS[-1:])
    for actual, wanted in zip([*batched, alone], [*expected, expected[-1]], strict=True):
        assert relative_error(actual, wanted) < tolerance


@pytest.mark.parametrize("exported_with", [None, "cpu"])
def test_t5(tiny_t5, tmp_path, exported_with):
    folder, reference, _ = tiny_t5
    if exported_with:
        Engine.from_pretrained(folder, "float32", exported_with).export(tmp_path)
    runner = PredictorRunner(tmp_path, 1) if exported_with else load_runner(folder)
    assert runner.backend.name == "cuda"
    prompts, answers = random_prompts([40, 1], 100), random_prompts([2, 23], 100, seed=1)
    for prompt, answer, logits in zip(prompts, answers, runner_logits(runner, prompts, answers), strict=True):
        assert relative_error(logits, reference_t5_logits(reference, prompt, answer)) < TOLERANCE


@pytest.mark.parametrize(
    ("save", "family", "weights", "tolerance"),
    [(save_embedder, "mpnet", "float16", 3e-3), (save_reranker, "bert", "float32", TOLERANCE)],
)
def test_encoders_equal_the_portable_backend(tmp_path, save, family, weights, tolerance):
    folder, texts = save(tmp_path, family), random_prompts([34, 1, 4], 100)
    found, expected = (run_texts(load_runner(folder, backend, weights), texts) for backend in ("cuda", "portable"))
    assert relative_error(found, expected) < tolerance


def test_batched_equals_alone(tiny_folder):
    engine = load(tiny_folder, prefix_caching=False)
    params = SamplingParams(max_new_tokens=3, ignore_eos=True, temperature=1.0, seed=1, logprobs=True)
    for prompt, batched in zip(PROMPTS, engine.generate(PROMPTS, params), strict=True):
        (alone,) = engine.generate([prompt], params)
        assert alone.token_ids == batched.token_ids
        np.testing.assert_allclose(alone.logprobs, batched.logprobs, atol=1e-4)


def test_beams_copy_their_blocks_on_the_device(tiny_folder, tiny_reference):
    prompt, options = PROMPTS[-1], {"num_beams": 3, "max_new_tokens": 4, "min_new_tokens": 4}
    expected = tiny_reference.generate(torch.tensor([prompt]), do_sample=False, **options)[0, len(prompt) :]
    assert load(tiny_folder).generate([prompt], SamplingParams(**options))[0].token_ids == expected.tolist()


def test_the_portable_backend_on_the_device(tiny_folder, tiny_reference):
    engine = Engine.from_pretrained(tiny_folder, "float32", "portable", device="gpu")
    assert engine.info.device == "gpu:0"
    assert_matches(engine, tiny_reference)


def test_a_layer_on_a_padded_batch_takes_new_weights_in_place(tiny_folder):
    layer, other = FusedCausalLM.from_pretrained(tiny_folder, device="gpu"), random_model("llama", 1, **TINY_LLAMA)
    assert all(key.startswith("fused_cuda_") for key in layer.state_dict())
    layer.set_state_dict({key: value.numpy() for key, value in other.state_dict().items()})
    logits = layer(paddle.to_tensor([[0, 0, 5], [7, 8, 9]]), paddle.to_tensor([[0, 0, 1], [1, 1, 1]])).numpy()
    assert relative_error(logits[0, 2:], reference_logits(other, [5])) < TOLERANCE
    assert relative_error(logits[1], reference_logits(other, [7, 8, 9])) < TOLERANCE
