"""What `weights="auto"` takes. The instruction set's name is faked, so the kernels are this processor's own."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from paddle_infer import Engine, FusedCausalLM
from paddle_infer.ops.library import load_library
from paddle_infer.ops.products import auto_format, product_type
from tests.support.command import run_command
from tests.support.oracle import random_prompts, reference_logits, relative_error


@pytest.fixture
def run_on(monkeypatch):
    def fake(name, widens_slowly=False):
        monkeypatch.setattr(load_library(), "paddle_infer_instruction_set", name.encode)
        monkeypatch.setattr(load_library(), "paddle_infer_widens_float16_slowly", lambda: widens_slowly)

    return fake


@pytest.fixture(scope="module")
def half_folder(tiny_reference, tmp_path_factory):
    copy.deepcopy(tiny_reference).to(torch.float16).save_pretrained(folder := tmp_path_factory.mktemp("half"))
    return folder


@pytest.mark.parametrize(
    ("instruction_set", "options", "weights", "products"),
    [
        ("avx512bf16", {}, "bfloat16", "bfloat16"),
        ("avx512bf16", {"weights": "float16"}, "float16", "float32"),
        ("avx512bf16", {"weights": "int4"}, "int4", "int8"),
        ("avx512bf16", {"backend": "portable"}, "float16", "float32"),
        ("amx", {}, "bfloat16", "bfloat16"),
        ("amx", {"weights": "float16"}, "float16", "float32"),
        ("avx512", {}, "float16", "float32"),
        ("avx2", {"weights": "bfloat16"}, "bfloat16", "float32"),
    ],
)
def test_a_float16_checkpoint(run_on, half_folder, instruction_set, options, weights, products):
    run_on(instruction_set)
    info = Engine.from_pretrained(half_folder, device="cpu", threads=1, **options).info
    assert (info.weights, info.products) == (weights, products)


def test_a_processor_that_widens_float16_slowly_takes_bfloat16(run_on, half_folder):
    run_on("avx2", widens_slowly=True)
    info = Engine.from_pretrained(half_folder, device="cpu", threads=1).info
    assert (info.weights, info.products) == ("bfloat16", "float32")


def test_a_float32_checkpoint_and_a_gpu_keep_what_is_stored(run_on, tiny_folder):
    run_on("avx512bf16")
    assert Engine.from_pretrained(tiny_folder, device="cpu", threads=1).info.weights == "float32"
    cuda = SimpleNamespace(name="cuda", instruction_set=None)
    assert auto_format("float16", cuda) == "float16"
    assert [product_type(name, cuda) for name in ("float16", "int8")] == ["float16", "bfloat16"]


def test_an_export_keeps_the_choice_on_any_processor(run_on, half_folder, tiny_reference, tmp_path):
    run_on("avx512bf16")
    engine, prompts = Engine.from_pretrained(half_folder, device="cpu", threads=1), random_prompts([20])
    engine.export(tmp_path / "export")
    assert relative_error(engine.logits(prompts)[0], reference_logits(tiny_reference, prompts[0])) < 4e-2
    for instruction_set, products in (("avx512bf16", "bfloat16"), ("avx2", "float32")):
        run_on(instruction_set)
        exported = Engine.from_pretrained(tmp_path / "export", device="cpu", threads=1)
        assert (exported.info.weights, exported.info.products) == ("bfloat16", products)
        assert np.array_equal(exported.logits(prompts)[0], engine.logits(prompts)[0])


def test_a_layers_saved_state_loads_on_another_processor(run_on, half_folder):
    run_on("avx2")
    saved = FusedCausalLM.from_pretrained(half_folder, device="cpu", threads=1).state_dict()
    run_on("avx512bf16")
    assert FusedCausalLM.from_pretrained(half_folder, device="cpu", threads=1).set_state_dict(saved) == ([], [])


def test_the_info_command_says_what_was_taken(run_on, half_folder):
    run_on("avx512bf16")
    lines = run_command("info", "--model", half_folder, "--device", "cpu").out.splitlines()
    facts = dict(map(str.strip, line.split(":", 1)) for line in lines)
    assert (facts["weights"].split(",")[0], facts["products"]) == ("bfloat16", "bfloat16")
