"""The files here are named check_*.py, so that only tests/cuda/test_end_to_end.py runs them, in a process apart."""

import pytest


@pytest.fixture(scope="session", autouse=True)
def gpu_place():
    from tests.cuda.emulated_gpu import DEVICE, emulated_gpu

    with emulated_gpu():
        yield DEVICE
