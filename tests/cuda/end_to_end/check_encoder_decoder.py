"""A stack with a position bias and cross-attention, against Transformers' T5 blocks."""

import numpy as np
import pytest
import torch

from paddle_infer import RequestError
from paddle_infer.batch import Run
from paddle_infer.layers.cache import KVCache
from paddle_infer.ops.host import as_tensor
from paddle_infer.ops.native.backend import CpuBackend
from paddle_infer.ops.native.cuda import CudaBackend
from tests.cuda.emulation_counts import graph_launches
from tests.ops.test_encoder_decoder_stack import WIDTH, copy_of, reference  # noqa: F401
from tests.support.oracle import relative_error
from tests.support.stacks import as_step

PROMPT_LENGTHS, ENCODED_LENGTHS, STEPS = (30, 3, 1), (5, 70, 32), 4
TABLES, CROSS_TABLES = ([3, 0], [5], [8]), ([2], [7, 1, 4], [6])


def decode(stack, t5):
    """A prefill and then single tokens, with the sequences in a new order each time. Returns ours and T5's rows."""
    torch.manual_seed(1)
    hidden = [torch.randn(length + STEPS, WIDTH) for length in PROMPT_LENGTHS]
    encoded = [torch.randn(length, WIDTH) for length in ENCODED_LENGTHS]
    wanted = [
        t5(inputs_embeds=own[None], encoder_hidden_states=other[None]).last_hidden_state[0]
        for own, other in zip(hidden, encoded, strict=True)
    ]
    encoder_runs = [Run([0] * len(rows), 0, table, 1) for rows, table in zip(encoded, CROSS_TABLES, strict=True)]
    cache = KVCache(stack.cache_spec(), 9, stack.backend.place).tensor
    for layer, block in enumerate(t5.block):
        attention, rows = block.layer[1].EncDecAttention, torch.cat(encoded)
        projected = torch.cat([attention.k(rows), attention.v(rows)], 1)
        stack.write_cache(layer, as_tensor(projected.numpy()), as_step(encoder_runs), cache)

    found, expected = [], []
    for turn in range(STEPS + 1):
        order = np.roll(range(len(hidden)), turn)
        spans = [(i, PROMPT_LENGTHS[i] + turn - 1 if turn else 0, PROMPT_LENGTHS[i] + turn) for i in order]
        step = as_step([Run([0] * (end - past), past, TABLES[i], 1) for i, past, end in spans])
        extras = {
            "cross_block_tables": as_step([encoder_runs[i] for i in order]).block_tables,
            "cross_lengths": as_tensor(np.array(ENCODED_LENGTHS, np.int32)[order]),
        }
        rows = torch.cat([hidden[i][past:end] for i, past, end in spans])
        found.extend(stack(as_tensor(rows.numpy()), step, cache, **extras).numpy())
        expected.extend(wanted[i][end - 1].numpy() for i, _, end in spans)
    return np.array(found), np.array(expected)


@pytest.mark.parametrize(("weights", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2), ("int8", 3e-2)])
def test_decoding_equals_transformers_and_is_replayed(reference, gpu_place, weights, tolerance):  # noqa: F811
    before = graph_launches()
    found, expected = decode(copy_of(reference, CudaBackend(gpu_place), weights), reference)
    assert relative_error(found, expected) < tolerance
    assert graph_launches() - before == STEPS - 1


def test_float16_is_refused_when_loading_and_in_a_program_made_for_the_cpu(reference, gpu_place):  # noqa: F811
    with pytest.raises(RequestError, match=r"overflows float16 on a GPU\. Set weights to 'bfloat16'"):
        copy_of(reference, CudaBackend(gpu_place), "float16")
    with pytest.raises(Exception, match="overflows float16 on a GPU; export it with bfloat16"):
        decode(copy_of(reference, CpuBackend(), "float16"), reference)
