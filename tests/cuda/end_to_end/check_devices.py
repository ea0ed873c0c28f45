"""Choosing the device, its memory, and what the ops refuse there."""

from unittest import mock

import numpy as np
import paddle
import pytest

from paddle_infer import BackendError, Engine, ExportError, FusedCausalLM, RequestError
from paddle_infer.batch import Run
from paddle_infer.card import CacheSpec
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.layers.cache import KVCache
from paddle_infer.ops import gpu
from paddle_infer.ops.backend import UnfitWeightsError
from paddle_infer.ops.host import as_tensor
from paddle_infer.ops.selection import select_backend
from paddle_infer.specs import LayerSpec, LinearSpec, TransformerSpec
from tests.cuda.emulated_gpu import FREE_BYTES
from tests.support.command import run_command
from tests.support.stacks import as_step, random_stack


@pytest.mark.parametrize(
    ("backend", "device", "expected"),
    [
        ("auto", "auto", "cuda gpu:0"),
        ("auto", "gpu:0", "cuda gpu:0"),
        ("auto", "cpu", "cpu cpu"),
        ("cpu", "auto", "cpu cpu"),
        ("portable", "auto", "portable gpu:0"),
        ("portable", "cpu", "portable cpu"),
    ],
)
def test_info_shows_what_is_chosen(backend, device, expected):
    lines = run_command("info", "--backend", backend, "--device", device).out.splitlines()
    facts = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    assert f"{facts['backend']} {facts['device']}" == expected


def test_what_cannot_be_had_is_refused():
    for backend, device in (("cpu", "gpu"), ("cuda", "cpu")):
        with pytest.raises(RequestError, match=f"'{backend}' cannot run on the device '{device}'"):
            select_backend(backend, device)
    with pytest.raises(BackendError, match=r"'gpu:1'.*sees 1"):
        select_backend("auto", "gpu:1")


def test_the_cache_is_sized_by_the_cards_free_memory(tiny_folder, monkeypatch):
    assert Engine.from_pretrained(tiny_folder).info.cache_bytes == FREE_BYTES // 2
    with pytest.raises(RequestError, match=f"gpu:0 has {FREE_BYTES} bytes free"):
        Engine.from_pretrained(tiny_folder, cache_bytes=FREE_BYTES + 1)
    monkeypatch.setattr(gpu, "free_bytes", lambda place: 100)
    with pytest.raises(BackendError, match="too few for a cache"):
        Engine.from_pretrained(tiny_folder)


@pytest.mark.parametrize(
    ("backend", "asked", "tokens", "logits_bytes"),
    [("cuda", None, 4096, 256 << 20), ("cuda", 7, 7, 256 << 20), ("portable", None, 512, 16 << 20)],
)
def test_the_size_of_a_step_suits_the_backend(tiny_folder, tiny_reference, backend, asked, tokens, logits_bytes):
    scheduler = Engine.from_pretrained(tiny_folder, backend=backend, step_tokens=asked)._core.scheduler
    assert scheduler.step_tokens == tokens
    assert scheduler._step_rows == logits_bytes // (4 * tiny_reference.config.vocab_size)


def test_the_command_and_the_layer_take_the_backends_step_size(tiny_folder):
    engines = EngineFactory(str(tiny_folder)).load(), FusedCausalLM.from_pretrained(tiny_folder).engine()
    assert [engine._core.scheduler.step_tokens for engine in engines] == [4096, 4096]


@pytest.mark.parametrize("backend", ["cuda", "portable"])
def test_loading_leaves_paddles_matmul_settings_alone(tiny_folder, backend):
    with mock.patch.object(paddle, "set_flags") as set_flags:
        Engine.from_pretrained(tiny_folder, backend=backend)
    assert paddle.base.core.get_cublas_switch() and not set_flags.called


def test_portable_products_run_without_tf32(tiny_folder, tmp_path, monkeypatch):
    allowed = []

    def noting(function):
        def call(*arguments, **options):
            allowed.append(paddle.base.core.get_cublas_switch())
            return function(*arguments, **options)

        return call

    loaded = Engine.from_pretrained(tiny_folder, backend="portable")
    loaded.export(tmp_path / "export")
    exported = Engine.from_pretrained(tmp_path / "export")
    layer = FusedCausalLM.from_pretrained(tiny_folder, backend="portable")
    monkeypatch.setattr(paddle, "matmul", noting(paddle.matmul))
    monkeypatch.setattr(paddle.inference.Predictor, "run", noting(paddle.inference.Predictor.run))
    for run in (loaded.logits, exported.logits, layer):
        allowed.clear()
        run([[1, 2]])
        assert set(allowed) == {False} and paddle.base.core.get_cublas_switch()


def test_an_export_whose_weights_do_not_fit_is_refused(tiny_folder, tmp_path, monkeypatch):
    engine = Engine.from_pretrained(tiny_folder)
    engine.export(folder := tmp_path / "export")
    free = (folder / "model.pdiparams").stat().st_size - 1
    monkeypatch.setattr(gpu, "free_bytes", lambda place: free)
    with pytest.raises(BackendError, match=rf"model\.pdiparams need \d+ bytes, but gpu:0 has {free} free.*int8"):
        Engine.from_pretrained(folder)
    with pytest.raises(ExportError, match="second copy of the weights"):
        engine.export(folder)


@pytest.mark.parametrize("layers", [1, 3])
def test_a_block_is_copied_bit_for_bit_and_alone(gpu_place, layers):
    cache = KVCache(CacheSpec(layers, (2, 2, 16), "float16"), 4, gpu_place)
    expected = np.random.default_rng(0).integers(1 << 16, size=cache.tensor.shape, dtype=np.uint16)
    cache.tensor.set_value(expected.view(np.float16))
    cache.copy_block(3, 1)
    expected[:, 1] = expected[:, 3]
    np.testing.assert_array_equal(cache.tensor.numpy().view(np.uint16), expected)


@pytest.mark.parametrize(("weights", "value"), [("float16", -7e4), ("bfloat16", np.inf), ("float32", np.nan)])
def test_plain_weights_that_do_not_fit_are_refused(weights, value):
    with pytest.raises(UnfitWeightsError):
        select_backend("cuda").new_weights(weights).store_matrix("matrix.weight", 0, np.array([[1, value]], np.float32))


@pytest.mark.parametrize(("weights", "message"), [("float16", "must have shape"), ("int8", "only for float formats")])
def test_a_plain_matrix_is_checked(weights, message):
    backend = select_backend("cuda")
    stored = backend.new_weights(weights)
    stored.store_matrix("matrix.weight", 0, np.ones((3, 4), np.float32))
    stored.storage_options["plain"] = True
    with pytest.raises(OSError, match=message):
        backend.linear(LinearSpec(5, 3), stored)(as_tensor(np.ones((1, 5), np.float32)))


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ("positions", [0], "positions must have shape"),
        ("offsets", [0, 1, 2], "offsets must have shape"),
        ("wanted_rows", [0, 1, 1], "wanted_rows must increase"),
        ("block_tables", [[]], "does not fit its block table"),
    ],
)
def test_a_steps_shapes_are_checked_on_the_host(gpu_place, field, values, message):
    spec = TransformerSpec((LayerSpec(8, "relu"),), 8, 2, 1, 4)
    stack = random_stack(spec, select_backend("cuda"), "float32", [])
    step = as_step([Run([0, 0], 0, [0], 1)])._replace(**{field: as_tensor(np.array(values, np.int32))})
    with pytest.raises(OSError, match=message):
        stack(as_tensor(np.ones((2, 8), np.float32)), step, KVCache(stack.cache_spec(), 1, gpu_place).tensor)
