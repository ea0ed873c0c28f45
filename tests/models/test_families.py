"""What is particular to Qwen, ERNIE 4.5 and Gemma 3. `test_variants.py` compares their plain variants."""

import json

import numpy as np
import paddle
import pytest
import torch
import transformers
from safetensors.torch import load_file

from paddle_infer import CheckpointError, Engine, Prompt, RequestError, SamplingParams
from paddle_infer.errors import NumericalError
from paddle_infer.ops.selection import select_backend
from tests.models.test_variants import GEMMA3_ROPE, TOLERANCE, assert_matches
from tests.support.checkpoints import ABSENT, TINY, edit_json, edit_tensors, save_tiny
from tests.support.devices import native
from tests.support.oracle import load_reference, reference_greedy, reference_logits, relative_error
from tests.support.shards import PROMPT, Ranks
from tests.support.vision import random_image, randomise


def error_of(engine, reference):
    return relative_error(engine.logits([PROMPT])[0], reference_logits(reference, PROMPT))


def load(folder, weights="float32"):
    return Engine.from_pretrained(folder, weights, native(), threads=1)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "ernie4_5", "gemma3_text"])
def test_exported(tmp_path, family):
    reference = save_tiny(tmp_path / "model", family)
    load(tmp_path / "model").export(tmp_path / "export")
    engine = Engine.from_pretrained(tmp_path / "export", threads=1)
    assert error_of(engine, reference) < TOLERANCE
    [result] = engine.generate([PROMPT], SamplingParams(max_new_tokens=3, ignore_eos=True))
    assert result.token_ids == reference_greedy(reference, PROMPT, 3)


OLD = {"rope_parameters": ABSENT, "layer_types": ABSENT}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", OLD | {"rope_theta": 1e6, "sliding_window": 7, "max_window_layers": 1, "use_mrope": False}),
        ("qwen2", OLD | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 0}),
        ("qwen2", OLD | {"use_sliding_window": True, "sliding_window": None, "attention_bias": True}),
        ("qwen3", OLD | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
        ("qwen3", OLD | {"rope_theta": 1e6, "rope_scaling": YARN}),
        ("ernie4_5", OLD | dict.fromkeys(["rms_norm_eps", "tie_word_embeddings", "num_key_value_heads"], ABSENT)),
        ("gemma3_text", OLD | {"sliding_window_pattern": 3, "query_pre_attn_scalar": ABSENT}),
        ("gemma3_text", OLD | {"rope_theta": 700, "rope_local_base_freq": 30, "sliding_window_pattern": 2}),
        ("gemma3_text", {"rope_parameters": ABSENT, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ],
)
def test_configs_as_transformers_4_wrote_them(tmp_path, family, changes):
    save_tiny(tmp_path, family)
    edit_json(tmp_path / "config.json", **changes)
    assert error_of(load(tmp_path), load_reference(tmp_path)) < TOLERANCE


def test_yarn_lengthens_qwens_context(tmp_path):
    save_tiny(tmp_path, "qwen2", max_position_embeddings=16)
    edit_json(tmp_path / "config.json", rope_scaling=YARN | {"original_max_position_embeddings": 16})
    engine = load(tmp_path)
    assert engine.info.context_length == 64 > len(PROMPT) > 16
    assert error_of(engine, load_reference(tmp_path)) < TOLERANCE
    edit_json(
        tmp_path / "config.json", rope_scaling={}, rope_parameters=YARN | {"original_max_position_embeddings": 16}
    )
    assert load(tmp_path).info.context_length == 64


@pytest.mark.parametrize(
    ("family", "refusals"),
    [
        (
            "qwen2",
            {
                "dual_chunk_attention_config": {"chunk_size": 64},
                "use_mrope": True,
                "layer_types": ["sliding_attention", "full_attention"],
                "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 2]},
            },
        ),
        ("ernie4_5", {"compression_ratio": 2.0, "use_rmsnorm": False, "add_tail_layers": 1, "moe_num_experts": 8}),
        (
            "gemma3_text",
            {
                "use_bidirectional_attention": True,
                "attn_logit_softcapping": 50.0,
                "rope_parameters": {"rope_type": "linear", "factor": 2.0},
                "layer_types": ["chunked_attention"] * 3,
            },
        ),
    ],
)
def test_options_that_are_not_implemented_are_refused_by_name(tmp_path, family, refusals):
    save_tiny(tmp_path, family)
    config = json.loads((tmp_path / "config.json").read_text())
    for key, value in refusals.items():
        (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
        with pytest.raises(CheckpointError, match=f"config.json: {key}"):
            load(tmp_path)


def test_mixtures_of_experts_are_refused_by_name(tmp_path):
    save_tiny(tmp_path, "llama")
    edit_json(tmp_path / "config.json", num_local_experts=8)
    assert load(tmp_path).info.family == "llama"
    for family in ("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe", "ernie4_5_moe", "phimoe", "deepseek_v3"):
        transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
        with pytest.raises(CheckpointError, match=f"this {family} model is a mixture of experts"):
            load(tmp_path)


def in_paddles_layout(state, prefix, fused, heads, tied):
    """`heads` is the number that a fused QKV interleaves: ERNIEKit does so only if no KV head is shared."""
    for key in [key for key in state if fused and "q_proj" in key]:
        parts = [state.pop(key.replace("q_proj", f"{x}_proj")).unflatten(0, (heads, -1)) for x in "qkv"]
        state[key.replace("q_proj", "qkv_proj")] = torch.cat(parts, dim=1).flatten(0, 1)
    for key in [key for key in state if fused and "gate_proj" in key]:
        parts = [state.pop(key), state.pop(key.replace("gate_proj", "up_proj"))]
        state[key.replace("gate_proj", "up_gate_proj")] = torch.cat(parts)
    state = {key.replace("model.", prefix): it if "embed_tokens" in key else it.t() for key, it in state.items()}
    return state | ({"lm_head.weight": state[f"{prefix}embed_tokens.weight"]} if tied else {})


@pytest.mark.parametrize(
    ("prefix", "fused", "options"),
    [
        ("model.", False, {"hidden_size": 60}),  # Q is square.
        ("model.", False, {"hidden_size": 60, "num_key_value_heads": 6, "tie_word_embeddings": False}),  # K too.
        ("ernie.", True, {"use_bias": True, "tie_word_embeddings": False}),
        ("ernie.", True, {"num_key_value_heads": 6}),
    ],
    ids=str,
)
def test_ernie_in_paddles_layout(tmp_path, prefix, fused, options):
    reference = save_tiny(tmp_path, "ernie4_5", **options)
    heads = 6 if reference.config.num_key_value_heads == 6 else 1
    tied = reference.config.tie_word_embeddings
    edit_tensors(tmp_path, lambda state: in_paddles_layout(state, prefix, fused, heads, tied))
    expected = reference_logits(reference, PROMPT)
    if fused:  # As a training run leaves it.
        unquantised = {"weight_quantize_algo": None, "quant_type": None}
        edit_json(tmp_path / "config.json", fuse_attention_qkv=False, quantization_config=unquantised)
        state = load_file(tmp_path / "model.safetensors")
        paddle.save({key: it.numpy() for key, it in state.items()}, str(tmp_path / "model_state.pdparams"))
        (tmp_path / "model.safetensors").unlink()
    assert error_of(load(tmp_path), reference) < TOLERANCE
    assert relative_error(Ranks(2, select_backend(native())).logits(tmp_path)[: len(PROMPT)], expected) < TOLERANCE


def test_ernies_head_may_have_a_bias(tmp_path):
    reference, bias = save_tiny(tmp_path, "ernie4_5", use_bias=True), torch.linspace(-2, 2, 211)
    edit_tensors(tmp_path, lambda state: state | {"lm_head.bias": bias})
    reference.lm_head.bias = torch.nn.Parameter(bias)
    assert error_of(load(tmp_path), reference) < TOLERANCE


def test_gemma3_with_a_tower_loads_as_its_text_model(tmp_path):
    tower = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=TINY["gemma3_text"] | {"rope_parameters": GEMMA3_ROPE},
        vision_config=tower | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        eos_token_id=[1, 106],
    )
    reference = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    randomise(reference)
    reference.save_pretrained(tmp_path)
    assert_matches(tmp_path, reference)
    edit_tensors(tmp_path, lambda _: reference.state_dict())  # Its keys in memory are another spelling.
    engine = load(tmp_path)
    assert error_of(engine, reference) < TOLERANCE
    with pytest.raises(RequestError, match="gemma3 model takes no images"):
        engine.generate([Prompt(token_ids=[5], images=[random_image(0)])])


def scale_tensors(folder, name, factor):
    edit_tensors(folder, lambda state: {key: it * factor if name in key else it for key, it in state.items()})


@pytest.mark.parametrize(("weights", "tolerance"), [("float16", 3e-3), ("bfloat16", 3e-2)])
def test_gemma3s_residual_stream_may_pass_float16s_range(tmp_path, weights, tolerance):
    save_tiny(tmp_path, "gemma3_text", query_pre_attn_scalar=256)
    scale_tensors(tmp_path, ".post_", 1e5)
    reference = load_reference(tmp_path)
    assert reference(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[1].abs().max() > 65504
    assert error_of(load(tmp_path, weights), reference) < tolerance


@pytest.mark.parametrize("name", ["v_proj", "k_norm"])
def test_a_cache_that_overflows_float16_is_an_error(tmp_path, name):
    save_tiny(tmp_path, "gemma3_text")
    scale_tensors(tmp_path, name, 3e4)
    with pytest.raises(NumericalError, match="float32"):
        load(tmp_path, "float16").generate([PROMPT])
    assert np.isfinite(load(tmp_path).logits([PROMPT])[0]).all()
