"""The perceiver resampler as a layer by itself, against Transformers'."""

import numpy as np
import paddle
import pytest
import torch
from transformers import IdeficsConfig
from transformers.models.idefics.perceiver import IdeficsPerceiverResampler

from paddle_infer import PaddleInferError, PerceiverResampler
from tests.support.oracle import relative_error
from tests.support.vision import randomise

SIZES = (35, 2, 3, 9, 7)  # Width, depth, heads, head size and latents.


def reference_and_state(qk_norm=False):
    config = IdeficsConfig(vision_config={"embed_dim": 35}, perceiver_config={"qk_layer_norms_perceiver": qk_norm})
    reference = IdeficsPerceiverResampler(config, *SIZES)
    randomise(reference)
    return reference, {key: value.numpy() for key, value in reference.state_dict().items()}


@pytest.mark.parametrize(
    ("qk_norm", "weights", "tolerance"), [(False, "float32", 2e-5), (True, "float32", 2e-5), (True, "int8", 8e-2)]
)
@torch.no_grad()
def test_latents_match_for_any_batch_and_length(qk_norm, weights, tolerance, backend):
    reference, state = reference_and_state(qk_norm)
    layer = PerceiverResampler(*SIZES, qk_norm=qk_norm, weights=weights, backend=backend)
    layer.set_state_dict(state)
    for tokens in (1, 45):
        context = np.random.default_rng(tokens).normal(size=(3, tokens, 35)).astype(np.float32)
        expected = reference(torch.tensor(context)).numpy()
        assert relative_error(layer(paddle.to_tensor(context)).numpy(), expected) < tolerance
        assert relative_error(layer(paddle.to_tensor(context[1])).numpy(), expected[1]) < tolerance


def test_weights_that_do_not_fit_are_refused_by_name():
    _, state = reference_and_state()
    cases = {
        "layer_norm.bias": {key: value for key, value in state.items() if key != "layer_norm.bias"},
        "_layer_norm": reference_and_state(qk_norm=True)[1],
        "latents": state | {"latents": state["latents"][:3]},
    }
    for name, given in cases.items():
        with pytest.raises(PaddleInferError, match=name):
            PerceiverResampler(*SIZES).set_state_dict(given)


def test_a_bad_call_is_refused():
    layer = PerceiverResampler(*SIZES)
    with pytest.raises(PaddleInferError, match="set_state_dict"):
        layer(paddle.zeros([4, 35]))
    layer.set_state_dict(reference_and_state()[1])
    with pytest.raises(PaddleInferError, match="35"):
        layer(paddle.zeros([4, 36]))
