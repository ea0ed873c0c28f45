"""Stacks whose layers differ. The oracle is a Transformers model whose layers were changed one by one."""

import copy
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_infer import Engine, SamplingParams
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.models.family import ACTIVATIONS
from paddle_infer.models.loader import FAMILIES
from paddle_infer.ops.selection import select_backend
from paddle_infer.specs import LayerSpec, TransformerSpec
from tests.support.devices import native
from tests.support.oracle import TINY_LLAMA, random_model, reference_greedy, reference_logits, relative_error
from tests.support.shards import PROMPT, Ranks
from tests.support.vision import assert_matches_transformers, build, mixed_prompts, randomise

TOLERANCE = 2e-5
# Each layer's feed-forward width, activation and attention scale. The first two can share an op call.
LAYERS = [(77, "silu", 0.5), (77, "silu", 0.1), (45, "silu", 0.3), (45, "relu", 0.7)]


def change_layers(monkeypatch, family, reference, layers):
    """Gives LAYERS' settings to the reference's `layers`, and to the family's spec."""
    for layer, (intermediate, activation, scale) in zip(layers, LAYERS, strict=True):
        if family == "idefics":
            layer.mlp = type(layer.mlp)(reference.config.hidden_size, intermediate, activation)
        else:
            config = copy.copy(reference.config)
            config.intermediate_size, config.hidden_activation = intermediate, activation
            layer.mlp = type(layer.mlp)(config)
        layer.self_attn.scaling = scale
    randomise(reference)
    read_uniform = FAMILIES[family]

    def read_changed(config, tensors):
        blueprint = read_uniform(config, tensors)
        stack = blueprint.spec.transformer
        layer_specs = tuple(
            replace(layer, intermediate=intermediate, activation=ACTIVATIONS[activation], attention_scale=scale)
            for layer, (intermediate, activation, scale) in zip(stack.layer_specs, LAYERS, strict=True)
        )
        return replace(blueprint, spec=replace(blueprint.spec, transformer=replace(stack, layer_specs=layer_specs)))

    monkeypatch.setitem(FAMILIES, family, read_changed)


@pytest.fixture
def gemma2(tmp_path, monkeypatch):
    """No stack after the first starts with the first one's windows."""
    kinds = ["sliding_attention", "full_attention", "full_attention", "sliding_attention"]
    reference = random_model("gemma2", **TINY_LLAMA | {"num_hidden_layers": 4, "sliding_window": 7}, layer_types=kinds)
    change_layers(monkeypatch, "gemma2", reference, reference.model.layers)
    reference.save_pretrained(tmp_path / "model")
    return tmp_path / "model", reference


def test_loaded_and_exported(gemma2, tmp_path, backend):
    folder, reference = gemma2
    loaded = Engine.from_pretrained(folder, "float32", backend, threads=1)
    loaded.export(tmp_path / "export")
    op_calls = (tmp_path / "export" / "model.json").read_text().count("paddle_infer_transformer")
    assert op_calls == (0 if backend == "portable" else 3)
    for engine in (loaded, Engine.from_pretrained(tmp_path / "export", threads=1)):
        assert relative_error(engine.logits([PROMPT])[0], reference_logits(reference, PROMPT)) < TOLERANCE
        [result] = engine.generate([PROMPT], SamplingParams(max_new_tokens=3, ignore_eos=True))
        assert result.token_ids == reference_greedy(reference, PROMPT, 3)


def test_on_two_ranks(gemma2):
    folder, reference = gemma2
    logits = Ranks(2, select_backend(native())).logits(folder)
    assert relative_error(logits[: len(PROMPT)], reference_logits(reference, PROMPT)) < TOLERANCE


def test_between_cross_attention_layers(tmp_path, monkeypatch):
    reference, processor = build("idefics", tmp_path)
    # A cross-attention layer takes its sizes from the layer after it.
    cross = reference.model.gated_cross_attn_layers[1]
    cross.mlp = type(cross.mlp)(reference.config.hidden_size, *LAYERS[2][:2])
    change_layers(monkeypatch, "idefics", reference, reference.model.layers)
    reference.save_pretrained(tmp_path)
    engine = Engine.from_pretrained(tmp_path, "float32", threads=1)
    assert_matches_transformers([engine], reference, processor, mixed_prompts("idefics", tmp_path)[:2], new_tokens=2)


_LAYER_SPECS = st.builds(
    LayerSpec,
    st.sampled_from([8, 16]),
    st.just("relu"),
    attention_scale=st.sampled_from([None, 0.5]),
    window=st.integers(0, 3),
)


@given(st.lists(_LAYER_SPECS, min_size=1, max_size=9), st.integers(0, 3))
def test_a_split_keeps_every_layer_and_cuts_only_where_it_must(layers, interval):
    stacks = TransformerSpec(tuple(layers), 8, 2, 1, 4).split(interval)
    assert [layer for stack in stacks for layer in stack.layer_specs] == layers
    assert [stack.cache_layer(n) for stack in stacks for n in range(stack.layers)] == list(range(len(layers)))
    unlike = {n for n, (before, layer) in enumerate(pairwise(layers), 1) if before.intermediate != layer.intermediate}
    starts = unlike | set(range(0, len(layers), interval or len(layers)))
    assert [stack.first_cache_layer for stack in stacks] == sorted(starts)


def test_one_op_call_refuses_unlike_layers():
    spec = TransformerSpec((LayerSpec(8, "relu"), LayerSpec(8, "silu")), 8, 2, 1, 4)
    with pytest.raises(ValueError, match="several kinds"):
        FusedMultiTransformer(spec, select_backend("portable"), "float32")
