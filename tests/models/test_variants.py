"""Randomised, odd-sized checkpoints of every variant, on both backends, against Transformers."""

import json
import re

import numpy as np
import pytest
import torch

from paddle_infer import Engine, Prompt, RequestError, SamplingParams
from paddle_infer.models.family import ACTIVATIONS
from paddle_infer.ops.products import auto_format
from paddle_infer.ops.selection import select_backend
from tests.support.checkpoints import ABSENT, OPT_350M, edit_json, edit_tensors, save_tiny
from tests.support.devices import native
from tests.support.oracle import (
    TINY_LLAMA,
    load_reference,
    random_model,
    random_prompts,
    reference_greedy,
    reference_logits,
    relative_error,
)
from tests.support.vision import randomise

TOLERANCE = 2e-5


def assert_matches(folder, reference):
    prompts = random_prompts([45, 1, 6])
    logits = [reference_logits(reference, prompt) for prompt in prompts]
    tokens = reference_greedy(reference, prompts[0], 4)
    for backend in (native(), "portable"):
        engine = Engine.from_pretrained(folder, "float32", backend, threads=1)
        for actual, expected in zip(engine.logits(prompts), logits, strict=True):
            assert relative_error(actual, expected) < TOLERANCE, backend
        assert engine.generate(prompts[:1], SamplingParams(max_new_tokens=4, ignore_eos=True))[0].token_ids == tokens


GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 700.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
VARIANTS = [
    ("opt", {}),
    ("opt", OPT_350M),
    ("opt", {"do_layer_norm_before": False}),
    ("opt", {"word_embed_proj_dim": 23}),
    ("opt", {"enable_bias": False}),
    ("opt", {"layer_norm_elementwise_affine": False}),
    ("opt", {"layer_norm_elementwise_affine": False, **OPT_350M}),
    ("opt", {"_remove_final_layer_norm": True}),
    ("opt", {"tie_word_embeddings": False, "activation_function": "gelu"}),
    ("gpt2", {}),
    ("gpt2", {"n_inner": 59, "layer_norm_epsilon": 0.1, "tie_word_embeddings": False}),
    ("gpt2", {"scale_attn_weights": False}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt2", {"reorder_and_upcast_attn": True}),
    ("phi", {}),
    ("phi", {"qk_layernorm": True, "layer_norm_eps": 0.1}),
    ("phi", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    ("phi", {"partial_rotary_factor": 1.0}),
    ("phi", {"hidden_size": 240, "partial_rotary_factor": 0.4}),
    ("phi", {"rope_parameters": {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 32}}),
    ("llama", {}),
    ("llama", {"num_key_value_heads": 6, "tie_word_embeddings": True, "rms_norm_eps": 0.1}),
    ("llama", {"num_key_value_heads": 1, "attention_bias": True}),
    ("llama", {"mlp_bias": True, "num_hidden_layers": 1}),
    *(("llama", {"head_dim": size}) for size in (2, 72, 80, 88, 256)),
    *(("llama", {"hidden_act": name}) for name in ACTIVATIONS),
    ("mistral", {}),
    ("mistral", {"sliding_window": 33}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, "tie_word_embeddings": True}),
    ("qwen3", {}),
    ("qwen3", {"attention_bias": True, "rms_norm_eps": 0.1, "sliding_window": 7, "max_window_layers": 0}),
    ("ernie4_5", {}),
    ("ernie4_5", {"use_bias": True, "tie_word_embeddings": False, "num_key_value_heads": 6}),
    ("gemma3_text", {}),
    ("gemma3_text", {"attention_bias": True, "final_logit_softcapping": 5.0, "rope_parameters": GEMMA3_ROPE}),
]


@pytest.mark.parametrize(("family", "options"), VARIANTS, ids=str)
def test_variant(tmp_path, family, options):
    assert_matches(tmp_path, save_tiny(tmp_path, family, **options))


ORIGINAL = {"original_max_position_embeddings": 64}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2.5},
    {"rope_type": "dynamic", "factor": 2.5},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0},
    {"rope_type": "yarn", "factor": 8.0, "beta_fast": 4, "beta_slow": 2, "truncate": False, **ORIGINAL},
    {"rope_type": "yarn", "factor": 8.0, "mscale": 2.0, "mscale_all_dim": 0.5, **ORIGINAL},
    {"rope_type": "yarn", "factor": 8.0, "attention_factor": 0.8, **ORIGINAL},
    {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 3, 4], "long_factor": [9.0] * 5, **ORIGINAL},
]


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
@pytest.mark.parametrize("type_key", [None, "rope_type", "type"], ids=["5.x", "4.x", "early-4.x"])
def test_rope_scaling(tmp_path, scaling, type_key):
    reference = save_tiny(tmp_path, "llama", rope_parameters=scaling | {"rope_theta": 500.0})
    if type_key:
        old = {type_key if key == "rope_type" else key: value for key, value in scaling.items()}
        edit_json(tmp_path / "config.json", rope_parameters=ABSENT, rope_scaling=old, rope_theta=500)
    assert_matches(tmp_path, reference)


def test_longrope_is_refused_past_the_context_where_it_is_exact(tmp_path):
    save_tiny(tmp_path, "llama", rope_parameters=SCALINGS[-1])
    with pytest.raises(RequestError, match=r"65 tokens.* 64"):
        Engine.from_pretrained(tmp_path).logits([[1] * 65])


@pytest.mark.parametrize("family", ["llama", "mistral", "opt", "phi", "gpt2"])
def test_a_config_that_gives_only_sizes(tmp_path, family):
    wide = {"hidden_size": 96, "num_attention_heads": 16, "head_dim": 6}
    options = {"llama": wide | {"num_key_value_heads": 16}, "mistral": wide | {"num_key_value_heads": 8}}
    save_tiny(tmp_path, family, **options.get(family, {}))
    sizes = r"model_type|vocab_size|hidden_size|intermediate_size|ffn_dim|max_pos.*|num_(hid|att).*|n_[ehlp].*"
    config = json.loads((tmp_path / "config.json").read_text())
    edit_json(tmp_path / "config.json", **{key: ABSENT for key in config if not re.fullmatch(sizes, key)})
    assert_matches(tmp_path, load_reference(tmp_path))


def test_null_kv_heads_in_mistral_means_one_for_each_head(tmp_path):
    reference = save_tiny(tmp_path, "mistral", num_key_value_heads=6)
    edit_json(tmp_path / "config.json", num_key_value_heads=None, head_dim=10)
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize(
    ("family", "options", "prefix", "buffers"),
    [
        ("opt", OPT_350M, "model.", ["decoder.version"]),
        ("gpt2", {}, "transformer.", ["h.0.attn.bias", "h.1.attn.masked_bias"]),
        ("llama", {"tie_word_embeddings": True}, "model.", ["layers.0.self_attn.rotary_emb.inv_freq"]),
    ],
)
def test_old_checkpoints_lack_the_prefix_and_carry_buffers(tmp_path, family, options, prefix, buffers):
    reference = save_tiny(tmp_path, family, **options)
    extra = dict.fromkeys(buffers, torch.ones(3, dtype=torch.bool))
    edit_tensors(tmp_path, lambda state: {key.removeprefix(prefix): value for key, value in state.items()} | extra)
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize("layout", ["early", "phi-msft", "mixformer-sequential"])
def test_older_phi_layouts(tmp_path, layout):
    reference = save_tiny(tmp_path, "phi", intermediate_size=240, partial_rotary_factor=0.4)
    msft_names = {"input_layernorm": "ln", "self_attn.dense": "mixer.out_proj", "self_attn.q_proj": "mixer.Wqkv"}
    if layout == "early":
        names = {"q_proj": "query_key_value"}
    elif layout == "phi-msft":
        names = {"lm_head": "lm_head.linear", "model.final_layernorm": "lm_head.ln", **msft_names}
        names |= {"model.embed_tokens": "transformer.embd.wte", "model.layers": "transformer.h"}
    else:
        names = {"lm_head": "layers.3.linear", "model.final_layernorm": "layers.3.ln", **msft_names}
        names |= {"model.embed_tokens": "layers.0.wte", "model.layers.0": "layers.1", "model.layers.1": "layers.2"}

    def rekey(state):
        for key in [key for key in state if "q_proj" in key]:
            parts = [state.pop(key.replace("q_proj", f"{x}_proj")).unflatten(0, (3, 20)) for x in "qkv"]
            state[key] = torch.stack(parts, dim=1 if layout == "early" else 0).flatten(0, 2)
        for old, new in names.items():
            state = {key.replace(old, new): value for key, value in state.items()}
        return state

    edit_tensors(tmp_path, rekey)
    if layout == "early":
        edit_json(tmp_path / "config.json", rope_parameters=ABSENT, rope_scaling=None, partial_rotary_factor=0.4)
    else:
        sizes = {"n_embd": 60, "n_head": 3, "n_layer": 2, "n_positions": 96, "n_inner": None, "vocab_size": 211}
        (tmp_path / "config.json").write_text(json.dumps({"model_type": layout, "rotary_dim": 8, **sizes}))
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize("stored", ["both", "head only", "two that differ"])
def test_tied_matrices_however_they_are_stored(tmp_path, stored):
    reference = save_tiny(tmp_path, "llama", tie_word_embeddings=stored != "two that differ")
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    dropped = "model.embed_tokens.weight" if stored == "head only" else None
    edit_tensors(tmp_path, lambda _: {key: value for key, value in reference.state_dict().items() if key != dropped})
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 3e-3), ("bfloat16", 3e-2), ("float64", TOLERANCE)])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_sharded_files_of_each_type(tmp_path, family, dtype, tolerance):
    model = save_tiny(tmp_path / "whole", family)
    model.to(getattr(torch, dtype)).save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    reference = load_reference(tmp_path)
    assert_matches(tmp_path, reference)
    [prompt] = random_prompts([40])
    for backend in (native(), "portable"):
        engine = Engine.from_pretrained(tmp_path, backend=backend)
        is_converted = dtype == "float16" and auto_format("float16", select_backend(engine.info.backend)) == "bfloat16"
        assert engine.info.weights == ("bfloat16" if is_converted else dtype.replace("64", "32"))
        engine = Engine.from_pretrained(tmp_path, dtype, backend) if is_converted else engine
        # The cache has 16 bits too, and some processors round activations to bfloat16's 8.
        assert relative_error(engine.logits([prompt])[0], reference_logits(reference, prompt)) < tolerance


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gpt2", {}), ("phi", {}), ("opt", OPT_350M)])
@torch.no_grad()
def test_prompts_given_as_embeddings(tmp_path, family, options, backend):
    reference = save_tiny(tmp_path, family, **options)
    table = reference.get_input_embeddings().weight.numpy()
    embeds = np.random.default_rng(0).normal(0, 0.3, (37, table.shape[1])).astype(np.float32)
    expected = reference(inputs_embeds=torch.tensor(np.concatenate([embeds, table[[5, 9]]]))[None]).logits[0].numpy()
    engine = Engine.from_pretrained(tmp_path, "float32", backend)
    mixed, _, alone = engine.logits([Prompt(embeds=embeds, token_ids=[5, 9]), [3], Prompt(embeds=embeds[:4])])
    assert relative_error(mixed, expected) < TOLERANCE
    assert relative_error(alone, expected[:4]) < TOLERANCE


def test_generation_config_names_the_stopping_tokens(tmp_path):
    first, second = reference_greedy(save_tiny(tmp_path, "llama"), [5, 6], 2)
    edit_json(tmp_path / "config.json", eos_token_id=first)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[second, 5000])
    assert Engine.from_pretrained(tmp_path).generate([[5, 6]])[0].token_ids == [first, second]
    (tmp_path / "generation_config.json").unlink()
    assert Engine.from_pretrained(tmp_path).generate([[5, 6]])[0].token_ids == [first]


GEMMA2 = {"num_hidden_layers": 3, "sliding_window": 7, "query_pre_attn_scalar": 13}
SOFT_CAPS = {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}


def save_gemma(folder, family, **options):
    model = random_model(family, **TINY_LLAMA | options)
    randomise(model)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma", {}),
        ("gemma", {"attention_bias": True, "tie_word_embeddings": False, "rms_norm_eps": 0.1, "hidden_act": "silu"}),
        ("gemma2", GEMMA2),
        ("gemma2", GEMMA2 | SOFT_CAPS),
        ("gemma2", GEMMA2 | dict.fromkeys(SOFT_CAPS) | {"hidden_activation": "gelu"}),
        ("gemma2", GEMMA2 | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}),
    ],
    ids=str,
)
def test_gemma(tmp_path, family, options):
    assert_matches(tmp_path, save_gemma(tmp_path, family, **options))


def test_gelu_in_gemmas_first_configs_means_the_tanh_form(tmp_path):
    reference = save_gemma(tmp_path, "gemma")
    edit_json(tmp_path / "config.json", hidden_act="gelu", hidden_activation=None)
    assert_matches(tmp_path, reference)


def test_gemmas_norms_add_their_one_in_float32(tmp_path):
    save_gemma(tmp_path, "gemma2", **GEMMA2).to(torch.bfloat16).save_pretrained(tmp_path)
    assert_matches(tmp_path, load_reference(tmp_path))


@torch.no_grad()
def test_gemma_scales_token_embeddings_but_not_given_ones(tmp_path):
    reference, (prompt,) = save_gemma(tmp_path, "gemma"), random_prompts([9])
    embeds = reference.get_input_embeddings()(torch.tensor(prompt[:5])).numpy()
    (logits,) = Engine.from_pretrained(tmp_path).logits(Prompt(embeds=embeds, token_ids=prompt[5:]))
    assert relative_error(logits, reference_logits(reference, prompt)) < TOLERANCE
