"""Converts a BERT for ONNX Runtime, or quantises the result. Arguments: SOURCE WEIGHT_FORMAT OUTPUT."""

import shutil
import sys
from pathlib import Path

import onnx
from onnxruntime.quantization import quantize_dynamic
from optimum.exporters.onnx import main_export

MODEL_FILE = "model.onnx"


def export(checkpoint: str, output: str) -> None:
    # O2 fuses attention, GELU and the norms. O3 would also approximate GELU.
    main_export(checkpoint, output, task="feature-extraction", library_name="transformers", optimize="O2")


def quantize(source: str, output: str) -> None:
    """A scale for each channel of the weights, and one for each input, found as it runs."""
    shutil.copytree(source, output, ignore=shutil.ignore_patterns(MODEL_FILE))
    quantize_dynamic(
        Path(source, MODEL_FILE),
        Path(output, MODEL_FILE),
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},  # shape inference does not know the fused ops
    )


def main(source: str, weight_format: str, output: str) -> None:
    {"float32": export, "int8": quantize}[weight_format](source, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
