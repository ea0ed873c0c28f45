"""The fused weights as a state dict."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_infer.card import ModelCard
from paddle_infer.errors import CheckpointError
from paddle_infer.ops import gpu
from paddle_infer.ops.transfers import moved_to
from paddle_infer.runtime.dynamic import DynamicRunner

FUSED_PREFIX = "fused_"


def fused_name(card: ModelCard) -> str:
    """What the keys start with. Packed float16 and bfloat16 have one shape and type, so only this tells them apart."""
    return f"{FUSED_PREFIX}{card.backend}_{card.weights}"


def is_fused(state_dict: Mapping[str, Any]) -> bool:
    return any(key.startswith(FUSED_PREFIX) for key in state_dict)


def same_layout(first: DynamicRunner, second: DynamicRunner) -> bool:
    def layout(runner: DynamicRunner) -> tuple[object, ...]:
        return runner.card, runner.model.spec, {key: value.shape for key, value in runner.model.state_dict().items()}

    return layout(first) == layout(second)


def copy_state(source: Mapping[str, Any], target: Mapping[str, Tensor], place: gpu.Place) -> None:
    """Checks every tensor before it overwrites any."""
    remedy = (
        "Fused weights fit only a layer that already has weights of the same model, format and backend. "
        "Give the unfused weights instead."
    )
    for kind, keys in (("an unexpected", source.keys() - target.keys()), ("no", target.keys() - source.keys())):
        if keys:
            raise CheckpointError(f"The state dict has {kind} tensor {min(keys)}. {remedy}")
    for key, tensor in target.items():
        given = source[key]
        if not isinstance(given, paddle.Tensor | np.ndarray):
            raise CheckpointError(f"{key} must be an array or a tensor, not {type(given).__name__}.")
        if _describe(given) != _describe(tensor):
            raise CheckpointError(f"The tensor {key} is {_describe(given)}, not {_describe(tensor)}. {remedy}")
    gpu.wait_for_stream(place)  # A queued step may still be reading the old weights.
    with gpu.on_device(place):  # `set_value` moves its tensor to the default device.
        for key, tensor in target.items():
            given = source[key]
            tensor.set_value(moved_to(given, place) if isinstance(given, paddle.Tensor) else given)


def _describe(values: Any) -> str:
    return f"{str(values.dtype).removeprefix('paddle.')} {list(values.shape)}"
