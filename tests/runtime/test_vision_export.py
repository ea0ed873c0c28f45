"""One folder holds tower, connector, decoder and preprocessing, and answers as the checkpoint does."""

import shutil

import numpy as np
import pytest

from paddle_infer import CheckpointError, Engine, SamplingParams
from paddle_infer.runtime.export.manifest import read_manifest
from paddle_infer.runtime.export.signature import check_agreement
from paddle_infer.specs import WHOLE
from tests.support.vision import FAMILIES, assert_matches_transformers, build, mixed_prompts

BEAMS = SamplingParams(max_new_tokens=4, num_beams=3, logprobs=True)


@pytest.mark.parametrize(
    ("family", "weights", "backend"),
    [
        *((family, "float32", "cpu") for family in FAMILIES),
        *((family, "float32", "portable") for family in FAMILIES),
        ("blip-2", "int4", "cpu"),
        ("idefics", "int8", "cpu"),
    ],
)
def test_exported_equals_dynamic_and_transformers(tmp_path, family, weights, backend):
    model, processor = build(family, tmp_path / "checkpoint")
    dynamic = Engine.from_pretrained(tmp_path / "checkpoint", weights, backend, threads=1)
    dynamic.export(tmp_path / "export")
    shutil.rmtree(tmp_path / "checkpoint")
    static = Engine.from_pretrained((tmp_path / "export").rename(tmp_path / "moved"), threads=1)
    assert static.info.exported and static.info.takes_images
    check_agreement(tmp_path / "moved", manifest := read_manifest(tmp_path / "moved"), WHOLE)
    assert manifest.card == dynamic._runner.card
    prompts = mixed_prompts(family, tmp_path)
    for batch in (prompts, prompts[1:2], prompts[-1:]):
        for actual, expected in zip(static.logits(batch), dynamic.logits(batch), strict=True):
            np.testing.assert_array_equal(actual, expected)
    assert static.generate(prompts, BEAMS) == dynamic.generate(prompts, BEAMS)
    np.testing.assert_array_equal(static.embed_images(prompts[-1].images), dynamic.embed_images(prompts[-1].images))
    if weights == "float32":
        assert_matches_transformers([static], model, processor, prompts, new_tokens=4)


def test_an_export_that_lost_its_tower_is_refused(tmp_path):
    build("idefics3", tmp_path / "checkpoint")
    Engine.from_pretrained(tmp_path / "checkpoint").export(tmp_path / "export")
    (tmp_path / "export" / "vision.pdiparams").write_bytes(b"cut")
    with pytest.raises(CheckpointError, match=r"vision\.pdiparams"):
        Engine.from_pretrained(tmp_path / "export")
