"""Runs the examples of docs/reference/layers.md."""

import re
from pathlib import Path

import numpy as np
import pytest

from paddle_infer import CheckpointError, FusedCausalLM
from tests.nn.padded import assert_logits
from tests.support import paddlenlp
from tests.support.oracle import SMOLLM2, reference_greedy, relative_error

MODEL, WEIGHTS, PADDING_OPS, _ = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/reference/layers.md").read_text(), re.S
)


def test_the_model_example(tiny_folder, tiny_reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(MODEL.replace(SMOLLM2, str(tiny_folder)), names)
    assert_logits(names["logits"], tiny_reference, names["input_ids"].numpy(), names["attention_mask"].numpy())
    assert np.array_equal(names["saved_logits"], names["logits"])
    assert names["token_ids"][0].tolist() == reference_greedy(tiny_reference, [12, 7], 8)


@pytest.mark.parametrize("family", ["opt", "llama"])
def test_the_paddlenlp_example(family):
    names = {"FusedCausalLM": FusedCausalLM, "paddlenlp_model": paddlenlp.random_model(family)}
    exec(WEIGHTS.replace("int8", "float32"), names)
    logits = names["model"]([[0, 5, 6, 7]], [[0, 1, 1, 1]]).numpy()[0, 1:]
    assert relative_error(logits, paddlenlp.reference_logits(names["paddlenlp_model"], [5, 6, 7])) < 2e-5


def test_a_model_that_takes_images_is_refused():
    with pytest.raises(CheckpointError, match="takes images"):
        exec(WEIGHTS, {"FusedCausalLM": FusedCausalLM, "paddlenlp_model": paddlenlp.random_model("blip-2")})


def test_the_padding_ops_example():
    assert "assert " in PADDING_OPS
    exec(PADDING_OPS, {})
