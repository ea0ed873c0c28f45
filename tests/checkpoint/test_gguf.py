"""GGUF files, against the `gguf` package's reader and dequantiser, and against Transformers."""

import copy
import math
import mmap
import re
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import CheckpointError, Engine
from paddle_infer.checkpoint.contents import read_checkpoint
from paddle_infer.checkpoint.gguf.blocks import unpack_rows
from paddle_infer.checkpoint.gguf.header import read_header
from paddle_infer.models.loader import load_model
from paddle_infer.ops.host import lazy_zeros, release_pages
from paddle_infer.ops.selection import select_backend
from paddle_infer.options import EngineOptions
from paddle_infer.verification.plan import Options, Verification
from tests.support.devices import native
from tests.support.gguf_files import converted, encoded, floats, write_file
from tests.support.oracle import TINY_LLAMA, random_model, reference_logits, relative_error
from tests.support.shards import PROMPT, Ranks

SIZES = TINY_LLAMA | {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16, "pad_token_id": None}
GEMMA = {"sliding_window": 7, "query_pre_attn_scalar": 16, "final_logit_softcapping": 3.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 700.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.375,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [1.7, 6.0, 30.0],
}
MODELS = {
    "llama": SIZES | {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN},
    "mistral": SIZES | {"sliding_window": 7, "head_dim": 10},
    "gpt2": {"vocab_size": 211, "n_layer": 2, "n_positions": 96, "n_embd": 96, "n_head": 3, "eos_token_id": 2},
    "phi": SIZES,
    "phi3": SIZES | {"sliding_window": 7, "eos_token_id": 2},
    "gemma": SIZES,
    "gemma2": SIZES | GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": SIZES | GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE},
    "qwen2": SIZES | {"tie_word_embeddings": True},
    "qwen3": SIZES,
    "ernie4_5": SIZES | {"num_key_value_heads": 6},
}
# The format of each type, and the largest error as a share of its group's largest weight.
ROUNDED_FACTORS, FINER_STEPS = 2**-9, 2**-7
TYPES = {
    Type.Q8_0: ("grouped_int8", 0),
    Type.Q4_0: ("int4", 0),
    Type.Q5_0: ("grouped_int8", 0),
    Type.Q4_1: ("uint4", ROUNDED_FACTORS),
    Type.Q5_1: ("uint8", ROUNDED_FACTORS),
    Type.Q4_K: ("uint4", ROUNDED_FACTORS),
    Type.Q5_K: ("uint8", ROUNDED_FACTORS),
    Type.Q6_K: ("grouped_int8", FINER_STEPS),
}


def tiny(family, **options):
    return random_model(family, **copy.deepcopy(MODELS[family] | options))


def error_of(path, reference, weights="auto", backend=None, prompt=PROMPT):
    engine = Engine.from_pretrained(path, weights, backend or native(), threads=1)
    return relative_error(engine.logits([prompt])[0], reference_logits(reference, prompt))


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
@settings(max_examples=6)
@given(rows=st.sampled_from([1, 3, 700]), blocks=st.integers(1, 3), seed=st.integers(0, 99))
def test_levels_give_the_packages_weights(kind, rows, blocks, seed):
    shape = rows, blocks * gguf.GGML_QUANT_SIZES[kind][0]
    content = encoded(np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32), kind, seed)
    matrix, expected = unpack_rows(kind, content), gguf.dequantize(content, kind).reshape(-1, 32)
    matrix_format, share = TYPES[kind]
    assert (matrix.format, matrix.shape) == (matrix_format, shape)
    largest = np.abs(expected).max(1, keepdims=True)
    if kind == Type.Q6_K:  # Its steps follow from the scales, and random levels need not reach their range.
        largest = 128 * np.abs(matrix.scales.astype(np.float32)).reshape(-1, 1)
        share += 2**-10  # The scale's own rounding.
    assert (np.abs(matrix.dequantize().reshape(-1, 32) - expected) <= share * largest + 4e-6 * bool(share)).all()


@pytest.mark.parametrize("family", MODELS)
def test_architectures_match_transformers(tmp_path, family):
    reference = tiny(family)
    kinds = {"attn_q": Type.BF16, "attn_qkv": Type.F16, "attn_k": Type.Q8_0, "ffn_up": Type.Q4_0}
    path = write_file(tmp_path / "m.gguf", *converted(reference, lambda name: kinds.get(name.split(".")[-2], Type.F32)))
    assert error_of(path, reference, "float32") < 2e-5


def test_phi2_with_fused_qkv(tmp_path):
    reference = tiny("phi")
    architecture, metadata, tensors = converted(reference, lambda _: Type.Q8_0)
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{x}")) for x in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate([content for content, _ in parts]), parts[0][1]
    assert error_of(write_file(tmp_path / "m.gguf", architecture, metadata, tensors), reference, "float32") < 2e-5


def test_llama3_scaling_comes_as_a_tensor(tmp_path):
    reference = tiny("llama", rope_parameters=LLAMA3)
    architecture, metadata, tensors = converted(reference)
    tensors["rope_freqs.weight"] = floats(500.0 ** -(np.arange(8) / 8) / reference.model.rotary_emb.inv_freq.numpy())
    path = write_file(tmp_path / "m.gguf", architecture, metadata, tensors)
    assert error_of(path, reference) < 2e-5
    assert Engine.from_pretrained(path).info.context_length == 512


def test_longrope_has_both_tables(tmp_path):
    reference = tiny("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=32, sliding_window=None)
    architecture, metadata, tensors = converted(reference)
    metadata["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(512 / 32) / math.log(32))
    metadata["attention.sliding_window"] = 0
    tensors |= {f"rope_factors_{each}.weight": floats(LONGROPE[f"{each}_factor"]) for each in ("short", "long")}
    path = write_file(tmp_path / "m.gguf", architecture, metadata, tensors)
    for prompt in (PROMPT[:32], PROMPT[:33]):
        assert error_of(path, reference, prompt=prompt) < 2e-5


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", [Type.F16, Type.Q4_0], ids=lambda kind: kind.name)
def test_ranks_read_their_shares(tmp_path, family, kind):
    reference = tiny(family, **({"n_head": 6, "n_embd": 192} if family == "gpt2" else {"head_dim": 32}))
    path = write_file(tmp_path / "m.gguf", *converted(reference, lambda _: kind))
    logits = Ranks(2, select_backend(native(), "cpu")).logits(path)
    assert relative_error(logits[: len(PROMPT)], reference_logits(reference, PROMPT)) < 2e-5


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file that has every quantised type, and the model of its weights."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    reference = random_model("llama", **TINY_LLAMA | sizes)
    kinds = {"output": Type.Q6_K, "blk.0.attn_v": Type.Q6_K, "blk.0.ffn_down": Type.Q5_K, "blk.1.ffn_down": Type.Q8_0}
    kinds |= {"blk.1.attn_k": Type.Q4_0, "blk.1.attn_v": Type.Q4_1, "blk.1.ffn_up": Type.Q5_0, "token_embd": Type.Q5_1}
    parts = converted(reference, lambda name: kinds.get(name.removesuffix(".weight"), Type.Q4_K))
    return write_file(tmp_path_factory.mktemp("gguf") / "mixed.gguf", *parts), reference


def test_levels_run_as_they_are(mixed):
    assert error_of(*mixed, "float32") < 2e-5
    assert error_of(*mixed, backend="portable") < 0.05  # Q6_K is rounded.
    assert error_of(*mixed) < 0.1  # So are the inputs of each product.


def test_export_and_ranks_give_the_loaded_models_logits(mixed, tmp_path):
    engine = Engine.from_pretrained(mixed[0], backend=native(), threads=1)
    assert engine.info.weights == "uint4"
    widened = set(re.findall(r"(\w+) widened", str(engine.info.quantization)))
    assert widened == {"Q5_0", "Q5_1", "Q5_K", "Q6_K"} | {"Q4_0", "Q4_K"}  # The last two are fused with wider types.
    [logits] = engine.logits([PROMPT])
    engine.export(tmp_path / "export")
    np.testing.assert_array_equal(Engine.from_pretrained(tmp_path / "export", threads=1).logits([PROMPT])[0], logits)
    [exact] = Engine.from_pretrained(mixed[0], backend="portable", threads=1).logits([PROMPT])
    sharded = Ranks(2, select_backend("portable", "cpu")).logits(mixed[0], None)
    assert relative_error(sharded[: len(PROMPT)], exact) < 2e-5


def test_releasing_a_layers_pages_spares_its_neighbours():
    """Layers of one format are gathered out of a stack that has room for all."""
    stack = lazy_zeros((3, 1_000_003), np.uint8)
    stack[:] = 1
    release_pages(stack[1])
    assert stack[0].all() and stack[2].all() and stack[1].sum() < 2 * mmap.PAGESIZE


def test_verify(mixed):
    options = Options(str(mixed[0]), EngineOptions(threads=1), None, None, 32, ["export"])
    findings = list(Verification(options, lambda _: None).findings())
    assert "21 stored: 21 used" in findings[0].summary
    assert not [finding for finding in findings if finding.status == "FAILED"]


@pytest.fixture(scope="module")
def parts():
    return converted(random_model("llama", **TINY_LLAMA))


@pytest.fixture(scope="module")
def small(parts, tmp_path_factory):
    architecture, metadata, tensors = parts
    words = {"general.tags": ["one", "", "三"], "general.numbers": [1.5, -2.0], "general.flags": [True, False]}
    return write_file(tmp_path_factory.mktemp("gguf") / "small.gguf", architecture, metadata | words, tensors)


def test_header_is_what_the_package_reads(small):
    header, reader = read_header(small), gguf.GGUFReader(small)
    assert header.metadata == {key: it.contents() for key, it in reader.fields.items() if not key.startswith("GGUF.")}
    assert {name: (it.type, it.shape, it.start, it.size) for name, it in header.tensors.items()} == {
        it.name: (it.tensor_type, it.data.shape, it.data_offset, it.n_bytes) for it in reader.tensors
    }


def test_a_file_without_a_vocabulary_has_no_end_token(small):
    assert load_model(read_checkpoint(small), select_backend("portable", "cpu"), None).card.eos_token_ids == ()


def test_split_files(parts, small, tmp_path):
    write_file(tmp_path / "m.gguf", *parts, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    [expected] = Engine.from_pretrained(small).logits([PROMPT])
    for source in (first, third, tmp_path):
        np.testing.assert_array_equal(Engine.from_pretrained(source).logits([PROMPT])[0], expected)
    third.replace(second)
    with pytest.raises(CheckpointError, match=r"00002-of-00003\.gguf is not part 2"):
        read_checkpoint(first)
    second.unlink()
    with pytest.raises(CheckpointError, match=r"00002-of-00003\.gguf is missing"):
        read_checkpoint(first)
    with pytest.raises(CheckpointError, match="its model is in 3 file"):
        read_checkpoint(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("architecture", "metadata", "tensors", "message"),
    [
        ("falcon", {}, {}, "general.architecture is 'falcon'.* one of llama, gpt2"),
        ("llama", {"general.type": "adapter"}, {}, "general.type is 'adapter'"),
        ("llama", {"expert_count": 8}, {}, "llama.expert_count .* mixture of experts"),
        ("llama", {"attention.causal": False}, {}, "llama.attention.causal"),
        ("llama", {"attention.scale": 0.5}, {}, "llama.attention.scale"),
        ("llama", {"attention.value_length": 12}, {}, "llama.attention.value_length"),
        ("llama", {"attention.head_count": [6, 3]}, {}, "llama.attention.head_count"),
        ("llama", {"attention.key_length": 2**24}, {}, "no tensor is so large"),
        ("llama", {"block_count": 2**24}, {}, "llama.block_count"),
        ("llama", {"context_length": None}, {}, "llama.context_length is missing"),
        ("llama", {"rope.scaling.type": "longrope"}, {}, "needs a tensor rope_factors_short.weight"),
        ("llama", {"rope.scaling.attn_factor": 2.0}, {}, "llama.rope.scaling.attn_factor"),
        ("llama", {"feed_forward_length": 78}, {}, r"blk.0.ffn_gate.weight has shape \[77, 54\]"),
        ("llama", {}, {"rope_freqs.weight": floats([1.0] * 4)}, "rope_freqs.weight of 5 values"),
        ("llama", {}, {"blk.0.attn_sinks.weight": floats([1.0])}, "unexpected tensor blk.0.attn_sinks.weight"),
        ("llama", {}, {"blk.0.attn_qkv.weight": floats(np.ones((100, 54)))}, "has both blk.0.attn_q.weight"),
        ("llama", {}, {"output.weight": (np.zeros((2, 110), np.uint8), Type.Q3_K)}, r"type Q3_K \(output.weight"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(parts, tmp_path, architecture, metadata, tensors, message):
    path = write_file(tmp_path / "m.gguf", architecture, parts[1] | metadata, parts[2] | tensors)
    with pytest.raises(CheckpointError, match=message):
        Engine.from_pretrained(path)


def test_a_scale_that_is_not_finite_is_refused(tmp_path):
    architecture, metadata, tensors = converted(tiny("qwen2"), lambda _: Type.Q8_0)
    tensors["blk.1.ffn_down.weight"][0].view(np.float16)[5, 0] = np.inf
    path = write_file(tmp_path / "m.gguf", architecture, metadata, tensors)
    for weights in ("auto", "float32"):
        with pytest.raises(CheckpointError, match="non-finite"):
            Engine.from_pretrained(path, weights)


HUGE = struct.pack("<Q", 2**62)


@pytest.mark.parametrize(
    ("after", "skip", "patch", "message"),
    [
        (b"", 0, b"ggjt", "not a GGUF file"),
        (b"", 0, b"version https://git-lfs", "Git LFS pointer"),
        (b"GGUF", 0, struct.pack("<I", 1), "GGUF version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, HUGE, "claims .* tensors"),
        (b"GGUF", 12, HUGE, "claims .* metadata keys"),
        (b"GGUF", 20, HUGE, "claims .* bytes for a name"),
        (b"general.architecture", 0, struct.pack("<I", 77), "unknown type 77"),
        (b"general.architecture", 4, HUGE, "past the end"),
        (b"general.tags", 4, struct.pack("<I", 9), "unknown type 9"),
        (b"general.tags", 8, HUGE, "claims .* items for general.tags"),
        (b"general.tags", 8, struct.pack("<Q", 10**6), "past the end"),
        (b"general.numbers", 8, struct.pack("<Q", 10**6), "past the end"),
        (b"token_embd.weight", 0, struct.pack("<I", 2**31), "claims .* axes"),
        (b"token_embd.weight", 4, HUGE, "not a possible number"),
        (b"token_embd.weight", 4, bytes(8), "cannot have the shape"),
        (b"token_embd.weight", 20, struct.pack("<I", Type.Q8_0), "cannot have the shape"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "type number 999"),
        (b"token_embd.weight", 24, HUGE, "token_embd.weight ends at"),
        (b"token_embd.weight", 24, struct.pack("<Q", 4), "not aligned"),
        (b"token_embd.weight", 24, struct.pack("<Q", 64), "overlap"),
    ],
)
def test_absurd_headers(small, tmp_path, after, skip, patch, message):
    content = bytearray(small.read_bytes())
    start = content.index(after) + len(after) + skip
    content[start : start + len(patch)] = patch
    (tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        read_checkpoint(tmp_path / "bad.gguf")


@settings(max_examples=60)
@given(st.data())
def test_a_file_that_is_cut_off_is_refused(small, data):
    content, cut = small.read_bytes(), small.with_name("cut.gguf")
    cut.write_bytes(content[: data.draw(st.integers(0, 2000) | st.integers(0, len(content) - 32))])
    with pytest.raises(CheckpointError, match=r"cut\.gguf is (cut off|not a GGUF file)"):
        read_checkpoint(cut)


@settings(max_examples=100)
@given(place=st.integers(0, 2000), patch=st.binary(min_size=1, max_size=4))
def test_a_damaged_header_opens_or_is_refused(small, place, patch):
    content, damaged = bytearray(small.read_bytes()), small.with_name("damaged.gguf")
    content[place : place + len(patch)] = patch
    damaged.write_bytes(content)
    try:
        assert read_checkpoint(damaged).config.values["model_type"] == "llama"
    except CheckpointError as error:
        assert len(str(error)) < 2000
