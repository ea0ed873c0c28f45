"""Saves a model's step, its generation loop and its encoders as static programs: STEM.json and STEM.pdiparams."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor
from paddle.static import InputSpec

from paddle_infer.card import ModelCard, VisionCard
from paddle_infer.models.causal_lm import CausalLM
from paddle_infer.models.encoders.pooling import PooledModel
from paddle_infer.ops.backend import Backend
from paddle_infer.runtime.export.loop.graph import generate
from paddle_infer.runtime.export.loop.inputs import LoopInputs, loop_inputs
from paddle_infer.runtime.export.paths import utf8_path
from paddle_infer.runtime.inputs import Input, encode_step, forward_step, packed_inputs, step_inputs, vision_inputs

_Function = Callable[[dict[str, Tensor]], Any]


@paddle.jit.not_to_static
def _trace(function: _Function, names: list[str], tensors: list[Tensor]) -> Any:
    """Runs as plain Python: a model's only control flow on tensors is an explicit loop op."""
    return function(dict(zip(names, tensors, strict=True)))


class _Program(paddle.nn.Layer):
    def __init__(self, model: paddle.nn.Layer, function: _Function, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self._function, self._names = function, names

    def forward(self, inputs: list[Tensor]) -> Any:
        return _trace(self._function, self._names, inputs)


def save_program(model: CausalLM | PooledModel, card: ModelCard, stem: Path) -> None:
    _save(model, lambda given: forward_step(model, given), step_inputs(card), stem)


def save_encoder(model: CausalLM, card: ModelCard, stem: Path) -> None:
    """The program returns the cache's shape: that keeps the writes in it, and Paddle has no cache to copy out."""
    _save(model, lambda given: paddle.shape(encode_step(model, given)), packed_inputs(card), stem)


def save_loop(model: CausalLM, card: ModelCard, backend: Backend, stem: Path) -> None:
    """Keeps no weights. The loop has the step's tensors under the same names, so it loads the step's file."""
    _save(model, lambda given: generate(model, card, backend, LoopInputs(**given)), loop_inputs(card), stem)
    stem.with_suffix(".pdiparams").unlink()


def save_image_encoder(encoder: paddle.nn.Layer, card: VisionCard, stem: Path) -> None:
    def forward(given: dict[str, Tensor]) -> Any:
        return _one_stage(encoder, given, range(card.patches.layers + 3)) if card.patches else encoder.forward(**given)

    _save(encoder, forward, vision_inputs(card), stem)


def _one_stage(tower: paddle.nn.Layer, given: dict[str, Tensor], stages: range) -> Tensor:
    """Branches to the stage that is asked for, so that one program with one copy of the weights serves them all."""
    if len(stages) == 1:
        return tower.forward(stages[0], given)
    middle = len(stages) // 2
    return paddle.static.nn.cond(
        given["stage"] < stages[middle],
        lambda: _one_stage(tower, given, stages[:middle]),
        lambda: _one_stage(tower, given, stages[middle:]),
    )


def _save(model: paddle.nn.Layer, function: _Function, inputs: dict[str, Input], stem: Path) -> None:
    program = _Program(model, function, list(inputs))
    specs = [InputSpec(list(shape), dtype, name) for name, (shape, dtype) in inputs.items()]
    with warnings.catch_warnings(), utf8_path(stem) as path:
        warnings.filterwarnings("ignore", module=r"paddle\.")
        paddle.jit.save(paddle.jit.to_static(program, input_spec=[specs], full_graph=True), path)
