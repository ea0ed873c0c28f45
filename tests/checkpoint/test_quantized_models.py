"""Models from GPTQ, AWQ and compressed-tensors files, against Transformers on the weights that the files mean."""

import shutil

import numpy as np
import paddle
import pytest
import torch

from paddle_infer import Engine, FusedCausalLM, SamplingParams
from paddle_infer.errors import CheckpointError, RequestError
from tests.support.checkpoints import ABSENT, TINY, edit_json, edit_tensors
from tests.support.command import run_command
from tests.support.oracle import load_reference, random_model, random_prompts, reference_logits, relative_error
from tests.support.packed_files import Scheme, fit_tables_to_int8, save_packed
from tests.support.private_network import private_network

PROMPTS = random_prompts([37, 1])
SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 4, "head_dim": 32}
OTHER_SIZES = {
    "gpt2": {"hidden_size": 96},
    "opt": {"hidden_size": 96, "ffn_dim": 104},
    "phi": {"hidden_size": 96, "intermediate_size": 104, "partial_rotary_factor": 0.5},
}
REORDERED = Scheme(reordered=True)
# The portable ops differ only by the offsets' rounding to float16. The native ones round their inputs to 8 bits.
EXACT, OFFSETS, EIGHT_BITS = 1e-4, 3e-3, 5e-2


def save(folder, scheme, family="llama", choose=None, **options):
    """Returns Transformers' logits."""
    model = random_model(family, **TINY[family] | OTHER_SIZES.get(family, SIZES) | options)
    fit_tables_to_int8(model)
    save_packed(folder, model, scheme, choose)
    return np.concatenate([reference_logits(model, prompt) for prompt in PROMPTS])


def error_of(engine, expected):
    return relative_error(np.concatenate(engine.logits(PROMPTS)), expected)


@pytest.fixture(scope="module")
def reordered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    return folder, save(folder, REORDERED, mlp_bias=True)


@pytest.fixture
def copy(reordered, tmp_path):
    return shutil.copytree(reordered[0], tmp_path / "copy")


@pytest.mark.parametrize(
    ("family", "scheme", "weights", "outcome", "tolerance"),
    [
        ("llama", Scheme("awq", 4, 64, False), "uint4", "AWQ 4-bit in groups of 64 as uint4", OFFSETS),
        ("qwen2", Scheme("gptq_v2", 8, 64, False, True), "int8", "by activation order as uint8", OFFSETS),
        ("ernie4_5", REORDERED, "int4", "by activation order as int4", EXACT),
        ("gpt2", REORDERED, "int4", "by activation order as int4", EXACT),
        ("phi", REORDERED, "int4", "by activation order as int4", EXACT),
        ("opt", Scheme("compressed-tensors", 8, -1), "int8", "8-bit by rows as int8", EXACT),
        ("llama", Scheme(group_size=16, reordered=True), "int8", "widened to grouped_int8", EIGHT_BITS),
        ("llama", Scheme(bits=8, group_size=16), "float16", "in groups of 16 widened to float16", OFFSETS),
    ],
    ids=lambda value: str(value) if isinstance(value, Scheme) else None,
)
def test_logits(tmp_path, family, scheme, weights, outcome, tolerance):
    expected = save(tmp_path, scheme, family)
    for backend, limit in (("portable", tolerance), ("cpu", EIGHT_BITS)):
        engine = Engine.from_pretrained(tmp_path, backend=backend)
        assert (engine.info.weights, engine.info.quantization.endswith(outcome)) == (weights, True)
        assert error_of(engine, expected) < limit
        if outcome == "widened to grouped_int8":
            # These weights are rounded again. The native ops' bound is for rounding inputs, so it counts from here.
            expected = np.concatenate(engine.logits(PROMPTS))


def test_float_weights_are_those_that_transformers_reads(tmp_path):
    save(tmp_path, Scheme("compressed-tensors", symmetric=False))
    edit_tensors(tmp_path, lambda tensors: {key: it.float() if "scale" in key else it for key, it in tensors.items()})
    reference = load_reference(tmp_path)
    engine = Engine.from_pretrained(tmp_path, "float32")
    assert engine.info.quantization == "compressed-tensors 4-bit in groups of 32 as float32"
    assert error_of(engine, np.concatenate([reference_logits(reference, prompt) for prompt in PROMPTS])) < EXACT


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_each_module_may_be_quantised_its_own_way(tmp_path, backend):
    own = {
        "model.layers.0.self_attn.k_proj": None,
        "model.layers.0.self_attn.o_proj": Scheme(),
        "model.layers.0.mlp.down_proj": None,
        "model.layers.1.self_attn.v_proj": Scheme(bits=8, reordered=True),
        "model.layers.1.mlp.up_proj": Scheme(group_size=64),
    }
    expected = save(tmp_path, REORDERED, choose=lambda name: own.get(name, REORDERED))
    edit_json(tmp_path / "config.json", quantization_config=REORDERED.config() | {"dynamic": {"-:k_proj": {}}})
    engine = Engine.from_pretrained(tmp_path, backend=backend)
    assert (engine.info.weights, engine.info.other_formats) == ("int4", ("grouped_int8",))
    assert error_of(engine, expected) < EIGHT_BITS


def test_a_tied_table_may_be_stored_as_a_reordered_head(tmp_path):
    expected = save(tmp_path, REORDERED, choose=lambda name: REORDERED, tie_word_embeddings=True)
    shutil.copytree(tmp_path, both := tmp_path / "both")
    edit_tensors(tmp_path, lambda tensors: {key: it for key, it in tensors.items() if "embed_tokens" not in key})
    for folder in (both, tmp_path):
        assert error_of(Engine.from_pretrained(folder), expected) < EIGHT_BITS


@pytest.mark.parametrize(("backend", "tolerance"), [("cpu", EIGHT_BITS), ("portable", EXACT)])
def test_an_export_keeps_the_orders(reordered, tmp_path, backend, tolerance):
    folder, expected = reordered
    loaded = Engine.from_pretrained(folder, backend=backend, step_tokens=32)
    loaded.export(tmp_path / "export")
    exported = Engine.from_pretrained(tmp_path / "export", step_tokens=32)
    assert exported.info.quantization == "GPTQ 4-bit in groups of 32 by activation order as int4"
    assert error_of(exported, expected) < tolerance
    for engine in (loaded, exported):  # Its first step wants no row.
        assert engine.generate([PROMPTS[0]], SamplingParams(max_new_tokens=1))[0].token_ids == [expected[36].argmax()]


@private_network()
def test_ranks_widen_only_the_attentions_output(reordered):
    folder, expected = reordered
    engine = Engine.from_pretrained(folder, backend="portable", tensor_parallel=2)
    outcomes = [it.rpartition("order ")[2] for it in engine.info.quantization.split("; ")]
    assert outcomes == ["as int4", "widened to grouped_int8"]
    assert error_of(engine, expected) < 2e-2


@private_network()
def test_ranks_must_not_cut_a_group(tmp_path):
    save(tmp_path, Scheme(), head_dim=24)
    with pytest.raises(RequestError, match="2 ranks would cut its matrices inside a group"):
        Engine.from_pretrained(tmp_path, tensor_parallel=2)


def test_info_and_verify(copy):
    edit_tensors(copy, lambda tensors: tensors | {"model.layers.0.self_attn.q_proj.bias": torch.zeros(128)})
    info = run_command("info", "--model", copy)
    assert "quantization:    GPTQ 4-bit in groups of 32 by activation order as int4\n" in info.out
    verified = run_command("verify", "--model", copy, "--tokens", 40)
    assert verified.code == 0, verified
    assert "27 used, 1 skipped" in verified.out and "1 x bias of zeros" in verified.out
    assert "int4" in verified.out and "uint4" not in verified.out


def test_a_layer_keeps_the_levels(reordered):
    folder, expected = reordered
    layer = FusedCausalLM.from_pretrained(folder)
    assert all(key.startswith("fused_cpu_int4") for key in layer.state_dict())
    assert relative_error(layer(paddle.to_tensor(PROMPTS[:1])).numpy()[0], expected[:37]) < EIGHT_BITS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int8"}, "loads as int4, so weights cannot be 'int8'"),
        ({"weights": "int4", "calibration": "auto"}, "quantised already, so it cannot take calibration"),
    ],
)
def test_nothing_is_quantised_twice(reordered, options, message):
    with pytest.raises(RequestError, match=message):
        Engine.from_pretrained(reordered[0], **options)


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("self_attn.q_proj.bias", torch.ones(128), "unexpected tensor model.layers.0.self_attn.q_proj.bias"),
        ("self_attn.q_proj.weight", torch.ones(128, 96), "both as floats and as qweight"),
        ("self_attn.q_proj.scales", torch.full((3, 128), torch.nan), "q_proj.weight.* non-finite"),
    ],
)
def test_a_bad_tensor_is_named(copy, key, values, message):
    edit_tensors(copy, lambda tensors: tensors | {f"model.layers.0.{key}": values})
    with pytest.raises(CheckpointError, match=message):
        Engine.from_pretrained(copy)


def test_a_truncated_file_is_refused(copy):
    file = copy / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match="cut off or damaged"):
        Engine.from_pretrained(copy)


def test_the_config_and_the_weights_must_agree_on_being_quantised(copy, tiny_folder, tmp_path):
    edit_json(copy / "config.json", quantization_config=ABSENT)
    with pytest.raises(CheckpointError, match=r"qweight is quantised, but .* names no quant_method"):
        Engine.from_pretrained(copy)
    floats = shutil.copytree(tiny_folder, tmp_path / "floats")
    edit_json(floats / "config.json", quantization_config=Scheme().config())
    with pytest.raises(CheckpointError, match="none of the weights were read as quantised"):
        Engine.from_pretrained(floats)
