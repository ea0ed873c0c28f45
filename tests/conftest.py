import os

# Torch and Paddle each bring an OpenMP runtime; with one thread they do not fight over the cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import HealthCheck, settings

from paddle_infer import Engine
from tests.support.oracle import SMOLLM2, TINY_LLAMA, random_model

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_reference():
    return random_model("llama", **TINY_LLAMA)


@pytest.fixture(scope="session")
def tiny_folder(tiny_reference, tmp_path_factory):
    """A random Llama checkpoint with no tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny_reference.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def smollm2():
    return Engine.from_pretrained(SMOLLM2, weights="float32", backend="cpu")
