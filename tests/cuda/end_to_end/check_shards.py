"""Tensor-parallel shards on the backend `cuda`, against Transformers."""

import pytest

from paddle_infer.ops.selection import select_backend
from tests.support.checkpoints import OPT_350M, save_tiny
from tests.support.oracle import reference_logits, relative_error
from tests.support.shards import PROMPT, Ranks


@pytest.mark.parametrize(
    ("family", "options", "weights", "tolerance"),
    [("phi", {"num_attention_heads": 2, "hidden_size": 24}, "float16", 3e-3), ("opt", OPT_350M, "float32", 2e-5)],
    ids=["parallel residual", "post-norm"],
)
def test_two_ranks(tmp_path, family, options, weights, tolerance):
    reference = save_tiny(tmp_path, family, **{"num_attention_heads": 2} | options)
    logits = Ranks(2, select_backend("cuda")).logits(tmp_path, weights)
    assert relative_error(logits[: len(PROMPT)], reference_logits(reference, PROMPT)) < tolerance
    assert relative_error(logits[-1], reference_logits(reference, [*PROMPT, 9])[-1]) < tolerance
