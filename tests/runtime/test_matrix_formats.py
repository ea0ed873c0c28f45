"""Exports in the formats that the first release lacks."""

import json

import numpy as np
import pytest

from paddle_infer import CheckpointError, Engine
from paddle_infer.layers.fused import FusedLayer
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.ops.portable.quantization import quantize
from paddle_infer.runtime.export.manifest import read_manifest
from paddle_infer.runtime.export.signature import check_agreement
from paddle_infer.specs import WHOLE
from tests.support.checkpoints import save_tiny
from tests.support.oracle import random_prompts

each_backend = pytest.mark.parametrize("backend", ["cpu", "portable"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("llama"), "llama")
    return folder


@each_backend
def test_uint4_takes_a_version_that_the_first_release_refuses(checkpoint, tmp_path, backend):
    Engine.from_pretrained(checkpoint, "uint4", backend).export(tmp_path)
    content = json.loads((tmp_path / "paddle_infer.json").read_text())
    assert (content["format_version"], content["tensor_parallel"], content["requires"][-1]) == (3, 1, "uint4")
    content["model"]["weights"] = "int4"
    (tmp_path / "paddle_infer.json").write_text(json.dumps(content))
    with pytest.raises(CheckpointError, match=r"its weights is 'int4', but model\.json has 'uint4'"):
        Engine.from_pretrained(tmp_path)


@each_backend
def test_mixed_formats_are_exported_as_they_are(checkpoint, tmp_path, monkeypatch, backend):
    def store(self, name, layer, values, slot):
        if slot.inputs and (layer, "input" in name) != (0, True):
            values = quantize(values, "uint4").widen("uint8" if layer else "uint4")
        FusedLayer.store(self, name, layer, values, slot)

    monkeypatch.setattr(FusedMultiTransformer, "store", store)
    loaded = Engine.from_pretrained(checkpoint, "int4", backend)
    loaded.export(tmp_path, loop=backend == "cpu")
    content = json.loads((tmp_path / "paddle_infer.json").read_text())
    assert (content["format_version"], content["requires"][-1]) == (3, "matrix_formats")
    assert content["model"]["other_formats"] == ["uint4", "uint8"]
    check_agreement(tmp_path, read_manifest(tmp_path), WHOLE)
    prompts = random_prompts([35])
    np.testing.assert_array_equal(Engine.from_pretrained(tmp_path).logits(prompts), loaded.logits(prompts))
