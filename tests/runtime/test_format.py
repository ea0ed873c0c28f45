"""Pins export format 1. Folders that users hold depend on all of this: add to it, but change none of it."""

import hashlib
import json
import re

import numpy as np
import paddle
import pytest
import xxhash

from paddle_infer import Engine
from paddle_infer.ops.native.backend import CpuBackend
from tests.support.checkpoints import save_tiny
from tests.support.vision import build

STEP = "token_ids embeds positions offsets past_lengths prefix_lengths block_tables wanted_rows cache"
LOOP = (
    "input_ids lengths max_new_tokens min_new_tokens stop_token_ids temperature top_k top_p min_p repetition_penalty "
    "frequency_penalty presence_penalty uniforms"
)
OPS = {
    "paddle_infer_sample": ("logits draws", ""),
    "paddle_infer_embed": ("ids overrides@OPTIONAL tensors@VECTOR", "format outputs inputs tensors"),
    "paddle_infer_linear": ("input tensors@VECTOR", "format outputs inputs gated activation norm epsilon tensors"),
    "paddle_infer_transformer": (
        "hidden positions offsets past_lengths prefix_lengths block_tables wanted_rows cache tensors@VECTOR",
        "format layers width heads kv_heads head_size intermediate activation gated norm epsilon parallel_residual "
        "rotary_scale soft_cap first_cache_layer discards_cache tensors",
    ),
}
MODULES = "attention.input attention.output attention.norm feed_forward.input feed_forward.output query_norm key_norm"
PACKED = {
    "float32": "e64106da9001",
    "float16": "fcadb0546476",
    "bfloat16": "319402af964c",
    "int8": "b829c988d234",
    "int4": "a451db1e4357",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    checkpoint, folder = tmp_path_factory.mktemp("phi"), tmp_path_factory.mktemp("export")
    save_tiny(checkpoint, "phi", qk_layernorm=True)
    Engine.from_pretrained(checkpoint, "float16", "cpu").export(folder)
    return folder


def test_manifest(folder):
    manifest = json.loads((folder / "paddle_infer.json").read_text())
    keys = "format_version written_by requires block_tokens model programs files checksums section_checksums"
    assert list(manifest) == keys.split()
    assert (manifest["requires"], manifest["programs"]) == (["native_ops"], {"model": {"inputs": STEP.split()}})
    assert (manifest["format_version"], manifest["block_tokens"]) == (1, 32)
    assert list(manifest["files"]) == ["generation_config.json", "model.json", "model.pdiparams"]
    hashed = {name: (folder / name).read_bytes() for name in manifest["files"]}
    hashed["paddle_infer.json"] = json.dumps(manifest["model"], sort_keys=True).encode()
    assert manifest["checksums"] == {name: xxhash.xxh3_64_hexdigest(content) for name, content in hashed.items()}
    assert manifest["model"].pop("weight_bytes") > manifest["model"].pop("streamed_bytes")
    assert manifest["model"] == {
        "family": "phi",
        "backend": "cpu",
        "weights": "float16",
        "vocab_size": 211,
        "context_length": 96,
        "embedding_width": 60,
        "eos_token_ids": [2],
        "cache": {"layers": 2, "block_shape": [3, 2, 1024], "dtype": "float16"},
    }


def read_program(path):
    """Its inputs' names, and each custom op's options."""
    program = paddle.static.Program()
    paddle.base.core.deserialize_pir_program(str(path), program)
    ops = program.global_block().ops
    inputs = " ".join(op.attrs()["name"] for op in ops if op.name() == "pd_op.data")
    return inputs, {
        op.name().removeprefix("custom_op.").rstrip("_"): dict(
            word.split("=") for word in op.attrs()["options"].split()
        )
        for op in ops
        if op.name().startswith("custom_op.")
    }


def test_program(folder):
    inputs, options = read_program(folder / "model.json")
    assert inputs == STEP
    assert {name: set(keys) for name, keys in options.items()} == {
        name: set(keys.split()) for name, (_, keys) in OPS.items() if keys
    }
    tensors = {f"{module}.{kind}" for module in MODULES.split() for kind in ("weight", "bias")}
    tensors |= {"attention_scales", "windows", "rotary_frequencies"}
    assert set(options["paddle_infer_transformer"]["tensors"].split(",")) == tensors


@pytest.mark.parametrize("name", OPS)
def test_op_inputs(folder, name):
    [proto] = [proto for proto in paddle.base.framework.get_all_op_protos() if proto.type == name]
    assert " ".join(each.name for each in proto.inputs) == OPS[name][0]


@pytest.mark.parametrize("weight_format", PACKED)
def test_packed_layout(weight_format):
    weights = CpuBackend().new_weights(weight_format)
    weights.store_matrix("matrix", 0, (np.arange(70 * 45, dtype=np.float32).reshape(70, 45) % 97 - 48) / 64, gated=True)
    assert hashlib.sha256(weights.tensors["matrix"].numpy().tobytes()).hexdigest()[:12] == PACKED[weight_format]


def test_the_loop_adds_one_file_and_one_op(tmp_path):
    build("blip-2", tmp_path / "checkpoint")
    Engine.from_pretrained(tmp_path / "checkpoint", "float16", "cpu").export(folder := tmp_path / "export", loop=True)
    manifest = json.loads((folder / "paddle_infer.json").read_text())
    assert manifest["format_version"] == 1
    assert [name for name in manifest["files"] if name.startswith("loop")] == ["loop.json"]
    assert read_program(folder / "loop.json")[0] == f"{LOOP} image_features image_lengths"
    listed = {stem: " ".join(program["inputs"]) for stem, program in manifest["programs"].items()}
    assert listed == {"model": STEP, "vision": "pixels", "loop": f"{LOOP} image_features image_lengths"}
    assert set(re.findall(r"paddle_infer_[a-z]+", (folder / "loop.json").read_text())) == set(OPS)


def test_an_export_with_images(tmp_path):
    build("idefics", tmp_path / "checkpoint")
    Engine.from_pretrained(tmp_path / "checkpoint", "float16", "cpu").export(folder := tmp_path / "export")
    vision = json.loads((folder / "paddle_infer.json").read_text())["model"]["vision"]
    assert list(vision) == ["image_size", "feature_rows", "feature_width", "image_token_id", "cross_attention"]
    assert read_program(folder / "vision.json")[0] == "pixels"
    inputs, options = read_program(folder / "model.json")
    assert inputs == f"{STEP} memory memory_spans"
    assert " ".join(options["paddle_infer_cross_attention"]) == "format heads head_size norm epsilon tensors"
