"""Whatever the file and the layout, the ranks' shares are exactly the whole tensor, cut up."""

from unittest import mock

import numpy as np
import paddle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from paddle_infer.checkpoint.contents import Checkpoint
from paddle_infer.checkpoint.paddlenlp import in_transformers_spelling
from paddle_infer.checkpoint.remap import Rule, Slot, remap_layer
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import ArrayTensors, Tensors
from paddle_infer.layers.sharding import column_slots, part_of, row_slots
from paddle_infer.specs import Shard


def shards(size):
    return [Shard(rank, size) for rank in range(size)]


def assembled(tensors, rule, slots):
    tensor = remap_layer(tensors, rule, slots[rule.target], 0)
    assert tensor.values.size == slots[rule.target].held_values
    return tensor.values


def assert_columns_make_the_whole(tensors, rule, slot, size, unit, whole):
    pieces = []
    for shard in shards(size):
        ends = np.cumsum([len(part_of(shard, total, unit)) for total in slot.parts])
        pieces.append(np.split(assembled(tensors, rule, column_slots({"": slot}, shard, slot.parts, unit)), ends[:-1]))
    np.testing.assert_array_equal(np.concatenate([it for part in zip(*pieces, strict=True) for it in part]), whole)


def assert_rows_make_the_whole(tensors, rule, slot, size, whole):
    pieces = [assembled(tensors, rule, row_slots({"": slot}, shard)) for shard in shards(size)]
    np.testing.assert_array_equal(np.concatenate(pieces, 1) if slot.inputs else sum(pieces), whole)


@given(st.integers(1, 8), st.integers(0, 3000), st.sampled_from([1, 7, 32]))
def test_parts_are_even_and_aligned_and_never_empty(size, extra, unit):
    total = size + extra
    parts = [part_of(shard, total, unit) for shard in shards(size)]
    assert [index for part in parts for index in part] == list(range(total))
    assert all(part and abs(len(part) - total / size) < 2 * unit for part in parts)
    assert total <= unit * (size - 1) or all(part.start % unit == 0 for part in parts)


@settings(max_examples=80)
@given(st.data(), st.integers(2, 4), st.sampled_from(["apart", "fused", "interleaved"]), st.booleans())
def test_any_layout(data, size, layout, transposed):
    kv_heads, head_size = size * data.draw(st.integers(1, 2)), data.draw(st.integers(1, 5))
    heads = kv_heads * (1 if layout == "interleaved" else data.draw(st.integers(1, 3)))
    slot = Slot((heads * head_size, *[kv_heads * head_size] * 2), data.draw(st.none() | st.integers(size, 140)))
    whole = np.arange(slot.held_values, dtype=np.float32).reshape(-1, *[slot.inputs] if slot.inputs else [])
    options, stored = {}, [whole]
    if layout == "apart":
        stored = np.split(whole, sorted(data.draw(st.sets(st.integers(1, len(whole) - 1), min_size=1, max_size=3))))
    elif layout == "interleaved":
        options = {"interleaved_heads": heads}
        stored = [whole.reshape(3, heads, -1).swapaxes(0, 1).reshape(whole.shape)]
    elif data.draw(st.booleans()):
        options, stored = {"skipped_rows": 2}, [np.concatenate([-whole[:2], whole])]
    else:
        options, stored = {"transform": np.negative}, [-whole]
    tensors = ArrayTensors({str(key): it.T if transposed else it for key, it in enumerate(stored)})
    rule = Rule("", tuple(tensors.entries), transposed, **options)
    assert_columns_make_the_whole(tensors, rule, slot, size, head_size, whole)
    assert_rows_make_the_whole(tensors, rule, slot, size, whole)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_share_is_read_without_the_rest_of_its_tensor(tmp_path, file, dtype):
    matrix = torch.randn(70, 100, generator=torch.Generator().manual_seed(0)).to(dtype)
    if file.endswith("bin"):
        torch.save({"matrix": torch.cat([matrix, matrix]).T.contiguous().T[70:]}, tmp_path / file)
    else:
        save_file({"matrix": matrix}, tmp_path / file)
    tensors, rule, slot = Tensors(tmp_path), Rule("", ("matrix",)), Slot((35, 35), 100)
    whole = tensors.read("matrix")
    np.testing.assert_array_equal(whole.astype(np.float32), matrix.float())
    tensors._stored["matrix"] = mock.Mock(read=None, read_window=tensors._stored["matrix"].read_window)
    assert_columns_make_the_whole(tensors, rule, slot, 3, 32, whole)
    assert_rows_make_the_whole(tensors, rule, slot, 3, whole)


def test_paddlenlps_fused_and_transposed_matrices(tmp_path):
    random, layer = np.random.default_rng(0), "layers.0.self_attn."
    state = {f"llama.{layer}qkv_proj.weight": (9, 48), f"llama.{layer}o_proj.weight": (24, 9)}
    state = {key: random.standard_normal(shape, np.float32) for key, shape in state.items()}
    paddle.save(state, str(tmp_path / "model_state.pdparams"))
    sizes = {"num_attention_heads": 12, "num_key_value_heads": 6}
    config = Settings({"model_type": "llama", "transformers_version": "5", **sizes})
    tensors = in_transformers_spelling(Checkpoint(config, Tensors(tmp_path))).tensors
    qkv, slot = Rule("", tuple(f"model.{layer}{x}_proj.weight" for x in "qkv")), Slot((24, 12, 12), 9)
    assert_columns_make_the_whole(tensors, qkv, slot, 3, 2, assembled(tensors, qkv, {"": slot}))
    output = Rule("", (f"model.{layer}o_proj.weight",))
    assert_rows_make_the_whole(tensors, output, Slot((9,), 24), 3, state[f"llama.{layer}o_proj.weight"].T)
