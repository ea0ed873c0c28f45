"""Rotary positions on several axes, and the shapes of PaddleOCR-VL's tower, against the portable ops on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

from paddle_infer.batch import Run
from paddle_infer.layers.cache import KVCache
from paddle_infer.models.rotary import axial_rotary
from paddle_infer.ops.host import as_tensor
from paddle_infer.ops.native.cuda import CudaBackend
from paddle_infer.ops.portable.backend import PortableBackend
from paddle_infer.specs import WEIGHT_FORMATS, LayerSpec, RotarySpec, TransformerSpec
from tests.cuda.emulation_counts import graph_launches
from tests.support.oracle import relative_error
from tests.support.stacks import MATRICES, as_step, random_axes, random_stack, run_in_two_steps

TOWER = TransformerSpec((LayerSpec(4304, "gelu_tanh", rotary=axial_rotary(72, 10000)),), 40, 2, 2, 72)
DECODER = TransformerSpec((LayerSpec(30, "relu", rotary=RotarySpec((1.0, 0.5, 0.1), axes=(0, 2, 1))),) * 2, 20, 4, 2, 6)
TOLERANCES = {"float32": 1e-5, "float16": 3e-3}
STEPS = 4


@pytest.mark.parametrize("weights", WEIGHT_FORMATS)
def test_heads_of_72_take_the_tensor_cores_in_each_format(gpu_place, capfd, monkeypatch, weights):
    def run(backend):
        stack = random_stack(TOWER, backend, weights, [f"{matrix}.bias" for matrix in MATRICES])
        return run_in_two_steps(stack, [36, 4], [36, 4])

    found = run(CudaBackend(gpu_place))
    assert relative_error(found, run(PortableBackend())) < TOLERANCES.get(weights, 3e-2)
    assert "warning" not in capfd.readouterr().err
    if weights in ("float16", "bfloat16"):
        # Their products are cuBLAS's, so only attention shows the fault. Quantised formats have bfloat16's cache.
        monkeypatch.setenv("CUDA_EMULATION_FAULT", "mma")
        assert not np.array_equal(run(CudaBackend(gpu_place))[:3], found[:3])


def decode(stack):
    """Prompts, and then single tokens, each with new positions."""
    random, cache, rows = np.random.default_rng(0), KVCache(stack.cache_spec(), 3, stack.backend.place).tensor, []
    for past, count in [(0, 9), *((9 + turn, 1) for turn in range(STEPS))]:
        step = as_step([Run([0] * count, past, [block], 1) for block in range(3)])
        hidden = as_tensor(random.normal(size=(3 * count, DECODER.width)).astype(np.float32))
        rows.append(stack(hidden, step, cache, **random_axes(DECODER, 3 * count, random)).numpy())
    return np.concatenate(rows)


@pytest.mark.parametrize("weights", TOLERANCES)
def test_a_replayed_step_takes_new_positions(gpu_place, weights):
    before, backends = graph_launches(), (CudaBackend(gpu_place), PortableBackend())
    found, expected = (decode(random_stack(DECODER, backend, weights, [])) for backend in backends)
    assert relative_error(found, expected) < TOLERANCES[weights]
    assert graph_launches() - before == STEPS - 1


def test_an_axis_that_the_step_lacks_gives_nan(gpu_place):
    kind = replace(DECODER.kind, rotary=RotarySpec((1.0,), axes=(3,)))
    assert np.isnan(
        decode(random_stack(replace(DECODER, layer_specs=(kind,)), CudaBackend(gpu_place), "float32", []))
    ).all()
