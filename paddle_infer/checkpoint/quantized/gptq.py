"""GPTQ, as AutoGPTQ, GPTQModel and Transformers write it. Codes are packed along the inputs."""

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.checkpoint.quantized.matrix import PackedMatrix, unpack, word_count
from paddle_infer.checkpoint.quantized.parts import BITS, Method, Parts, in_runs, read_bits, read_group_size
from paddle_infer.checkpoint.settings import Settings

_STORES_ZEROS_LESS_ONE = {"gptq": True, "gptq_v2": False}
_ONES = {4: np.uint32(0x11111111), 8: np.uint32(0x01010101)}


def gptq(config: Settings) -> Method:
    usual_bits, usual_size = read_bits(config, "bits", None), read_group_size(config, 128)
    format_key = config.spelling("checkpoint_format", "format")
    less_one = config.choice(format_key, "gptq", _STORES_ZEROS_LESS_ONE)
    config.choice("pack_dtype", "int32", {"int32": None})
    config.forbid("is_marlin_format", "rotation", "adapter")
    is_symmetric, is_reordered = config.flag("sym", True), config.flag("desc_act", False)
    # `dynamic` gives some modules other bits or groups by patterns. Their tensors tell the same.
    varies = bool(config.values.get("dynamic"))

    def open_matrix(parts: Parts) -> PackedMatrix:
        words, outputs = parts.matrix_shape("qweight")
        bits = round(parts.matrix_shape("qzeros")[1] * 32 / outputs) if varies else usual_bits
        if bits not in BITS:
            parts.refuse("qweight", f"has {bits} bits", "Use a checkpoint with 4 or 8.")
        inputs, size = words * 32 // bits, usual_size
        index = parts.group_index("g_idx", inputs) if is_reordered or "g_idx" in parts else None
        if varies:
            size = -(-inputs // parts.matrix_shape("scales")[0]) if index is None else int((index == 0).sum())
        size, groups = in_runs(inputs, size)
        codes, scales = parts.words("qweight", (words, outputs)), parts.floats("scales", (groups, outputs))
        stored_zeros = parts.words("qzeros", (groups, word_count(outputs, bits)))

        def zeros() -> Array:
            # By whole words, as a zero of 0 has borrowed from its neighbour.
            return unpack(stored_zeros().view(np.uint32) + _ONES[bits] * less_one, bits)[:, :outputs].T

        scattered = None if index is None else parts.if_scattered("g_idx", index, size)
        matrix = PackedMatrix(
            (outputs, inputs),
            bits,
            size,
            lambda rows: unpack(codes().T[rows], bits),
            lambda: scales().T,
            zeros,
            scattered,
        )
        if is_symmetric and (zeros() == matrix.middle + (1 if less_one else -1)).all():
            other = "gptq_v2" if less_one else "gptq"
            parts.refuse("qzeros", f"holds zeros as {other} does", f"Set {config.label(format_key)} to '{other}'.")
        return matrix

    return Method("GPTQ", "qweight", open_matrix)
