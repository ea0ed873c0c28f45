"""Who competes in each precision class, and with which settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from . import environments
from .checkouts import Checkout
from .environments import Environment
from .models import HasCheckpoint
from .storage import CACHE, build_once


@dataclass(frozen=True)
class Engine:
    name: str  # as given to --engines
    adapter: str  # a module of `adapters`
    environment: Environment = environments.CURRENT
    converter: str | None = None  # a module of `converters`; None reads the checkpoint or the source as it is
    is_ours: bool = False
    unsupported: Mapping[str, str] = field(default_factory=dict)  # model name -> reason
    converter_arguments: tuple[str, ...] = ()
    is_timed: bool = True


DYNAMIC = Engine("dynamic", "paddle_infer", is_ours=True)
EXPORTED = Engine("exported", "paddle_infer", converter="to_export", is_ours=True)
# Calibration changes the levels and scales, not the layout, so only its quality is of interest.
CALIBRATED = replace(EXPORTED, name="calibrated", converter_arguments=("auto",), is_timed=False)
# On the very file that llama.cpp runs.
GGUF = Engine("gguf", "paddle_infer", is_ours=True, unsupported={"gpt2": "the benchmark converts no GPT-2 to GGUF"})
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
ENGINES = {
    engine.name: engine
    for engine in (DYNAMIC, EXPORTED, CALIBRATED, GGUF, TRANSFORMERS, CTRANSLATE2, OPENVINO, LLAMACPP)
}


@dataclass(frozen=True)
class Contender:
    """One engine with one weight format and its settings: a row of the table."""

    label: str
    engine: Engine
    weights: str  # in the engine's own words
    options: Mapping[str, Any] = field(default_factory=dict)  # for the adapter
    source: "Contender | None" = None  # whose model is read, in place of the checkpoint
    baseline: Checkout | None = None  # another commit of this project, to run in place of this one

    def prepare(self, model: HasCheckpoint, exports: Path) -> Path:
        """Installs the engine and returns the model in its format."""
        engine, converter = self.engine, self.engine.converter
        engine.environment.install()

        def source() -> Path:
            return self.source.prepare(model, exports) if self.source else model.checkpoint()

        if converter is None:
            return source()

        def convert(draft: Path) -> None:
            engine.environment.convert(converter, source(), self.weights, draft, *engine.converter_arguments)

        # Our exports stay out of the cache: they would go stale as the engine changes.
        folder = exports if engine.is_ours else CACHE / "models"
        return build_once(folder / model.name / f"{engine.name}-{self.weights}", convert)


def _dynamic(label: str, weights: str) -> Contender:
    return Contender(label, DYNAMIC, weights, {"weights": weights, "backend": "cpu"})


def _ours(weights: str) -> list[Contender]:
    label = f"paddle-infer {weights}"
    return [_dynamic(label, weights), Contender(f"{label}, exported", EXPORTED, weights)]


def _quantized_openvino(weights: str) -> list[Contender]:
    # It computes in bfloat16 where the processor can. Which of the two is faster depends on the workload.
    plain = Contender(f"OpenVINO {weights}", OPENVINO, weights, source=OPENVINO_FP16)
    return [plain, replace(plain, label=f"{plain.label}, f32 hint", options={"INFERENCE_PRECISION_HINT": "f32"})]


def _quantized_llamacpp(*file_types: str) -> list[Contender]:
    return [Contender(f"llama.cpp {each}", LLAMACPP, each, source=LLAMACPP_F16) for each in file_types]


REFERENCE = Contender("Transformers float32", TRANSFORMERS, "float32", {"dtype": "float32"})
OPENVINO_FP16 = Contender("OpenVINO fp16", OPENVINO, "fp16")
LLAMACPP_F16 = Contender("llama.cpp F16", LLAMACPP, "F16")
CONTENDERS = {
    "16-bit": [
        *_ours("auto"),
        REFERENCE,
        Contender("Transformers bfloat16", TRANSFORMERS, "bfloat16", {"dtype": "bfloat16"}),
        Contender("CTranslate2 float32", CTRANSLATE2, "float32"),
        OPENVINO_FP16,
        LLAMACPP_F16,
        Contender("llama.cpp BF16", LLAMACPP, "BF16"),
    ],
    "int8": [
        *_ours("int8"),
        Contender("CTranslate2 int8", CTRANSLATE2, "int8"),
        *_quantized_openvino("int8"),
        *_quantized_llamacpp("Q8_0"),
    ],
    "int4": [
        *_ours("int4"),
        _dynamic("paddle-infer uint4", "uint4"),
        *(Contender(f"paddle-infer {weights}, calibrated", CALIBRATED, weights) for weights in ("int4", "uint4")),
        Contender("paddle-infer GGUF Q4_K_M", GGUF, "Q4_K_M", {"backend": "cpu"}, *_quantized_llamacpp("Q4_K_M")),
        *_quantized_openvino("int4"),
        *_quantized_llamacpp("Q4_0", "Q4_K_M"),
    ],
}


def contender_of(engine: Engine, precision: str) -> Contender:
    """The engine's first contender in a precision class."""
    return next(each for each in CONTENDERS[precision] if each.engine is engine)


def baseline_of(checkout: Checkout, precision: str) -> Contender:
    ours = contender_of(DYNAMIC, precision)
    return replace(ours, label=f"{checkout.label} {ours.weights}", baseline=checkout)
