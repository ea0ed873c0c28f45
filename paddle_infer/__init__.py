"""Fused-transformer inference for PaddlePaddle."""

import importlib
from typing import TYPE_CHECKING, Any

from paddle_infer.errors import (
    BackendError,
    CheckpointError,
    ExportError,
    NumericalError,
    PaddleInferError,
    RankError,
    RequestError,
    TooLongError,
)
from paddle_infer.paddle_import import import_paddle as _import_paddle
from paddle_infer.version import __version__ as __version__

if TYPE_CHECKING:
    from paddle_infer.engine.embeddings import Embedding, Relevance
    from paddle_infer.engine.engine import Engine
    from paddle_infer.engine.info import EngineInfo
    from paddle_infer.generation.labels import Classification
    from paddle_infer.generation.params import SamplingParams
    from paddle_infer.generation.results import Chunk, Result, ToolCall
    from paddle_infer.models.vision.perceiver import PerceiverResampler
    from paddle_infer.nn.causal_lm import FusedCausalLM
    from paddle_infer.ops.padding import get_padding_offset, rebuild_padding
    from paddle_infer.processing.prompt import Prompt

__all__ = [
    "BackendError",
    "CheckpointError",
    "Chunk",
    "Classification",
    "Embedding",
    "Engine",
    "EngineInfo",
    "ExportError",
    "FusedCausalLM",
    "NumericalError",
    "PaddleInferError",
    "PerceiverResampler",
    "Prompt",
    "RankError",
    "Relevance",
    "RequestError",
    "Result",
    "SamplingParams",
    "TooLongError",
    "ToolCall",
    "get_padding_offset",
    "rebuild_padding",
]

# Loaded on first use: importing Paddle takes seconds, which `--help` should not pay.
_MODULES = {
    "Chunk": "generation.results",
    "Classification": "generation.labels",
    "Embedding": "engine.embeddings",
    "Engine": "engine.engine",
    "EngineInfo": "engine.info",
    "FusedCausalLM": "nn.causal_lm",
    "PerceiverResampler": "models.vision.perceiver",
    "Prompt": "processing.prompt",
    "Relevance": "engine.embeddings",
    "Result": "generation.results",
    "SamplingParams": "generation.params",
    "ToolCall": "generation.results",
    "get_padding_offset": "ops.padding",
    "rebuild_padding": "ops.padding",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _MODULES[name].startswith(("engine.engine", "models.", "nn.")):
        _import_paddle()
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
