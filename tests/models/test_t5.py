"""T5 and BLIP-2 with Flan-T5, through their runner, against Transformers."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.t5.modeling_t5 import T5Attention

from paddle_infer import Engine, FusedCausalLM
from paddle_infer.card import EncoderCard
from paddle_infer.checkpoint.contents import read_checkpoint
from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.models.loader import plan_model
from paddle_infer.models.position_bias import distance_buckets
from paddle_infer.ops.portable.backend import PortableBackend
from paddle_infer.ops.selection import select_backend
from paddle_infer.runtime.dynamic import DynamicRunner
from tests.support.checkpoints import ABSENT, edit_json, edit_tensors
from tests.support.oracle import random_prompts, relative_error
from tests.support.t5 import FLAN, reference_t5_logits, runner_logits, save_t5
from tests.support.vision import random_image, reference_inputs

PROMPTS, ANSWERS = random_prompts((70, 1, 32), 100), random_prompts((2, 41, 5), 100, seed=1)


def load(folder, backend="auto", weights="float32"):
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


@pytest.fixture
def folder(tiny_t5, tmp_path):
    """A copy to edit."""
    return shutil.copytree(tiny_t5[0], tmp_path / "copy")


@given(st.integers(4, 128), st.integers(1, 1000), st.booleans())
def test_buckets_equal_transformers(buckets, beyond, two_sided):
    for count, reach in ((buckets, buckets // 2 + beyond), (32, 128)):
        offsets = torch.arange(-2 * reach, 2 * reach + 1)
        expected = T5Attention._relative_position_bucket(offsets, two_sided, count, reach)
        found = distance_buckets(count, reach, two_sided)[np.clip(offsets.numpy(), -reach, reach) + reach]
        assert found.tolist() == expected.tolist()


@pytest.fixture(scope="module")
def on_a_grid(tmp_path_factory):
    """A model whose layers four bits can hold, its logits, and their mean error in Transformers' own bfloat16."""
    folder, random = tmp_path_factory.mktemp("grid"), np.random.default_rng(0)
    reference, _ = save_t5(folder, **FLAN)
    for name, matrix in reference.named_parameters():
        if ".block." in name and matrix.ndim == 2 and "relative" not in name:
            levels = random.integers(-4, 5, matrix.shape)
            levels[:, 0::32], levels[:, 1::32] = -8, 7  # Each group spans all levels.
            matrix.data = torch.tensor(levels / 32, dtype=torch.float32)
    reference.encoder.final_layer_norm.weight.data.fill_(1)  # Quantising moves other gains into the matrices.
    reference.save_pretrained(folder)
    exact, rounded = (
        np.vstack([reference_t5_logits(reference.to(dtype), *each) for each in zip(PROMPTS, ANSWERS, strict=True)])
        for dtype in (torch.float32, torch.bfloat16)
    )
    return folder, exact, np.abs(rounded - exact).mean()


@pytest.mark.parametrize("weights", ["float16", "bfloat16", "int8", "int4", "uint4"])
def test_smaller_formats_err_like_eight_bits(on_a_grid, backend, weights):
    """Their activations and their head keep about as many bits as bfloat16."""
    folder, exact, bfloat16_error = on_a_grid
    found = np.vstack(runner_logits(load(folder, backend, weights), PROMPTS, ANSWERS))
    assert np.abs(found - exact).mean() < 3 * bfloat16_error


def test_a_flan_t5_as_transformers_4_saved_it(tiny_t5, folder):
    absent = dict.fromkeys(("scale_decoder_outputs", "dense_act_fn", "is_gated_act"), ABSENT)
    edit_json(folder / "config.json", tie_word_embeddings=False, **absent)
    copies = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    unused = {"decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight": torch.ones(12, 5)}
    edit_tensors(folder, lambda state: state | dict.fromkeys(copies, state["shared.weight"]) | unused)
    assert error_of(load(folder), tiny_t5[1]) < 2e-5
    edit_tensors(folder, lambda state: {key: value for key, value in state.items() if key != "shared.weight"})
    assert error_of(load(folder), tiny_t5[1]) < 2e-5
    edit_tensors(folder, lambda state: state | {copies[1]: state[copies[1]] + 1})
    with pytest.raises(CheckpointError, match="share one embedding"):
        load(folder)


def test_paddlenlps_layout_is_refused_by_name(folder):
    edit_tensors(folder, lambda state: {key: it.t() if ".block." in key else it for key, it in state.items()})
    with pytest.raises(CheckpointError, match="as PaddleNLP stores them"):
        load(folder)


def test_activations_beyond_float16(tiny_t5, folder, backend):
    """The larger T5s have them in their feed-forwards."""
    factors = {"wi_1": 2**15, "wo": 2**-15}
    edit_tensors(folder, lambda state: {key: it * factors.get(key.split(".")[-2], 1) for key, it in state.items()})
    assert error_of(load(folder, backend, "bfloat16"), tiny_t5[1]) == error_of(
        load(tiny_t5[0], backend, "bfloat16"), tiny_t5[1]
    )


@pytest.mark.parametrize(("asked", "chosen"), [(None, "bfloat16"), ("float16", "float16")])
def test_auto_keeps_a_gpu_from_multiplying_in_float16(folder, asked, chosen):
    edit_tensors(folder, lambda state: {key: it.half() for key, it in state.items()})
    backend = PortableBackend()
    backend.name = "cuda"  # Planning runs no op.
    assert plan_model(read_checkpoint(folder), backend, asked).weight_format == chosen


def test_the_start_token_and_the_context(folder):
    edit_json(folder / "config.json", decoder_start_token_id=5, pad_token_id=6, n_positions=512)
    edit_json(folder / "generation_config.json", decoder_start_token_id=4)
    assert load(folder).card.encoder == EncoderCard(2048, 4)
    (folder / "generation_config.json").unlink()
    assert load(folder).card.encoder == EncoderCard(2048, 5)
    edit_json(folder / "config.json", decoder_start_token_id=ABSENT, n_positions=5000)
    assert load(folder).card.encoder == EncoderCard(5000, 6)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("feed_forward_proj", "gated-mish"),
        ("relative_attention_num_buckets", 3),
        ("relative_attention_max_distance", 6),
        ("relative_attention_max_distance", 10**7),
        ("num_decoder_layers", 4),
        ("decoder_start_token_id", 10**6),
    ],
)
def test_a_bad_option_is_named(folder, option, value):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", **{option: value})
    with pytest.raises(CheckpointError, match=option):
        load(folder)


def test_what_needs_a_plain_decoder_is_refused_by_name(tiny_t5):
    with pytest.raises(RequestError, match="cannot take tensor_parallel"):
        Engine.from_pretrained(tiny_t5[0], tensor_parallel=5)
    with pytest.raises(RequestError, match="Leave calibration out"):
        Engine.from_pretrained(tiny_t5[0], weights="int4", calibration="auto")
    with pytest.raises(CheckpointError, match="FusedCausalLM is for decoders"):
        FusedCausalLM.from_pretrained(tiny_t5[0])
