"""Reading GPTQ, AWQ and compressed-tensors: the weights, and the refusals."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from paddle_infer.checkpoint.quantized.tensors import QuantizedTensors, read_method
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import ArrayTensors
from paddle_infer.errors import CheckpointError
from paddle_infer.quantization import as_floats
from tests.support.packed_files import Scheme, pack_matrix

COMPRESSED = "compressed-tensors"
SCHEMES = st.builds(
    Scheme,
    st.sampled_from(["gptq", "gptq_v2", "awq", COMPRESSED]),
    st.sampled_from([4, 8]),
    st.sampled_from([-1, 8, 20, 32, 64, 96, 1024]),
    st.booleans(),
    st.booleans(),
)


def random_weights(outputs=16, inputs=128):
    """The first row is positive, so that its zeros are 0, which GPTQ's first format cannot store plainly."""
    weights = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))
    weights[0].abs_()
    return weights


def opened(parts, config):
    arrays = ArrayTensors({f"x.{name}": it.numpy() for name, it in parts.items() if it is not None})
    return QuantizedTensors(arrays, read_method(Settings({"quantization_config": config})))


@settings(max_examples=120)
@given(SCHEMES, st.integers(1, 4), st.integers(1, 30), st.data())
def test_the_weights_are_those_of_the_definition(scheme, output_words, input_words, data):
    assume(scheme.method != "awq" or (scheme.bits == 4 and not scheme.reordered))
    odd = 3 * (scheme.method == COMPRESSED)  # Only this format pads its last word.
    outputs, inputs = 8 * output_words - odd, 8 * input_words - odd
    parts, expected = pack_matrix(random_weights(outputs, inputs), scheme)
    tensors, expected = opened(parts, scheme.config()), expected.numpy()
    [entry] = tensors.entries.values()
    np.testing.assert_array_equal(tensors.read("x.weight"), expected)

    rows = slice(data.draw(st.integers(0, outputs - 1)), outputs)
    held = tensors.read_as_stored("x.weight", (rows, slice(0, inputs)))
    assert getattr(held, "format", "float16") == entry.dtype
    assert entry.is_widened == (scheme.group_size in (8, 20) and scheme.group_size < inputs)
    # Widening rounds to 1 in 127 of a group's largest, and an offset is rounded to float16.
    share = 1 / 250 if entry.is_widened else 0 if scheme.symmetric else 2**-11
    np.testing.assert_allclose(as_floats(held), expected[rows], rtol=0, atol=share * np.abs(expected).max())


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("awq", 4, 64, False),
        Scheme(COMPRESSED, 4, 32),
        Scheme(COMPRESSED, 4, 64, False),
        Scheme(COMPRESSED, 8, -1),
        Scheme(COMPRESSED, 8, 32, False),
    ],
    ids=str,
)
def test_the_weights_are_those_of_compressed_tensors(scheme):
    from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
    from compressed_tensors.quantization import QuantizationScheme

    parts, _ = pack_matrix(random_weights(), scheme)
    theirs = {f"x.{name}": it for name, it in parts.items()}
    if scheme.method == "awq":
        theirs = AutoAWQConverter(group_size=scheme.group_size).process(theirs)
    theirs = {key[2:]: it.float() if it.is_floating_point() else it for key, it in theirs.items()}
    group = scheme._replace(method=COMPRESSED).config()["config_groups"]["group_0"]
    expected = PackedQuantizationCompressor.decompress(theirs, QuantizationScheme(**group))["weight"]
    np.testing.assert_array_equal(opened(parts, scheme.config()).read("x.weight"), expected.numpy())


def test_older_files_of_compressed_tensors():
    scheme = Scheme(COMPRESSED, symmetric=False)
    parts, expected = pack_matrix(random_weights(), scheme)
    zeros = (parts["weight_zero_point"][:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1) - 8
    parts |= {"weight_zero_point": zeros.to(torch.int8), "weight_g_idx": torch.full((128,), -1)}
    np.testing.assert_array_equal(opened(parts, scheme.config()).read("x.weight"), expected.numpy())


@pytest.mark.parametrize("has_index", [False, True])
def test_a_module_of_gptq_may_have_bits_and_groups_of_its_own(has_index):
    parts, expected = pack_matrix(random_weights(), Scheme(bits=8, group_size=64, reordered=has_index))
    parts |= {} if has_index else {"g_idx": None}
    config = Scheme().config() | {"dynamic": {"+:x": {"bits": 8, "group_size": 64}}}
    np.testing.assert_array_equal(opened(parts, config).read("x.weight"), expected.numpy())


def group(weights=(), **options):
    own = Scheme(COMPRESSED).config()["config_groups"]["group_0"]
    return {"config_groups": {"group_0": own | {"weights": own["weights"] | dict(weights)} | options}}


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'.*gptq, awq, compressed-tensors"),
        ("gptq", {"bits": 3}, "bits is 3.*4 or 8"),
        ("gptq", {"bits": 8}, r"x.g_idx has shape \[128\].*\[64\]"),
        ("gptq", {"group_size": 0}, "group_size is 0"),
        ("gptq", {"group_size": 64}, r"x.scales has shape \[4, 16\].*\[2, 16\]"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"checkpoint_format": None, "format": "bitblas"}, r"\.format is 'bitblas'"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "checkpoint_format to 'gptq'"),
        ("gptq_v2", {"checkpoint_format": "gptq"}, "checkpoint_format to 'gptq_v2'"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        ("gptq", {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        ("awq", {"bits": 8}, "bits is 8"),
        ("awq", {"zero_point": False}, "zero_point is False"),
        (COMPRESSED, {"format": "float-quantized"}, "format is 'float-quantized'"),
        (COMPRESSED, {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (COMPRESSED, {"transform_config": {"config_groups": {}}}, "transform_config"),
        (COMPRESSED, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (COMPRESSED, group(input_activations={"num_bits": 8}), "group_0.input_activations"),
        (COMPRESSED, group({"type": "float"}), "type is 'float'"),
        (COMPRESSED, group({"num_bits": 2}), "num_bits is 2"),
        (COMPRESSED, group({"num_bits": 8}), "x.weight_packed has shape"),
        (COMPRESSED, group({"strategy": "block"}), "strategy is 'block'"),
        (COMPRESSED, group({"group_size": 64}), "x.weight_scale has 4 groups"),
        (COMPRESSED, group({"symmetric": False}), "x.weight_zero_point is missing"),
    ],
)
def test_other_settings_are_refused_by_name(method, options, message):
    parts, _ = pack_matrix(random_weights(), Scheme(method))
    with pytest.raises(CheckpointError, match=message):
        opened(parts, Scheme(method).config() | options)


@pytest.mark.parametrize("method", ["gptq", COMPRESSED])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda index: index + 1, "names the group 4, but the groups are 0 to 3"),
        (lambda index: index - 1, "names the group -1"),
        (lambda index: index.clamp(max=2), "does not put 32 inputs into each group"),
        (lambda index: index[:-1], r"has shape \[127\]"),
        (lambda index: index.float(), "has type F32"),
    ],
)
def test_a_bad_index_of_groups_is_refused(method, edit, message):
    scheme = Scheme(method, reordered=True)
    parts, _ = pack_matrix(random_weights(), scheme)
    with pytest.raises(CheckpointError, match=f"g_idx {message}"):
        opened({name: edit(it) if name.endswith("g_idx") else it for name, it in parts.items()}, scheme.config())


@pytest.mark.parametrize(
    "scheme", [Scheme(reordered=True), Scheme("awq"), Scheme(COMPRESSED, symmetric=False)], ids=str
)
def test_every_part_must_be_there_and_fit(scheme):
    parts, _ = pack_matrix(random_weights(), scheme)
    for name, part in parts.items():
        absent = [] if name in ("qweight", "weight_packed") else [None]
        for damaged in (*absent, part[: len(part) // 2], part[..., :0], part[None], part.to(torch.int16)):
            with pytest.raises(CheckpointError, match=r"The tensor x\."):
                opened(parts | {name: damaged}, scheme.config())
