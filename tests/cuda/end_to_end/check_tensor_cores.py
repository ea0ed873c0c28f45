"""The tensor-core kernels in whole models, against Transformers, and on a card where they are wrong."""

import numpy as np
import pytest
import torch

from paddle_infer import Engine
from paddle_infer.ops import library
from paddle_infer.ops.backend import Weights
from paddle_infer.quantization import QuantizedMatrix
from tests.cuda.emulation_counts import graph_launches, kernel_launches
from tests.support.command import run_python
from tests.support.oracle import TINY_LLAMA, random_model, random_prompts, reference_logits, relative_error
from tests.support.packed_files import Scheme, fit_tables_to_int8, save_packed

# Together they take the prefill kernel, and the last one alone takes the decode kernel.
PROMPTS = random_prompts([70, 1, 4])
PRODUCT, DECODE = "3Job", "Splits"  # Types among those kernels' parameters.

ON_A_FAULTY_CARD = """
import pathlib, sys
import numpy as np
from paddle_infer import Engine
from tests.cuda.emulated_gpu import emulated_gpu

with emulated_gpu(pathlib.Path(sys.argv[3])):
    engine = Engine.from_pretrained(sys.argv[1], "int4", cache_bytes=1 << 20, prefix_caching=False)
    for _ in range(2):
        logits = [*engine.logits({prompts}), *engine.logits({prompts}[-1:])]
        print("done", file=sys.stderr, flush=True)
    np.save(sys.argv[2], np.concatenate(logits))
"""


def save_levels(folder, weights):
    """Saves a model that the format holds exactly, so that Transformers is its oracle. Returns Transformers' logits."""
    model = random_model("llama", **TINY_LLAMA | {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16})
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            lowest, unit = (-8, 1 / 32) if weights == "int4" and ".layers." in name else (-127, 1 / 512)
            levels = torch.randint(lowest + 1, -lowest, parameter.shape, generator=generator)
            levels[:, ::32] = lowest
            parameter.data = levels * unit
    model.model.norm.weight.data.fill_(1)  # Quantising moves part of it into the head.
    model.save_pretrained(folder)
    return np.concatenate([reference_logits(model, prompt) for prompt in [*PROMPTS, PROMPTS[-1]]])


@pytest.mark.parametrize("exported", [False, True], ids=["loaded", "exported"])
@pytest.mark.parametrize(
    ("weights", "tolerance"), [("float16", 3e-3), ("bfloat16", 3e-2), ("int8", 3e-2), ("int4", 3e-2)]
)
def test_each_format_gives_transformers_logits(tmp_path, capfd, weights, tolerance, exported):
    expected = save_levels(folder := tmp_path / "model", weights)
    if exported:
        Engine.from_pretrained(folder, weights, "cpu").export(folder := tmp_path / "export")
    engine = Engine.from_pretrained(folder, weights, cache_bytes=1 << 20, prefix_caching=False)
    assert (engine.info.backend, engine.info.exported) == ("cuda", exported)
    logits = np.concatenate([*engine.logits(PROMPTS), *engine.logits(PROMPTS[-1:])])
    assert relative_error(logits, expected) < tolerance
    # Counted in a later step, since the first-use checks launch these kernels too.
    products, decodes = kernel_launches(PRODUCT), kernel_launches(DECODE)
    engine.logits(PROMPTS[-1:])
    assert kernel_launches(DECODE) - decodes == 2
    assert kernel_launches(PRODUCT) - products == (2 * 4 + 1 if weights.startswith("int") else 0)
    assert "warning" not in capfd.readouterr().err


def as_levels(values, matrix_format):
    """A matrix of `save_levels` for int4, held exactly in another format. The lowest level of each occurs."""
    bits = int(matrix_format[-1])
    unit, groups = 2 ** -(bits + 1), (len(values), values.shape[1] // 32)
    levels = (values / unit).astype(np.int8)
    if not matrix_format.startswith("u"):
        return QuantizedMatrix(levels, np.full(groups, unit, np.float16), bits=bits)
    # Some groups count their levels backwards, which takes an offset.
    backwards = np.random.default_rng(0).random(groups) < 0.5
    scales, offsets = (np.where(backwards, -unit, other).astype(np.float16) for other in (unit, 0))
    return QuantizedMatrix(np.where(backwards.repeat(32, 1), ~levels, levels), scales, offsets, bits)


@pytest.mark.parametrize("exported", [False, True], ids=["loaded", "exported"])
def test_a_model_of_mixed_formats_gives_transformers_logits(tmp_path, capfd, monkeypatch, exported):
    expected = save_levels(folder := tmp_path / "model", "int4")
    formats = ["uint4", "grouped_int8", "float16", "uint8", "int4", "float32", "bfloat16", "uint4"]
    store = Weights.store_matrix

    def store_in_the_next_format(self, name, layer, values, *arguments, **options):
        if self.layers == 1:
            store(self, name, layer, values, *arguments, **options)
        elif "float" in (matrix_format := formats.pop()):
            store(self, name, layer, values, *arguments, weight_format=matrix_format)
        else:
            store(self, name, layer, as_levels(values, matrix_format), *arguments)

    monkeypatch.setattr(Weights, "store_matrix", store_in_the_next_format)
    if exported:
        Engine.from_pretrained(folder, "int4", "cpu").export(folder := tmp_path / "export")
    engine = Engine.from_pretrained(folder, "int4", cache_bytes=1 << 20, prefix_caching=False)
    assert (engine.info.backend, engine.info.exported, formats) == ("cuda", exported, [])
    logits = np.concatenate([*engine.logits(PROMPTS), *engine.logits(PROMPTS[-1:])])
    assert relative_error(logits, expected) < 3e-2
    products, graphs = kernel_launches(PRODUCT), graph_launches()
    engine.logits(PROMPTS[-1:])
    assert kernel_launches(PRODUCT) - products == 5 + 1  # The quantised matrices and the head.
    # A lone token is a decoding step, which runs as a graph from the second time on.
    for _ in range(3):
        assert relative_error(engine.logits([PROMPTS[1]])[0], expected[len(PROMPTS[0])][None]) < 3e-2
    assert graph_launches() - graphs == 2
    assert "warning" not in capfd.readouterr().err


def test_a_gptq_file_in_activation_order_gives_transformers_logits(tmp_path, capfd):
    model = random_model("llama", **TINY_LLAMA | {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16})
    fit_tables_to_int8(model)
    save_packed(tmp_path, model, Scheme(symmetric=False, reordered=True))
    engine = Engine.from_pretrained(tmp_path, cache_bytes=1 << 20, prefix_caching=False)
    assert (engine.info.backend, engine.info.weights) == ("cuda", "uint4")
    graphs = graph_launches()
    for prompt in (PROMPTS[0], *[PROMPTS[1]] * 3):
        assert relative_error(engine.logits([prompt])[0], reference_logits(model, prompt)) < 3e-2
    assert graph_launches() - graphs == 2
    assert "warning" not in capfd.readouterr().err


def test_on_a_card_whose_tensor_cores_are_wrong_the_plain_kernels_answer(tmp_path):
    expected = save_levels(folder := tmp_path / "model", "int4")
    program = ON_A_FAULTY_CARD.format(prompts=PROMPTS)
    outcome = run_python("-c", program, folder, tmp_path / "logits.npy", library._FOLDER, CUDA_EMULATION_FAULT="mma")
    assert outcome.code == 0, outcome.err
    assert relative_error(np.load(tmp_path / "logits.npy"), expected) < 3e-2
    first, second, _ = outcome.err.split("done\n")
    for kernel in ("int4 products", "int8 products", "prefill attention", "decode attention"):
        assert f"paddle-infer: warning: On Emulated GPU (GPU 0, sm_80), the tensor-core kernel for {kernel}" in first
    assert "warning" not in second
