"""For the tests that run on the CPU and, where there is one, on a GPU. See tests/models/conftest.py."""

from paddle_infer.ops import gpu


def native():
    """The native backend of the test's device. Not "auto", which would fall back on stock ops unnoticed."""
    return "cuda" if gpu.is_gpu(gpu.default_place()) else "cpu"
