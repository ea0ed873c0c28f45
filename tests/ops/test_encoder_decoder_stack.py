"""The position bias and cross-attention of a stack, against Transformers' T5 blocks."""

import numpy as np
import pytest
import torch
from transformers import T5Config
from transformers.models.t5.modeling_t5 import T5Stack

from paddle_infer.batch import Run, blocks_for
from paddle_infer.layers.cache import KVCache
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.ops.host import as_tensor
from paddle_infer.ops.native.backend import CpuBackend
from paddle_infer.ops.portable.backend import PortableBackend
from paddle_infer.specs import LayerSpec, NormSpec, TransformerSpec
from tests.support.stacks import as_step

WIDTH, HEADS, HEAD_SIZE, LAYERS, REACH = 20, 3, 8, 2, 12
SPEC = TransformerSpec(
    (LayerSpec(30, "relu", attention_scale=1.0),) * LAYERS,
    *(WIDTH, HEADS, HEADS, HEAD_SIZE, NormSpec("rms", 1e-6)),
    position_bias_reach=REACH,
    cross_attention=True,
)


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    sizes = {"d_model": WIDTH, "num_heads": HEADS, "d_kv": HEAD_SIZE, "d_ff": 30, "num_layers": LAYERS, "vocab_size": 4}
    buckets = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": REACH}
    stack = T5Stack(T5Config(**sizes, **buckets, is_decoder=True)).eval().requires_grad_(False)
    stack.final_layer_norm = torch.nn.Identity()
    return stack


def copy_of(reference, backend, weight_format="float32"):
    stack = FusedMultiTransformer(SPEC, backend, weight_format)
    bias = reference.block[0].layer[0].SelfAttention.compute_bias(REACH + 1, 2 * REACH + 1)[0, :, REACH]
    for layer, (own, cross, dense) in enumerate(block.layer for block in reference.block):
        tensors = {
            "position_bias": bias.flatten(),
            "attention.norm.weight": own.layer_norm.weight,
            "cross_attention.norm.weight": cross.layer_norm.weight,
            "feed_forward.norm.weight": dense.layer_norm.weight,
            "attention.input.weight": torch.cat([getattr(own.SelfAttention, name).weight for name in "qkv"]),
            "attention.output.weight": own.SelfAttention.o.weight,
            "cross_attention.input.weight": cross.EncDecAttention.q.weight,
            "cross_attention.output.weight": cross.EncDecAttention.o.weight,
            "feed_forward.input.weight": dense.DenseReluDense.wi.weight,
            "feed_forward.output.weight": dense.DenseReluDense.wo.weight,
        }
        for name, tensor in tensors.items():
            stack.store(name, layer, tensor.numpy(), stack.slots()[name])
    stack.bind()
    return stack


@pytest.mark.parametrize("backend", [PortableBackend, CpuBackend])
def test_a_decoder_stack_equals_transformers(reference, backend):
    stack, lengths, encoded_lengths = copy_of(reference, backend()), (40, 3), (5, 70)
    hidden, encoded = ([torch.randn(length, WIDTH) for length in each] for each in (lengths, encoded_lengths))
    cache, tables, cross_tables = KVCache(stack.cache_spec(), 8, stack.backend.place), ([3, 0], [5]), ([2], [7, 1, 4])
    assert [blocks_for(length) for length in encoded_lengths] == list(map(len, cross_tables))

    written = as_step([Run([0] * len(rows), 0, table, 1) for rows, table in zip(encoded, cross_tables, strict=True)])
    for layer, block in enumerate(reference.block):
        attention, rows = block.layer[1].EncDecAttention, torch.cat(encoded)
        projected = torch.cat([attention.k(rows), attention.v(rows)], 1)
        stack.write_cache(layer, as_tensor(projected.numpy()), written, cache.tensor)
    step = as_step([Run([0] * length, 0, table, 2) for length, table in zip(lengths, tables, strict=True)])
    cross = {"cross_block_tables": written.block_tables, "cross_lengths": as_tensor(np.array(encoded_lengths, "int32"))}
    found = stack(as_tensor(torch.cat(hidden).numpy()), step, cache.tensor, **cross).numpy()

    expected = [
        reference(inputs_embeds=own[None], encoder_hidden_states=other[None]).last_hidden_state[0, -2:]
        for own, other in zip(hidden, encoded, strict=True)
    ]
    np.testing.assert_allclose(found, torch.cat(expected).numpy(), atol=2e-5)
