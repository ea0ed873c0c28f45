"""Each fault gets one message that names it, the same in Python and on the command line."""

import json
import shutil

import pytest
import torch

from paddle_infer import CheckpointError, Engine
from tests.support.checkpoints import ABSENT, edit_json, edit_tensors, save_tiny
from tests.support.command import assert_refused, run_command

KEY = "model.layers.1.self_attn.k_proj.weight"
NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def assert_does_not_load(source, *words, weights="auto", backend="auto"):
    with pytest.raises(CheckpointError) as raised:
        Engine.from_pretrained(source, weights, backend)
    outcome = run_command("generate", "Hi", "--model", source, "--weights", weights, "--backend", backend)
    assert_refused(outcome, raised.value, *words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, ["mamba", "llama", "opt"]),
        ({"model_type": ABSENT}, ["model_type", "missing"]),
        ({"model_type": ["llama"]}, ["model_type"]),
        ({"hidden_act": "mish"}, ["hidden_act", "mish"]),
        ({"quantization_config": {"bits": 4}}, ["quantization_config"]),
        ({"is_causal": False}, ["is_causal"]),
        ({"sliding_window": 4}, ["sliding_window"]),
        ({"rope_interleaved": True}, ["rope_interleaved"]),
        ({"partial_rotary_factor": 0.4}, ["partial_rotary_factor"]),
        ({"rope_parameters": {"rope_type": "spiral"}}, ["rope_parameters.rope_type", "spiral"]),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, ["rope_parameters.full_attention"]),
        ({"rope_scaling": {"type": "linear"}}, ["rope_scaling.factor", "missing"]),
        ({"rope_scaling": {"type": "longrope", "short_factor": [0] * 5}}, ["short_factor"]),
        ({"rope_scaling": "linear"}, ["rope_scaling"]),
        ({"hidden_size": "54"}, ["hidden_size", "integer"]),
        ({"num_hidden_layers": 0}, ["num_hidden_layers"]),
        ({"num_key_value_heads": 4}, ["num_key_value_heads", "divisor"]),
        ({"head_dim": 9}, ["head", "9"]),
        ({"rms_norm_eps": -1}, ["rms_norm_eps"]),
        ({"tie_word_embeddings": "no"}, ["tie_word_embeddings"]),
        ({"eos_token_id": "</s>"}, ["eos_token_id"]),
        ({"num_hidden_layers": 3}, ["missing", "model.layers.2."]),
        ({"num_hidden_layers": 1}, ["unexpected", "model.layers.1."]),
        ({"vocab_size": 200}, ["[211, 54]", "[200, 54]"]),
    ],
    ids=str,
)
def test_bad_config(folder, changes, words):
    edit_json(folder / "config.json", **changes)
    assert_does_not_load(folder, *words)


def test_cross_attention_is_refused(tmp_path):
    save_tiny(tmp_path, "gpt2", add_cross_attention=True)
    assert_does_not_load(tmp_path, "add_cross_attention")


def test_a_bad_generation_config_is_named(folder):
    edit_json(folder / "generation_config.json", eos_token_id="x")
    assert_does_not_load(folder, "error: generation_config.json: eos_token_id")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        (KEY, None, ["missing"]),
        ("lm_head.weight", None, ["missing"]),
        ("score.weight", torch.ones(2, 54), ["unexpected"]),
        (KEY, torch.ones(54, 20), ["[54, 20]", "[20, 54]"]),
        (NORM, torch.ones(()), ["[]", "[54]"]),
        (KEY, torch.ones(20, 54, dtype=torch.int8), ["I8"]),
        (KEY, torch.full((20, 54), torch.nan), ["non-finite"]),
        (NORM, torch.full((54,), torch.inf), ["non-finite"]),
        (KEY, torch.full((20, 54), 1e6), ["too large for float16"]),
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_bad_tensor(folder, key, value, words, backend):
    edit_tensors(folder, lambda state: {k: v for k, v in (state | {key: value}).items() if v is not None})
    assert_does_not_load(folder, key, *words, weights="float16", backend=backend)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
@pytest.mark.parametrize("length", [0, 5, 50, -3])
def test_cut_off_file(folder, name, length):
    (folder / name).write_bytes((folder / name).read_bytes()[:length])
    assert_does_not_load(folder, name, "cut off")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_missing_file(folder, name):
    (folder / name).unlink()
    assert_does_not_load(folder, name)


def test_bad_shards(tiny_reference, tmp_path):
    tiny_reference.save_pretrained(tmp_path, max_shard_size="50KB")
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    shutil.copy(first, second)
    assert_does_not_load(tmp_path, "in both", second.name)
    second.unlink()
    assert_does_not_load(tmp_path, second.name, "missing")
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={KEY: "../other.safetensors"})
    assert_does_not_load(tmp_path, "own folder")


def test_bad_paths(folder):
    assert_does_not_load(folder / "config.json", "is a file")
    for path in (folder / "absent", "./absent", "~nobody-of-this-name/model", "/" + "x" * 300):
        assert_does_not_load(path, "no folder")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads(folder, encoding):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
    assert Engine.from_pretrained(folder).info.vocab_size == 211
