"""Heavy packages are imported in the fixtures, as the process that deals the tests out to workers needs none."""

import gc
import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

# Torch and Paddle each bring an OpenMP runtime; with one thread they do not fight over the cores.
os.environ["OMP_NUM_THREADS"] = "1"
# Where a test asks for more, Paddle's would spin for 200 ms after each op.
os.environ["KMP_BLOCKTIME"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# These start first, so that no worker is left alone with a long file at the end.
LONG_FILES = ("tests/cuda/", "tests/kernels/", "tests/models/", "tests/engine/", "tests/runtime/")
# `make test-quick` leaves these out.
SLOW_FILES = {
    "compilers, sanitizers and emulators": ("tests/cuda/", "tests/kernels/", "tests/test_install.py"),
    "Ray clusters": ("tests/cluster/test_generate_job.py", "tests/cluster/test_replicas.py"),
    "published models": ("tests/models/test_real_weights.py", "tests/models/test_smolvlm.py", "tests/test_examples.py"),
    "many processes": ("tests/parallel/", "tests/cli/test_processes.py", "tests/checkpoint/test_hub.py"),
    "many exports": ("tests/runtime/test_loop.py", "tests/runtime/test_vision_export.py"),
    "many configs": ("tests/checkpoint/test_config_ranges.py", "tests/checkpoint/test_paddlenlp.py"),
}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that never die, which the garbage collector would visit again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if any(item.nodeid.startswith(files) for files in SLOW_FILES.values()):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: [not item.nodeid.startswith(prefix) for prefix in LONG_FILES])


@pytest.fixture(scope="module", autouse=True)
def collected_garbage():
    """A model in a reference cycle is few objects, but much memory."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def one_thread_by_default(request):
    """Idle threads spin, on a core that another worker needs. Published models keep the product's default."""
    if request.path.parent.name == "models" or request.path.name == "test_machine.py":
        yield
        return
    with mock.patch("paddle_infer.machine.default_threads", lambda: 1):
        yield


@pytest.fixture(scope="session", autouse=True)
def on_the_cpu():
    """Many tests hold the CPU backend to the bit. Those that are also meant for a GPU choose their own device."""
    import paddle

    paddle.set_device("cpu")


@pytest.fixture(scope="session", autouse=True)
def quick_tracing():
    """Paddle records the Python stack for each op that it traces, which under pytest takes most of an export's time."""
    from paddle_infer.runtime.export import program

    with mock.patch.object(program, "_save", mock.patch("sys.tracebacklimit", 1, create=True)(program._save)):
        yield


@pytest.fixture(scope="session")
def tiny_reference():
    from tests.support.oracle import TINY_LLAMA, random_model

    return random_model("llama", **TINY_LLAMA)


@pytest.fixture(scope="session")
def tiny_folder(tiny_reference, tmp_path_factory):
    """A random Llama checkpoint with no tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny_reference.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory):
    """A random Flan-T5: its folder, and Transformers' model and tokenizer."""
    from tests.support.t5 import FLAN, save_t5

    folder = tmp_path_factory.mktemp("t5")
    return folder, *save_t5(folder, **FLAN)


@pytest.fixture(scope="session")
def tiny_blip2_t5(tmp_path_factory):
    """A random BLIP-2 with Flan-T5: its folder, and Transformers' model and processor."""
    from tests.support.vision import build

    folder = tmp_path_factory.mktemp("blip2-t5")
    return folder, *build("blip-2-t5", folder)


@pytest.fixture(scope="session")
def tiny_paddleocr(tmp_path_factory):
    """A random PaddleOCR-VL: its folder, and Transformers' model and processor."""
    from tests.support.paddleocr import save_paddleocr

    folder = tmp_path_factory.mktemp("paddleocr")
    return folder, *save_paddleocr(folder)


@pytest.fixture(scope="session")
def smollm2():
    from paddle_infer import Engine
    from tests.support.oracle import SMOLLM2

    return Engine.from_pretrained(SMOLLM2, weights="float32", backend="cpu", threads=2)
