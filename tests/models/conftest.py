"""Each model test runs on the CPU, and again on a GPU if there is one. `-k on-gpu` selects the latter."""

import pytest

from paddle_infer.ops import gpu
from paddle_infer.ops.host import CPU
from tests.support.devices import native

_ON_GPU = pytest.param("gpu", marks=pytest.mark.skipif(not gpu.gpu_count(), reason="Paddle sees no GPU."))


@pytest.fixture(autouse=True, params=["cpu", _ON_GPU], ids="on-{}".format)
def device(request, monkeypatch):
    """What `device="auto"` means during the test."""
    place = gpu.gpu_place(0) if request.param == "gpu" else CPU
    monkeypatch.setattr(gpu, "default_place", lambda: place)
    return request.param


@pytest.fixture(params=["native", "portable"])
def backend(request, device):
    return native() if request.param == "native" else request.param
