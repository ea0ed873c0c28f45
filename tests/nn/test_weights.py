"""How the layer gets its weights, and gives them up."""

import copy

import numpy as np
import paddle
import pytest

from paddle_infer import CheckpointError, Engine, FusedCausalLM, RequestError, SamplingParams
from tests.nn.padded import MASK, assert_logits, padded_ids
from tests.support.oracle import TINY_LLAMA, random_model, reference_greedy

IDS = padded_ids(MASK)
KEY = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def other():
    return random_model("llama", seed=1, **TINY_LLAMA)


def arrays(model):
    return {key: value.numpy() for key, value in model.state_dict().items()}


def built_from(model, **options):
    layer = FusedCausalLM(model.config.to_dict(), threads=1, **options)
    assert layer.set_state_dict(arrays(model)) == ([], [])
    return layer


def test_paddle_tensors_load_and_keep_their_type(tiny_reference):
    layer, state = FusedCausalLM(tiny_reference.config, threads=1), arrays(tiny_reference)
    layer.set_dict({key: paddle.to_tensor(value) for key, value in state.items()})
    assert_logits(layer(IDS, MASK), tiny_reference, IDS, MASK)
    layer.set_state_dict({key: paddle.to_tensor(value).astype("bfloat16") for key, value in state.items()})
    assert layer.engine().info.weights == "bfloat16"
    assert {key.split(".")[0] for key in layer.state_dict()} == {"fused_cpu_bfloat16"}
    rounded = copy.deepcopy(tiny_reference).bfloat16().float()
    assert np.array_equal(layer(IDS, MASK), built_from(rounded, weights="bfloat16")(IDS, MASK))


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda state: state.pop(KEY), KEY),
        (lambda state: state.update(extra=np.ones(3, np.float32)), "extra"),
        (lambda state: state.update({KEY: state[KEY][1:]}), KEY),
        (lambda state: state.update({KEY: state[KEY] * np.nan}), KEY),
        (lambda state: state.update({KEY: state[KEY].astype(np.int32)}), KEY),
        (lambda state: state.update({KEY: None}), KEY),
        (lambda state: state.update({3: state[KEY]}), "from names"),
    ],
)
def test_a_bad_state_dict_names_the_tensor_and_changes_nothing(layer, other, edit, name):
    before, state = layer(IDS, MASK), arrays(other)
    edit(state)
    with pytest.raises(CheckpointError, match=name):
        layer.set_state_dict(state)
    assert np.array_equal(layer(IDS, MASK), before)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("weights", ["float32", "int4"])
def test_its_own_state_dict_is_saved_and_loaded(tiny_reference, other, backend, weights, tmp_path):
    source, target = (built_from(model, backend=backend, weights=weights) for model in (other, tiny_reference))
    paddle.save(source.state_dict(), str(tmp_path / "fused.pdparams"))
    target.set_state_dict(paddle.load(str(tmp_path / "fused.pdparams")))
    assert np.array_equal(target(IDS, MASK), source(IDS, MASK))
    source.set_state_dict(arrays(tiny_reference))
    assert not np.array_equal(target(IDS, MASK), source(IDS, MASK))


def test_a_parents_state_dict_carries_the_weights(tiny_reference, other):
    source, target = (paddle.nn.LayerDict({"lm": built_from(model)}) for model in (other, tiny_reference))
    prompt = IDS[4:]  # Long enough to fill a block that a prefix cache would keep.
    target["lm"].generate(prompt, max_new_tokens=1)
    assert target.set_state_dict(source.state_dict()) == ([], [])
    assert_logits(target["lm"](IDS, MASK), other, IDS, MASK)
    generated = target["lm"].generate(prompt, max_new_tokens=5, ignore_eos=True)
    assert generated.token_ids.tolist() == [reference_greedy(other, prompt[0], 5)]


def test_fused_weights_fit_only_their_like(tiny_reference, other):
    layer = built_from(tiny_reference, weights="float16")
    before, state = layer(IDS, MASK), built_from(other, weights="float16").state_dict()
    last = list(state)[-1]
    for bad, name in [
        (built_from(other, weights="bfloat16").state_dict(), "fused_cpu_bfloat16"),
        (state | {last: state[last][1:]}, last),
        (state | {last: None}, last),
        ({key: state[key] for key in list(state)[:-1]}, last),
    ]:
        with pytest.raises(CheckpointError, match=name):
            layer.set_state_dict(bad)
    assert np.array_equal(layer(IDS, MASK), before)
    with pytest.raises(CheckpointError, match="Give the unfused weights"):
        FusedCausalLM(other.config, "float16").set_state_dict(state)


def test_to_static_writes_an_export_that_the_engine_runs(tiny_reference, tmp_path):
    built_from(tiny_reference).to_static(tmp_path / "export")
    engine = Engine.from_pretrained(tmp_path / "export")
    (result,) = engine.generate([[5, 6, 7]], SamplingParams(max_new_tokens=5, ignore_eos=True))
    assert result.token_ids == reference_greedy(tiny_reference, [5, 6, 7], 5)
    with pytest.raises(CheckpointError, match="is an export"):
        FusedCausalLM.from_pretrained(tmp_path / "export")


def test_misuse_is_explained(tiny_reference, tmp_path):
    empty = FusedCausalLM(tiny_reference.config)
    for call, message in [
        (lambda: empty([[1]]), "no weights yet"),
        (lambda: empty.generate([[1]]), "no weights yet"),
        (lambda: empty.to_static(tmp_path / "export"), "no weights yet"),
        (lambda: copy.deepcopy(empty), "cannot be copied"),
        (lambda: FusedCausalLM("a/folder"), "from_pretrained"),
        (lambda: FusedCausalLM(tiny_reference.config, weights="int3"), "weights must be"),
        (lambda: FusedCausalLM(tiny_reference.config, threads=0), "threads must be"),
    ]:
        with pytest.raises(RequestError, match=message):
            call()
    with pytest.raises(CheckpointError, match="model_type is 'bert'"):
        FusedCausalLM({"model_type": "bert"})
