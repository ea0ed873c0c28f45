"""Two sequences share cache blocks only if their digests agree, so every input must reach the digest."""

from dataclasses import fields, replace

import numpy as np
import pytest

from paddle_infer.batch import BLOCK_TOKENS, ModelInputs

TOKENS = [-1, -2, *range(3 * BLOCK_TOKENS - 2)]
INPUTS = ModelInputs(np.zeros((2, 4), np.float32), 2, (np.zeros((3, 4), np.float32),), (5,))
OTHERS = {
    "embeds": np.eye(2, 4, dtype=np.float32),
    "prefix_length": 3,
    "memory": (np.eye(3, 4, dtype=np.float32),),
    "image_starts": (6,),
    "long_rotary": True,
    "second_start": 3,
    "pooling_start": 3,
    "rotary_positions": np.zeros((2, 3), np.int32),
}


def digests(inputs, tokens=TOKENS):
    found = [None]
    for index in range(3):
        found.append(inputs.block_digest(tokens, index, found[-1]))
    return found[1:]


@pytest.mark.parametrize("name", [field.name for field in fields(ModelInputs)])
def test_every_field_changes_every_later_block_s_digest(name):
    assert not set(digests(INPUTS)) & set(digests(replace(INPUTS, **{name: OTHERS[name]})))


def test_a_token_changes_only_the_blocks_that_can_see_it():
    changed = [*TOKENS[:40], 999, *TOKENS[41:]]
    assert np.equal(digests(INPUTS), digests(INPUTS, changed)).tolist() == [True, False, False]
    bidirectional = replace(INPUTS, prefix_length=41)
    assert not set(digests(bidirectional)) & set(digests(bidirectional, changed))


def test_equal_inputs_in_other_arrays_have_equal_digests():
    copy = INPUTS.with_each(np.ndarray, np.copy)
    assert copy.embeds is not INPUTS.embeds and copy.memory[0] is not INPUTS.memory[0]
    assert digests(copy) == digests(INPUTS)
