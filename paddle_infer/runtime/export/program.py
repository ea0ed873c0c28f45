"""Saves a model's step, its generation loop and its image encoder as static programs: STEM.json and STEM.pdiparams."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor
from paddle.static import InputSpec

from paddle_infer.batch import Step
from paddle_infer.card import ModelCard, VisionCard
from paddle_infer.models.causal_lm import CausalLM
from paddle_infer.ops.backend import Backend
from paddle_infer.runtime.export.loop.graph import generate
from paddle_infer.runtime.export.loop.inputs import LoopInputs, input_specs
from paddle_infer.runtime.export.paths import utf8_path


@paddle.jit.not_to_static
def _trace(function: Callable[..., Any], inputs: list[Tensor]) -> Any:
    """Runs as plain Python: a model's only control flow on tensors is an explicit loop op."""
    return function(*inputs)


class _Program(paddle.nn.Layer):
    def __init__(self, model: paddle.nn.Layer, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self._function = function

    def forward(self, inputs: list[Tensor]) -> Any:
        return _trace(self._function, inputs)


def save_program(model: CausalLM, card: ModelCard, stem: Path) -> None:
    """The inputs are the step's fields, the cache, and the memory if the model cross-attends."""
    special = {"embeds": ([None, card.embedding_width], "float32"), "block_tables": ([None, None], "int32")}
    inputs = [InputSpec(*special.get(name, ([None], "int32")), name) for name in Step._fields]
    inputs.append(InputSpec([card.cache.layers, None, *card.cache.block_shape], card.cache.dtype, "cache"))
    if card.vision and card.vision.cross_attention:
        inputs.append(InputSpec([None, card.vision.feature_width], "float32", "memory"))
        inputs.append(InputSpec([None, 2], "int32", "memory_spans"))
    fields = len(Step._fields)
    _save(_Program(model, lambda *given: model.forward(Step(*given[:fields]), *given[fields:])), inputs, stem)


def save_loop(model: CausalLM, card: ModelCard, backend: Backend, stem: Path) -> None:
    """Keeps no weights. The loop has the step's tensors under the same names, so it loads the step's file."""
    _save(_Program(model, lambda *given: generate(model, card, backend, LoopInputs(*given))), input_specs(card), stem)
    stem.with_suffix(".pdiparams").unlink()


def save_image_encoder(encoder: paddle.nn.Layer, card: VisionCard, stem: Path) -> None:
    pixels = InputSpec([3, card.image_size, card.image_size], "float32", "pixels")
    _save(_Program(encoder, encoder.forward), [pixels], stem)


def _save(program: _Program, inputs: list[InputSpec], stem: Path) -> None:
    with warnings.catch_warnings(), utf8_path(stem) as path:
        warnings.filterwarnings("ignore", module=r"paddle\.")
        paddle.jit.save(paddle.jit.to_static(program, input_spec=[inputs], full_graph=True), path)
