"""Who competes in each precision class, and with which settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import environments
from .environments import Environment
from .models import Model
from .storage import CACHE, build_once


@dataclass(frozen=True)
class Engine:
    name: str  # as given to --engines
    adapter: str  # a module of `adapters`
    environment: Environment = environments.CURRENT
    converter: str | None = None  # a module of `converters`; None reads the checkpoint itself
    is_ours: bool = False
    unsupported: Mapping[str, str] = field(default_factory=dict)  # model name -> reason


DYNAMIC = Engine("dynamic", "paddle_infer", is_ours=True)
EXPORTED = Engine("exported", "paddle_infer", converter="to_export", is_ours=True)
TRANSFORMERS = Engine("transformers", "transformers")
CTRANSLATE2 = Engine("ctranslate2", "ctranslate2", environments.CTRANSLATE2, "to_ctranslate2")
OPENVINO = Engine("openvino", "openvino", environments.OPENVINO, "to_openvino")
LLAMACPP = Engine(
    "llamacpp",
    "llamacpp",
    environments.LLAMACPP,
    "to_gguf",
    unsupported={"opt-125m": "llama.cpp has no OPT architecture"},
)
ENGINES = {engine.name: engine for engine in (DYNAMIC, EXPORTED, TRANSFORMERS, CTRANSLATE2, OPENVINO, LLAMACPP)}


@dataclass(frozen=True)
class Contender:
    """One engine with one weight format and its settings: a row of the table."""

    label: str
    engine: Engine
    weights: str  # in the engine's own words
    options: Mapping[str, Any] = field(default_factory=dict)  # for the adapter

    def prepare(self, model: Model, scratch: Path) -> Path:
        """Installs the engine and returns the model in its format."""
        engine, converter = self.engine, self.engine.converter
        engine.environment.install()
        checkpoint = model.checkpoint()
        if converter is None:
            return checkpoint
        # Our export is never kept: it would go stale as the engine changes.
        folder = scratch if engine.is_ours else CACHE / "models" / model.name
        return build_once(
            folder / f"{engine.name}-{self.weights}",
            lambda draft: engine.environment.convert(converter, checkpoint, self.weights, draft),
        )


def _ours(weights: str) -> list[Contender]:
    return [
        Contender("paddle-infer", DYNAMIC, weights, {"weights": weights, "backend": "cpu"}),
        Contender("paddle-infer, exported", EXPORTED, weights),
    ]


def _quantized_openvino(weights: str) -> list[Contender]:
    # It computes in bfloat16 where the processor can. Which of the two is faster depends on the workload.
    return [
        Contender(f"OpenVINO {weights}", OPENVINO, weights),
        Contender(f"OpenVINO {weights}, f32 hint", OPENVINO, weights, {"INFERENCE_PRECISION_HINT": "f32"}),
    ]


REFERENCE = Contender("Transformers float32", TRANSFORMERS, "float32", {"dtype": "float32"})
CONTENDERS = {
    "16-bit": [
        *_ours("bfloat16"),
        REFERENCE,
        Contender("Transformers bfloat16", TRANSFORMERS, "bfloat16", {"dtype": "bfloat16"}),
        Contender("CTranslate2 float32", CTRANSLATE2, "float32"),
        Contender("OpenVINO fp16", OPENVINO, "fp16"),
        Contender("llama.cpp F16", LLAMACPP, "F16"),
        Contender("llama.cpp BF16", LLAMACPP, "BF16"),
    ],
    "int8": [
        *_ours("int8"),
        Contender("CTranslate2 int8", CTRANSLATE2, "int8"),
        *_quantized_openvino("int8"),
        Contender("llama.cpp Q8_0", LLAMACPP, "Q8_0"),
    ],
    "int4": [*_ours("int4"), *_quantized_openvino("int4"), Contender("llama.cpp Q4_0", LLAMACPP, "Q4_0")],
}


def contender_of(engine: Engine, precision: str) -> Contender:
    """The engine's first contender in a precision class."""
    return next(each for each in CONTENDERS[precision] if each.engine is engine)
