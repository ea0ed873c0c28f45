"""AWQ's layout `gemm`. Codes are packed along the outputs, and a word holds the even ones first."""

from paddle_infer.batch import Array
from paddle_infer.checkpoint.quantized.matrix import PackedMatrix, unpack
from paddle_infer.checkpoint.quantized.parts import Method, Parts, in_runs, read_bits, read_group_size
from paddle_infer.checkpoint.settings import Settings


def _by_output(words: Array) -> Array:
    """[rows, outputs / 8] as [outputs, rows]."""
    nibbles = unpack(words.T, 4).reshape(words.shape[1], len(words), 2, 4)
    return nibbles.transpose(0, 3, 2, 1).reshape(-1, len(words))


def awq(config: Settings) -> Method:
    read_bits(config, "bits", 4, (4,))
    usual_size, layout = read_group_size(config, 128), config.spelling("version", "format")
    if str(config.values.get(layout, "gemm")).lower() != "gemm":
        config.refuse(layout, "gemm")
    if config.values.get("backend") == "llm-awq":
        config.refuse("backend", "autoawq")
    if not config.flag("zero_point", True):
        config.refuse("zero_point", "true")

    def open_matrix(parts: Parts) -> PackedMatrix:
        inputs, words = parts.matrix_shape("qweight")
        size, groups = in_runs(inputs, usual_size)
        codes, zeros = parts.words("qweight", (inputs, words)), parts.words("qzeros", (groups, words))
        scales = parts.floats("scales", (groups, 8 * words))
        return PackedMatrix(
            (8 * words, inputs),
            4,
            size,
            lambda rows: _by_output(codes())[rows],
            lambda: scales().T,
            lambda: _by_output(zeros()),
        )

    return Method("AWQ", "qweight", open_matrix)
