"""Padded batches, and their logits from Transformers, one unpadded row at a time."""

import numpy as np
import paddle

from tests.support.oracle import reference_logits, relative_error

# Left padding, right padding, holes, nothing but padding, and a row that crosses a cache block.
MASK = np.array([[0] * 31 + [1] * 5, [1] * 7 + [0] * 29, [0, 1, 1] * 12, [0] * 36, [1] * 36])


def padded_ids(mask, pad=-100, seed=0):
    return np.where(mask, np.random.default_rng(seed).integers(211, size=np.shape(mask)), pad)


def tensors(*arrays):
    return [paddle.to_tensor(array) for array in arrays]


def assert_logits(logits, reference, ids, mask):
    logits, mask = np.asarray(logits), np.asarray(mask, bool)
    assert logits.shape == (*ids.shape, 211)
    assert not logits[~mask].any()
    for found, tokens, real in zip(logits, ids, mask, strict=True):
        if real.any():
            assert relative_error(found[real], reference_logits(reference, tokens[real].tolist())) < 2e-5
