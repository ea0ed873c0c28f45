"""Files that Torch, Paddle and NumPy wrote give back the values that went in."""

import json
import pickle
import shutil
import tracemalloc
import zipfile

import numpy as np
import paddle
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import CheckpointError, Engine
from paddle_infer.checkpoint.tensors import ArrayTensors, Tensors

TORCH, PADDLE = "pytorch_model.bin", "model_state.pdparams"
FLOATS = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
OTHERS = {"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL"}
OTHERS |= {"complex64": "C64", "complex128": "C128"}
both_torch_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def save_torch(state, path, zipped=True, **options):
    torch.save(state, path, _use_new_zipfile_serialization=zipped, **options)


def random_values(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def as_float32(values):
    if isinstance(values, torch.Tensor):
        return values.detach().float().numpy()
    return values.astype("float32").numpy() if isinstance(values, paddle.Tensor) else values.astype(np.float32)


def assert_holds(tensors, state):
    assert sorted(tensors.entries) == sorted(state)
    for key, values in state.items():
        assert tensors.entries[key].shape == tuple(values.shape)
        np.testing.assert_array_equal(tensors.read(key).astype(np.float32), as_float32(values), strict=True)


def assert_keeps_types(tensors, state, types):
    assert {key: entry.dtype for key, entry in tensors.entries.items()} == types
    for name, code in types.items():
        if name in FLOATS:
            assert tensors.read(name).dtype.name == name.replace("64", "32")
            np.testing.assert_array_equal(tensors.read(name).astype(np.float32), as_float32(state[name]))
        else:
            with pytest.raises(CheckpointError, match=f"has type {code}"):
                tensors.read(name)


def rezip(path, compression, edit=lambda name, content: content):
    with zipfile.ZipFile(path) as archive:
        records = {name: edit(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in records.items():
            archive.writestr(name, content)


@both_torch_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_every_torch_type(tmp_path, zipped, protocol):
    types = {"float8_e4m3fn": "F8_E4M3", "uint16": "U16", "uint64": "U64"} | OTHERS | FLOATS
    state = {name: torch.from_numpy(random_values(5, 7)).abs().to(getattr(torch, name)) for name in types}
    save_torch(state, tmp_path / TORCH, zipped, pickle_protocol=protocol)
    assert_keeps_types(Tensors(tmp_path), state, types)
    assert not Tensors(tmp_path).from_paddle


@both_torch_formats
def test_torch_views_and_parameters(tmp_path, zipped):
    base = torch.from_numpy(random_values(6, 8))
    state = torch.nn.Linear(3, 4).state_dict(keep_vars=True)
    state |= {"whole": base, "tied": base, "rows": base[2:4], "turned": base.T, "stepped": base[1::2, 3::2]}
    state |= {"lone": base[3, 3], "none": base[:0], "repeated": base[1].expand(3, 8), "noted": base[4]}
    state["noted"].note = state["bias"].note = "an attribute"
    assert state._metadata
    for saved in (state, {"state_dict": state, "epoch": 3}, state | {"version": "1"}):
        save_torch(saved, tmp_path / TORCH, zipped)
        assert_holds(Tensors(tmp_path), state)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=4), st.integers(0, 20), st.booleans())
def test_any_strides(tmp_path_factory, axes, offset, zipped):
    storage = torch.from_numpy(random_values(130)).bfloat16()
    state = {"view": storage.as_strided([count for count, _ in axes], [stride for _, stride in axes], offset)}
    folder = tmp_path_factory.mktemp("strides")
    save_torch(state, folder / TORCH, zipped)
    assert_holds(Tensors(folder), state)


def test_an_archive_that_was_compressed_or_written_big_endian(tmp_path):
    def swap(name, content):
        if "/data/" in name:
            return np.frombuffer(content, "<f4").astype(">f4").tobytes()
        return b"big" if name.endswith("/byteorder") else content

    state = {"rows": torch.from_numpy(random_values(6, 8))[2:]}
    save_torch(state, tmp_path / TORCH)
    rezip(tmp_path / TORCH, zipfile.ZIP_DEFLATED)
    assert_holds(Tensors(tmp_path), state)
    rezip(tmp_path / TORCH, zipfile.ZIP_STORED, swap)
    assert_holds(Tensors(tmp_path), state)


@pytest.mark.parametrize("protocol", [2, 3, 4])
@pytest.mark.parametrize("extra", [{}, {"step": 3}], ids=["arrays", "named tuples"])
def test_every_paddle_type(tmp_path, protocol, extra):
    state = {name: paddle.to_tensor(random_values(30, 40)).astype(name) for name in FLOATS | OTHERS}
    paddle.save(state | extra, str(tmp_path / PADDLE), protocol=protocol)
    assert_keeps_types(Tensors(tmp_path), state, FLOATS | OTHERS)
    assert Tensors(tmp_path).from_paddle


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_numpy_layouts(tmp_path, protocol):
    base = random_values(4, 5, 6)
    state = {"whole": base, "tied": base, "fortran": base.T, "permuted": base.transpose(1, 0, 2), "few": base[0, 0]}
    state |= {"stepped": base[::2, 1:], "big": base.astype(">f4"), "none": base[:0], "lone": np.array(2.5)}
    state |= {"long": random_values(300_000), "frozen": np.frombuffer(base.tobytes(), np.float32)}
    (tmp_path / PADDLE).write_bytes(pickle.dumps(state, protocol))
    assert_holds(Tensors(tmp_path), state)


def test_both_spellings_of_numpy(tmp_path):
    state = {"weight": random_values(2, 3)}
    content = pickle.dumps(state, 3).replace(b"numpy._core", b"numpy.core")
    for spelling in (b"numpy.core", b"numpy._core"):
        (tmp_path / PADDLE).write_bytes(content.replace(b"numpy.core", spelling))
        assert_holds(Tensors(tmp_path), state)


def test_python_2_strings(tmp_path):
    class Python2Pickler(pickle._Pickler):
        def save(self, value, save_persistent_id=True):
            if not isinstance(value, str | bytes):
                return super().save(value)
            content = value.encode() if isinstance(value, str) else value
            return self.write(pickle.BINSTRING + len(content).to_bytes(4, "little") + content)

    state = {"short": random_values(3), "long": random_values(30, 40)}
    with (tmp_path / PADDLE).open("wb") as file:
        Python2Pickler(file, 2).dump(state)
    assert_holds(Tensors(tmp_path), state)


def test_a_tensor_in_slices(tmp_path):
    """Paddle slices only beyond 1 GiB, so the file is made here and `paddle.load` vouches for it."""
    flat = random_values(35)
    plan = {"weight": {"OriginShape": (5, 7), "slices": ["weight@@.0", "weight@@.1"]}}
    stored = {"weight@@.0": flat[:20], "weight@@.1": flat[20:], "bias": flat[:7], "UnpackBigParamInfor@@": plan}
    (tmp_path / PADDLE).write_bytes(pickle.dumps(stored | {"StructuredToParameterName@@": {}}, 2))
    assert_holds(Tensors(tmp_path), paddle.load(str(tmp_path / PADDLE), return_numpy=True))
    assert Tensors(tmp_path).entries["weight"].shape == (5, 7)


def test_safetensors_of_paddle(tmp_path):
    values, path = torch.from_numpy(random_values(5, 7)).bfloat16(), tmp_path / "model.safetensors"
    bits = paddle.to_tensor(values.float().numpy()).astype("bfloat16").numpy()
    safetensors.numpy.save_file({"bfloat16": bits}, path, {"format": "np"})
    assert_keeps_types(Tensors(tmp_path), {"bfloat16": values}, {"bfloat16": "BF16"})
    assert Tensors(tmp_path).from_paddle
    safetensors.torch.save_file({"bfloat16": values}, path, {"format": "pd"})
    assert_keeps_types(Tensors(tmp_path), {"bfloat16": values}, {"bfloat16": "BF16"})
    assert Tensors(tmp_path).from_paddle
    safetensors.numpy.save_file({"uint16": bits}, path, {"format": "pt"})
    assert_keeps_types(Tensors(tmp_path), {}, {"uint16": "U16"})
    assert not Tensors(tmp_path).from_paddle


def test_shards_and_which_kind_wins(tmp_path):
    savers = {
        PADDLE: lambda state, path: paddle.save({k: paddle.to_tensor(v) for k, v in state.items()}, str(path)),
        TORCH: lambda state, path: torch.save({k: torch.from_numpy(v) for k, v in state.items()}, path),
        "model.safetensors": safetensors.numpy.save_file,
    }
    for width, (name, save) in enumerate(savers.items(), 2):
        state = {"a": random_values(2, width), "b": random_values(3, width)}
        for key, values in state.items():
            save({key: values}, tmp_path / f"{key}-{name}")
        (tmp_path / f"{name}.index.json").write_text(json.dumps({"weight_map": {k: f"{k}-{name}" for k in state}}))
        assert_holds(Tensors(tmp_path), state)


@pytest.mark.parametrize("kind", ["zip", "legacy", 2, 4])
def test_memory_holds_one_tensor_at_a_time(tmp_path, kind):
    size, state = 1 << 19, random_values(16, 1 << 17)
    if isinstance(kind, str):  # All in one storage.
        save_torch(dict(zip("abcdefghijklmnop", torch.from_numpy(state), strict=True)), tmp_path / TORCH, kind == "zip")
    else:
        paddle.save({str(i): paddle.to_tensor(row) for i, row in enumerate(state)}, str(tmp_path / PADDLE), kind)
    tracemalloc.start()
    try:
        tensors = Tensors(tmp_path)
        opening = tracemalloc.get_traced_memory()[1]
        assert sum(tensors.read(key).nbytes for key in tensors.entries) == state.nbytes
        reading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert opening < size / 2
    assert size <= reading < size * (8 if kind == 2 else 1.5)  # Protocol 2 is decoded from text, in chunks.


@pytest.mark.parametrize("as_numpy", [True, False])
def test_a_state_dict_in_memory(as_numpy):
    state = {name: paddle.to_tensor(random_values(5, 7)).astype(name) for name in FLOATS | OTHERS}
    given_state = {name: values.numpy() if as_numpy else values for name, values in state.items()}
    before = {name: values.clone() for name, values in state.items()}
    tensors = ArrayTensors({f"old.{name}": values for name, values in given_state.items()})
    tensors.rename({r"old\.": ""})
    for name in FLOATS:
        tensors.read(name)[:] = 0
    assert_keeps_types(tensors, before, FLOATS | OTHERS)


def test_a_parameter_without_values_is_named():
    with paddle.LazyGuard():
        layer = paddle.nn.Linear(2, 3)
    with pytest.raises(CheckpointError, match="weight has no values"):
        ArrayTensors(layer.state_dict()).read("weight")


@both_torch_formats
def test_a_model_gives_the_logits_of_its_safetensors_twin(tiny_folder, tiny_reference, tmp_path, zipped):
    folder = shutil.copytree(tiny_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    state = tiny_reference.state_dict()
    if zipped:  # Column by column, as converters leave them.
        state = {key: values.t().contiguous().t() for key, values in state.items()}
    save_torch(state, folder / TORCH, zipped)
    ours, twin = (Engine.from_pretrained(source).logits([5, 17, 3, 99, 42]) for source in (folder, tiny_folder))
    np.testing.assert_array_equal(ours, twin)
