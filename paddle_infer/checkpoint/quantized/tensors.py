"""Presents the parts of each packed matrix as one tensor, under the key that its floats would have."""

from dataclasses import replace
from pathlib import Path

from paddle_infer.batch import Array
from paddle_infer.checkpoint.quantized.awq import awq
from paddle_infer.checkpoint.quantized.compressed import compressed_tensors
from paddle_infer.checkpoint.quantized.gptq import gptq
from paddle_infer.checkpoint.quantized.matrix import PackedMatrix
from paddle_infer.checkpoint.quantized.parts import Method, Parts
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.stored import Window
from paddle_infer.checkpoint.tensors import TensorEntry, Tensors
from paddle_infer.errors import CheckpointError
from paddle_infer.quantization import QuantizedMatrix

_SECTION = "quantization_config"
_METHODS = {"gptq": gptq, "awq": awq, "compressed-tensors": compressed_tensors}


def read_method(config: Settings) -> Method | None:
    """Refuses what the config alone shows to be unsupported. PaddleNLP's section names no method."""
    section = config.values.get(_SECTION)
    if not isinstance(section, dict) or not section.get("quant_method"):
        return None
    return config.section(_SECTION).choice("quant_method", None, _METHODS)(config.section(_SECTION))


def open_tensors(folder: Path, config: Settings) -> Tensors:
    method, tensors = read_method(config), Tensors(folder)
    if method:
        return QuantizedTensors(tensors, method)
    if packed := next((key for key in tensors.entries if key.endswith((".qweight", ".weight_packed"))), None):
        raise CheckpointError(
            f"The tensor {packed} is quantised, but {config.label(_SECTION)} names no quant_method. Copy the settings "
            f"from the file that has them, such as quantize_config.json, and add one of {', '.join(_METHODS)}."
        )
    return tensors


def check_method_was_read(config: Settings, tensors: Tensors) -> None:
    if not config.values.get(_SECTION) or tensors.quantized_format():
        return
    config.section(_SECTION).choice("quant_method", None, _METHODS)
    raise CheckpointError(
        f"{config.label(_SECTION)} is set, but none of the weights were read as quantised. "
        "Give a quantised checkpoint as its folder, or take that option out if the weights are floats."
    )


class QuantizedTensors(Tensors):
    """Opening it also reads and checks the zeros and the indices of groups, which are small."""

    def __init__(self, source: Tensors, method: Method) -> None:
        self._source, self.from_paddle = source, source.from_paddle
        self._matrices: dict[str, PackedMatrix] = {}  # By stored key, which outlasts renaming.
        self.entries = dict(source.entries)
        for key, entry in source.entries.items():
            module, _, part = key.rpartition(".")
            if part == method.marker:
                self._add(method, module, entry)

    def _add(self, method: Method, module: str, marker: TensorEntry) -> None:
        parts = Parts(self._source, module)
        if "weight" in parts:
            parts.refuse("weight", f"is stored both as floats and as {method.marker}")
        matrix = self._matrices[marker.stored_key] = method.open(parts)
        for key in parts.used:
            del self.entries[key]
        self.entries[f"{module}.weight"] = replace(
            marker,
            shape=matrix.shape,
            dtype=matrix.format,
            stored_as=f"{method.name} {matrix.describe()}",
            is_widened=matrix.is_widened,
            input_order=matrix.input_order,
        )
        # AutoGPTQ gave a bias of zeros to the matrices that have none.
        if "bias" in parts and not self._source.read(bias := f"{module}.bias").any():
            self.entries[bias] = replace(self.entries[bias], is_spare=True)

    def _read_bits(self, entry: TensorEntry, window: Window | None) -> Array:
        return self._source._read_bits(entry, window)

    def _read_levels(self, entry: TensorEntry, rows: slice) -> QuantizedMatrix:
        return self._matrices[entry.stored_key].levels(rows)

    def _read_dequantized(self, entry: TensorEntry, rows: slice) -> Array:
        return self._matrices[entry.stored_key].weights(rows)
