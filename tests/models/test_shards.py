"""Tensor-parallel shards of every family, run as threads, against Transformers and the whole model."""

import numpy as np
import paddle
import pytest
import torch

from paddle_infer import RequestError
from paddle_infer.checkpoint.contents import read_checkpoint
from paddle_infer.layers.cache import block_bytes
from paddle_infer.models.loader import check_divides
from paddle_infer.ops.host import as_tensor
from paddle_infer.ops.selection import select_backend
from tests.models.test_variants import GEMMA2, SOFT_CAPS, VARIANTS, save_gemma
from tests.support.checkpoints import edit_tensors, save_tiny
from tests.support.devices import native
from tests.support.oracle import reference_logits, relative_error
from tests.support.shards import PROMPT, Ranks
from tests.support.vision import build

TOLERANCE = 2e-5
# Heads that both 2 and 3 ranks can share. No feed-forward's width or vocabulary divides by either.
GROUPED = {"hidden_size": 60, "num_attention_heads": 12, "num_key_value_heads": 6}
SIX_HEADS = {"num_attention_heads": 6}
HEADS = {"opt": SIX_HEADS, "gpt2": SIX_HEADS, "phi": GROUPED | {"hidden_size": 240}}
TEXT_VARIANTS = [
    *(variant for variant in VARIANTS if not {"hidden_act", "head_dim"} & set(variant[1])),
    ("gemma", {"attention_bias": True}),
    ("gemma2", GEMMA2 | SOFT_CAPS),
]
TOWER = {"num_attention_heads": 6, "hidden_size": 36, "image_size": 8}
IDEFICS = SIX_HEADS | {
    "hidden_size": 60,
    "vision_config": {"num_attention_heads": 6, "embed_dim": 36, "image_size": 8},
    "perceiver_config": {"resampler_n_heads": 6},
}
VISION_VARIANTS = {
    "idefics": ("idefics", IDEFICS),
    "idefics, tied and with no perceiver": ("idefics", IDEFICS | {"use_resampler": False, "tie_word_embeddings": True}),
    "idefics, with an encoder that does not divide": ("idefics", SIX_HEADS | {"hidden_size": 60}),
    "blip-2": (
        "blip-2",
        {"vision_config": TOWER, "text_config": SIX_HEADS, "qformer_config": SIX_HEADS | {"hidden_size": 30}},
    ),
    "paligemma2": ("paligemma2", {"vision_config": TOWER, "text_config": GROUPED}),
    "idefics3": ("idefics3", {"vision_config": TOWER | {"patch_size": 2}, "text_config": GROUPED}),
}
# Each rank's heads are whole groups of 32 values, but the feed-forward has 7 of them and a part.
ALIGNED = GROUPED | {"head_dim": 16, "hidden_size": 96, "intermediate_size": 230, "vocab_size": 1001}


def ranks(size, backend=None):
    return Ranks(size, select_backend(backend or native()))


def assert_shards_match_the_whole(folder, portable):
    """The portable backend is slow, and shares all but the stack with the native ones."""
    whole = ranks(1).logits(folder)
    for size, backend in [(2, None), (3, None), *[(2, "portable")] * portable]:
        assert relative_error(ranks(size, backend).logits(folder), whole) < TOLERANCE, (size, backend)
    return whole


@pytest.mark.parametrize(("family", "options"), TEXT_VARIANTS, ids=str)
def test_text_variant(tmp_path, family, options):
    save = save_gemma if family.startswith("gemma") else save_tiny
    reference = save(tmp_path, family, **options | HEADS.get(family, GROUPED))
    whole = assert_shards_match_the_whole(tmp_path, portable=not options)
    assert relative_error(whole[: len(PROMPT)], reference_logits(reference, PROMPT)) < TOLERANCE


@pytest.mark.parametrize("name", VISION_VARIANTS)
def test_vision_variant(tmp_path, name):
    family, options = VISION_VARIANTS[name]
    build(family, tmp_path, **options)
    assert_shards_match_the_whole(tmp_path, portable=name == "idefics")


def test_the_phi_layout_that_interleaves_heads(tmp_path):
    reference = save_tiny(tmp_path, "phi", **SIX_HEADS | {"hidden_size": 72})

    def fuse(state):
        for key in [key for key in state if "q_proj" in key]:
            parts = [state.pop(key.replace("q_proj", f"{x}_proj")).unflatten(0, (6, 12)) for x in "qkv"]
            state[key.replace("q_proj", "query_key_value")] = torch.stack(parts, dim=1).flatten(0, 2)
        return state

    edit_tensors(tmp_path, fuse)
    assert relative_error(ranks(3).logits(tmp_path)[: len(PROMPT)], reference_logits(reference, PROMPT)) < TOLERANCE


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("aligned"), "llama", **ALIGNED)
    return folder


@pytest.mark.parametrize("weights", ["bfloat16", "int4", "uint4"])
def test_aligned_shards_hold_the_whole_models_weight_values(aligned, weights):
    """The portable backend computes in float32, so any other rounding of a weight would show."""
    shards, whole = (ranks(size, "portable").logits(aligned, weights) for size in (3, 1))
    assert relative_error(shards, whole) < TOLERANCE


@pytest.mark.parametrize("weights", ["float16", "bfloat16", "int8", "int4", "uint4"])
def test_shards_lose_no_more_to_a_format_than_the_whole_model(aligned, weights):
    exact = ranks(1).logits(aligned)
    shards, whole = (np.linalg.norm(ranks(size).logits(aligned, weights) - exact) for size in (3, 1))
    assert shards < 1.1 * whole


@pytest.mark.parametrize("size", [2, 3])
def test_a_rank_holds_its_share_of_the_weights_and_the_cache(aligned, backend, size):
    (whole,) = (model.card for model in ranks(1, backend).load(aligned))
    for model in ranks(size, backend).load(aligned):
        assert model.card.weight_bytes == pytest.approx(whole.weight_bytes / size, rel=0.15)
        assert block_bytes(model.card.cache) == block_bytes(whole.cache) // size


def test_a_rank_holds_its_share_of_the_perceiver_and_the_cross_attention(tmp_path):
    build("idefics", tmp_path, **IDEFICS | {"intermediate_size": 192})
    (whole,), halves = (ranks(size, "portable").load(tmp_path) for size in (1, 2))
    for part in (lambda it: it.image_encoder.resampler, lambda it: it.image_encoder, lambda it: it.decoder.cross):
        for half in halves:
            held, total = (sum(int(each.size) for each in part(model).buffers()) for model in (half, whole))
            assert held < 0.6 * total


@pytest.mark.parametrize(("family", "each_layer"), [("llama", 2), ("phi", 1)])
def test_the_number_of_all_reduces(tmp_path, backend, family, each_layer):
    save_tiny(tmp_path, family, **HEADS.get(family, GROUPED))
    (group := ranks(2, backend)).logits(tmp_path)
    steps, layers, embedding_and_head = 2, 2, 2
    assert group.all_reduces == steps * (layers * each_layer + embedding_and_head)


@pytest.mark.parametrize("size", [4, 5, 12])
def test_heads_that_do_not_divide(aligned, size):
    message = rf"heads \(12\) and key-value heads \(6\) do not divide among {size} ranks.*: 1, 2, 3, 6\."
    with pytest.raises(RequestError, match=message):
        check_divides(read_checkpoint(aligned), size)
    with pytest.raises(RequestError, match=message):
        ranks(size).load(aligned)


def test_an_id_beyond_the_vocabulary_is_not_taken_for_another_ranks(aligned):
    group, ids = ranks(3, "cpu"), as_tensor(np.array([5, 1001], np.int32))
    with pytest.raises(OSError, match="is outside"):
        group.run(lambda model: model.decoder.embedding.look_up(ids, paddle.zeros([1, 96])), group.load(aligned))
