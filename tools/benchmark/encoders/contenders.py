"""Who competes on each workload, by precision class, from the widest. The first of all is the reference."""

from dataclasses import replace

from .. import environments
from ..contenders import CTRANSLATE2, DYNAMIC, TRANSFORMERS, Contender, Engine

TRANSLATOR = replace(CTRANSLATE2, adapter="ctranslate2_translator")
SENTENCE_TRANSFORMERS = Engine("sentence-transformers", "sentence_transformers")
ONNX_RUNTIME = Engine("onnxruntime", "onnxruntime", environments.ONNX_RUNTIME, "to_onnx")
OPENVINO = Engine("openvino", "openvino_encoder", environments.OPENVINO, "to_openvino_encoder")


def _ours(weights: str) -> Contender:
    # The texts repeat at each turn, so a prefix cache would save work.
    options = {"weights": weights, "backend": "cpu", "prefix_caching": False}
    return Contender(f"paddle-infer {weights}", DYNAMIC, weights, options)


def _torch(name: str, engine: Engine, dtype: str) -> Contender:
    return Contender(f"{name} {dtype}", engine, dtype, {"dtype": dtype})


SUMMARIZERS = {
    "float32": [
        _torch("Transformers", TRANSFORMERS, "float32"),
        Contender("CTranslate2 float32", TRANSLATOR, "float32"),
        _ours("float32"),
    ],
    "16-bit": [_torch("Transformers", TRANSFORMERS, "bfloat16"), _ours("bfloat16")],
    "int8": [Contender("CTranslate2 int8", TRANSLATOR, "int8"), _ours("int8")],
}

_ONNX = Contender("ONNX Runtime float32", ONNX_RUNTIME, "float32")
_F32_HINT = {"INFERENCE_PRECISION_HINT": "f32"}
_OPENVINO = Contender("OpenVINO float32", OPENVINO, "fp32", _F32_HINT)
EMBEDDERS = {
    "float32": [_torch("sentence-transformers", SENTENCE_TRANSFORMERS, "float32"), _ONNX, _OPENVINO, _ours("float32")],
    "16-bit": [
        _torch("sentence-transformers", SENTENCE_TRANSFORMERS, "bfloat16"),
        # Left to itself, it multiplies in bfloat16 where the processor can.
        Contender("OpenVINO default", OPENVINO, "fp32"),
        _ours("bfloat16"),
    ],
    "int8": [
        Contender("ONNX Runtime int8", ONNX_RUNTIME, "int8", source=_ONNX),
        Contender("OpenVINO int8 weights", OPENVINO, "int8", source=_OPENVINO),
        Contender("OpenVINO static int8", OPENVINO, "static-int8", source=_OPENVINO),
        _ours("int8"),
    ],
}
