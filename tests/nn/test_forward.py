"""The layer's logits for padded batches: eager, traced and saved."""

import numpy as np
import paddle
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from paddle.static import InputSpec

from paddle_infer import CheckpointError, FusedCausalLM, RequestError
from tests.nn.padded import MASK, assert_logits, padded_ids, tensors
from tests.support.checkpoints import OPT_350M, TINY
from tests.support.oracle import TINY_LLAMA, random_model, relative_error

SPECS = [InputSpec([None, None], "int64", "input_ids"), InputSpec([None, None], "int64", "attention_mask")]
GEMMA2 = TINY_LLAMA | {"sliding_window": 7, "final_logit_softcapping": 3.0}


class Doubling(paddle.nn.Layer):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.factor = self.create_parameter([1], default_initializer=paddle.nn.initializer.Constant(2))

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask=attention_mask) * self.factor


def built_from(reference, **options):
    layer = FusedCausalLM(reference.config, threads=1, **options)
    layer.set_state_dict({key: value.numpy() for key, value in reference.state_dict().items()})
    return layer


@settings(max_examples=10)
@given(
    mask=arrays(bool, st.tuples(st.integers(1, 3), st.integers(1, 40)), fill=st.nothing()),
    pad=st.sampled_from([0, -1, 211, 2**40]),
)
@example(mask=MASK, pad=-100)
@example(mask=np.zeros((2, 3), bool), pad=-100)
def test_padding_may_lie_anywhere(layer, tiny_reference, mask, pad):
    ids = padded_ids(mask, pad)
    assert_logits(layer(*tensors(ids, mask)), tiny_reference, ids, mask)


@pytest.mark.parametrize(
    ("family", "options"), [*TINY.items(), ("opt", TINY["opt"] | OPT_350M), ("gemma", TINY_LLAMA), ("gemma2", GEMMA2)]
)
def test_every_family_equals_transformers_on_the_padded_batch(family, options):
    reference, ids, real = random_model(family, **options), padded_ids(MASK, pad=0), MASK.astype(bool)
    layer = built_from(reference)
    assert_logits(layer(*tensors(ids, MASK)), reference, ids, MASK)
    with torch.no_grad():
        embeds = reference.get_input_embeddings()(torch.tensor(ids)).numpy()
    embeds[~real] = np.nan
    assert_logits(layer(inputs_embeds=paddle.to_tensor(embeds), attention_mask=MASK), reference, ids, MASK)


def test_the_mask_is_optional_and_lists_serve(layer, tiny_reference):
    ids = padded_ids(np.ones((2, 5)))
    assert_logits(layer(ids.tolist()), tiny_reference, ids, np.ones((2, 5)))


def test_padding_is_not_computed(layer, monkeypatch):
    (decoder,) = layer.children()
    forward, tokens = decoder.forward, []
    monkeypatch.setattr(decoder, "forward", lambda step, cache: tokens.extend(step.token_ids) or forward(step, cache))
    layer(padded_ids(MASK), MASK)
    assert len(tokens) == MASK.sum()


def test_quantised_logits_are_the_engines(tiny_reference):
    layer, ids = built_from(tiny_reference, weights="int8", backend="cpu"), padded_ids(MASK)
    real = MASK[2].astype(bool)
    assert np.array_equal(layer(ids, MASK).numpy()[2, real], layer.engine().logits(ids[2, real])[0])


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_parent_saves_with_dynamic_batch_and_length(backend, tmp_path):
    reference = random_model("llama", **TINY_LLAMA | {"num_hidden_layers": 1, "max_position_embeddings": 36})
    paddle.jit.save(Doubling(built_from(reference, backend=backend)).eval(), str(tmp_path / "parent"), SPECS)
    loaded = paddle.jit.load(str(tmp_path / "parent"))
    for mask in (MASK, MASK[2:3, :4], MASK[3:4]):
        ids = padded_ids(mask)
        assert_logits(loaded(*tensors(ids, mask)) / 2, reference, ids, mask)
    for ids, limit in (([[5, -1]], "211"), ([[5, 2**32 + 5]], "211"), ([[5] * 37], "36")):
        with pytest.raises((ValueError, IndexError), match=limit):
            loaded(*tensors(ids, np.ones_like(ids)))


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_follows_new_weights(tiny_reference, full_graph):
    layer = paddle.jit.to_static(built_from(tiny_reference), input_spec=SPECS, full_graph=full_graph)
    ids = padded_ids(MASK)
    assert_logits(layer(*tensors(ids, MASK)), tiny_reference, ids, MASK)
    other = random_model("llama", seed=1, **TINY_LLAMA)
    layer.set_state_dict({key: value.numpy() for key, value in other.state_dict().items()})
    assert_logits(layer(*tensors(ids[:3, :9], MASK[:3, :9])), other, ids[:3, :9], MASK[:3, :9])
    if full_graph:
        with pytest.raises(CheckpointError, match="has been traced"):
            layer.set_state_dict({key: value.half().numpy() for key, value in other.state_dict().items()})


def test_a_trained_layer_before_it_gets_no_gradient_and_one_after_it_does(tiny_reference):
    layer, before, after = built_from(tiny_reference), paddle.nn.Linear(3, 54), paddle.nn.Linear(211, 1)
    model = paddle.nn.Sequential(before, after)
    inputs = paddle.rand([2, 4, 3])

    def loss(inputs):
        return after(layer(inputs_embeds=before(inputs))).sum()

    expected = layer(inputs_embeds=before(inputs)).numpy().sum(axis=(0, 1))
    for function in (loss, paddle.jit.to_static(loss, full_graph=True)):
        model.clear_gradients(set_to_zero=False)
        function(inputs).backward()
        assert relative_error(after.weight.grad.numpy()[:, 0], expected) < 1e-5
        assert before.weight.grad is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of"),
        ({"input_ids": [[1]], "inputs_embeds": np.ones((1, 1, 54))}, "exactly one of"),
        ({"input_ids": [1, 2]}, r"\[batch, length\]"),
        ({"input_ids": [[]]}, "not be empty"),
        ({"input_ids": [[1, 2], [3]]}, "padded to one length"),
        ({"input_ids": "text"}, "array of numbers, not str"),
        ({"input_ids": [[1.5]]}, "must be integers"),
        ({"input_ids": [[1, 2], [3, -1]]}, r"input_ids\[1, 1\] is -1"),
        ({"input_ids": [[211]]}, "0 to 210"),
        ({"input_ids": [[1] * 513]}, "513 tokens.*holds 512"),
        ({"input_ids": [[1, 2]], "attention_mask": np.ones((1, 1, 2, 2))}, r"shape, \[1, 2\]"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0, -1e4]]}, "additive"),
        ({"inputs_embeds": np.ones((1, 2, 5))}, r"\[batch, length, 54\]"),
        ({"inputs_embeds": np.full((1, 2, 54), np.inf)}, r"inputs_embeds\[0, 0\] is not finite"),
    ],
)
def test_bad_input_is_named(layer, arguments, message):
    for method in (layer, layer.generate):
        with pytest.raises(RequestError, match=message):
            method(**arguments)
