"""Exports on the device, through Paddle Inference."""

import json
from contextlib import nullcontext

import paddle
import pytest

from paddle_infer import BackendError, Engine, RequestError, SamplingParams
from paddle_infer.ops import gpu, library
from paddle_infer.runtime.export import predictor
from tests.cuda.emulation_counts import kernel_launches
from tests.support.command import run_command
from tests.support.oracle import random_prompts, reference_greedy, reference_logits, relative_error

PROMPTS = random_prompts([5, 1])
UNDEFINED_PLACE = 0
UNPACKING = "PackedMatrix"  # A type that only that kernel takes.


@pytest.fixture(scope="module")
def exports(tiny_folder, tmp_path_factory):
    """Each is checked against its model as it is written, and so is the loop program."""
    folder = tmp_path_factory.mktemp("exports")
    for backend in ("cpu", "cuda"):
        Engine.from_pretrained(tiny_folder, "float32", backend).export(folder / backend, loop=backend == "cuda")
    return folder


@pytest.mark.parametrize("exported_with", ["cpu", "cuda"])
def test_an_export_runs_on_the_device(exports, tiny_reference, exported_with):
    paddle.inference.Config.enable_use_gpu.reset_mock()
    engine = Engine.from_pretrained(exports / exported_with)
    assert paddle.inference.Config.enable_use_gpu.call_count == 1
    assert (engine.info.exported, engine.info.backend, engine.info.device) == (True, "cuda", "gpu:0")
    assert json.loads((exports / exported_with / "paddle_infer.json").read_text())["model"]["backend"] == exported_with
    results = engine.generate(PROMPTS, SamplingParams(max_new_tokens=3, ignore_eos=True))
    for prompt, logits, result in zip(PROMPTS, engine.logits(PROMPTS), results, strict=True):
        assert relative_error(logits, reference_logits(tiny_reference, prompt)) < 2e-5
        assert result.token_ids == reference_greedy(tiny_reference, prompt, 3)


@pytest.mark.parametrize("private", [True, False], ids=["in place", "into a copy"])
def test_packed_floats_are_unpacked_once(exports, tiny_reference, monkeypatch, private):
    """A script that runs the export with Paddle alone does not say that the weights are private."""
    if not private:
        monkeypatch.setattr(predictor, "private_weights", nullcontext)
    before = kernel_launches(UNPACKING)
    engine = Engine.from_pretrained(exports / "cpu", prefix_caching=False)
    for prompt in random_prompts([40, 1, 3]):
        assert relative_error(engine.logits([prompt])[0], reference_logits(tiny_reference, prompt)) < 2e-5
        assert kernel_launches(UNPACKING) - before == 2 * 4 + 2  # The layers' matrices, the embedding and the head.


@pytest.mark.parametrize("private", [True, False])
def test_only_private_weights_are_overwritten(tiny_folder, private):
    engine = Engine.from_pretrained(tiny_folder, "float32", "cpu")  # Packed, and on the emulated device all the same.
    packed = engine._runner.model.state_dict()["head.weights.matrix_weight"]
    before = packed.numpy().copy()
    with library.private_weights() if private else nullcontext():
        engine.logits(PROMPTS)
    assert (packed.numpy() != before).any() == private


def ops_of(block):
    for op in block["ops"]:
        yield op
        for region in op.get("regions", []):
            for inner in region["blocks"]:
                yield from ops_of(inner)


@pytest.mark.parametrize("program", ["cpu/model.json", "cuda/loop.json"])
def test_a_program_pins_only_scalars_and_shapes_to_the_device_that_traced_it(exports, program):
    """Paddle would not move a pinned tensor to the GPU for a native op."""
    ops = list(ops_of(json.loads((exports / program).read_text())["program"]["regions"][0]["blocks"][0]))
    places = [
        (op, each["AT"]["D"][0])
        for op in ops
        for each in op.get("A", [])
        if type(each) is dict and each["N"] == "place"
    ]
    pinned = [op for op, place in places if place != UNDEFINED_PLACE]
    assert len(pinned) < len(places) and {op["#"] for op in pinned} <= {"1.full", "1.full_int_array"}
    native_inputs = {each["%"] for op in ops if "paddle_infer" in op["#"] for each in op["I"]}
    assert native_inputs and not native_inputs & {op["O"][0]["%"] for op in pinned}


def test_a_cuda_export_says_how_to_run_without_a_gpu(exports, monkeypatch):
    with pytest.raises(RequestError, match=r"exported with backend 'cuda'.*again with the backend 'cpu'"):
        Engine.from_pretrained(exports / "cuda", device="cpu")
    monkeypatch.setattr(gpu, "gpu_count", lambda: 0)
    with pytest.raises(BackendError, match=r"exported with backend 'cuda'.*needs a GPU.*again with the backend 'cpu'"):
        Engine.from_pretrained(exports / "cuda")


def test_without_kernels_for_the_card_only_auto_falls_back(exports, tiny_folder, monkeypatch):
    monkeypatch.setattr(library.load_library(), "paddle_infer_cuda_problem", lambda index: b"The card is too old.")
    loaded, exported = (Engine.from_pretrained(folder).info for folder in (tiny_folder, exports / "cpu"))
    assert (loaded.backend, loaded.device) == ("portable", "gpu:0")
    assert (exported.backend, exported.device) == ("cpu", "cpu")
    for folder, options in [(tiny_folder, {"backend": "cuda"}), (exports / "cpu", {"device": "gpu"})]:
        with pytest.raises(BackendError, match="too old"):
            Engine.from_pretrained(folder, **options)


def test_verify_compares_each_layer_and_the_export_on_the_device(exports, tiny_folder):
    flags = ["--export", exports / "cuda", "--device", "gpu", "--skip", "quality", "--threads", 1]
    outcome = run_command("verify", "--model", tiny_folder, *flags)
    assert outcome.code == 0, outcome
    assert "cuda and portable, with float32 weights, agree" in outcome.out and "bit for bit" in outcome.out
