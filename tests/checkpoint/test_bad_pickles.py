"""Whatever a weight file holds, reading it runs nothing and ends in values or a CheckpointError."""

import io
import os
import pickle
import struct
import zipfile
from collections import OrderedDict

import numpy as np
import paddle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import CheckpointError
from paddle_infer.checkpoint.pickles import unpickle
from paddle_infer.checkpoint.tensors import Tensors

TORCH, PADDLE = "pytorch_model.bin", "model_state.pdparams"
HUGE = struct.pack("<Q", 1 << 62)


class Call:
    """Pickles as any call."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = function, arguments, state

    def __reduce__(self):
        return self.reduced


def torch_bytes(state, zipped=True):
    torch.save(state, content := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return content.getvalue()


def rezipped(content, compression, **extra):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(result := io.BytesIO(), "w", compression) as new:
        for name in old.namelist():
            new.writestr(zipfile.ZipInfo(name), old.read(name), compression)
        for name, added in extra.items():
            new.writestr(f"archive/{name}", added)
    return result.getvalue()


def sound_files():
    base = torch.arange(12.0).reshape(3, 4)
    state = OrderedDict(a=base, b=torch.nn.Parameter(base.T[1:]), c=base.bfloat16(), d=base.to(torch.uint16))
    state._metadata = OrderedDict(layer={"version": 1})
    arrays = {"a": base.numpy(), "b": ("name", base.half().numpy().T), "c.0": np.ones(2), "c.1": np.ones(140)}
    arrays["UnpackBigParamInfor@@"] = {"c": {"OriginShape": (2, 71), "slices": ["c.0", "c.1"]}}
    paddle.save({"a": paddle.ones([2, 3], "bfloat16")}, saved := io.BytesIO())
    zipped = torch_bytes(state)
    return [
        *((TORCH, content) for content in (zipped, rezipped(zipped, zipfile.ZIP_DEFLATED), torch_bytes(state, False))),
        *((PADDLE, pickle.dumps(arrays, protocol)) for protocol in (2, 3, 4, 5)),
        (PADDLE, saved.getvalue()),
    ]


def read_all(path, content):
    path.write_bytes(content)
    try:
        tensors = Tensors(path.parent)
        for key, entry in tensors.entries.items():
            if entry.dtype in ("F64", "F32", "F16", "BF16"):
                assert tensors.read(key).shape == entry.shape
    finally:
        path.unlink()


def assert_refused(path, content, *words):
    with pytest.raises(CheckpointError) as raised:
        read_all(path, content)
    for word in (path.name, *words):
        assert word in str(raised.value)


@pytest.fixture(scope="module")
def files():
    return sound_files()


@pytest.mark.parametrize("function", [os.mkdir, eval, getattr, np.load, torch.load, torch.storage._load_from_bytes])
def test_any_other_callable_is_refused_unrun(tmp_path, function):
    state = {"weight": Call(function, str(tmp_path / "ran"))}
    name = f"{function.__module__}.{function.__name__}"
    for protocol in (2, 5):
        assert_refused(tmp_path / PADDLE, pickle.dumps(state, protocol), name, "nothing in it was run")
        assert_refused(tmp_path / TORCH, pickle.dumps(state, protocol), name)
    for zipped in (True, False):
        assert_refused(tmp_path / TORCH, torch_bytes(state, zipped), name)
    assert not (tmp_path / "ran").exists()


def test_sound_files_that_are_not_plain_weights(tmp_path):
    weight = torch.ones(2)
    assert_refused(tmp_path / TORCH, torch_bytes(torch.nn.Linear(2, 2)), "torch.nn.modules.linear.Linear")
    assert_refused(tmp_path / TORCH, torch_bytes({"model": {"weight": weight}}), "no tensors")
    assert_refused(tmp_path / TORCH, torch_bytes({"weight": weight._neg_view()}), "negated")
    program = rezipped(torch_bytes({"weight": weight}), zipfile.ZIP_STORED, **{"constants.pkl": b""})
    assert_refused(tmp_path / TORCH, program, "TorchScript")
    assert_refused(tmp_path / PADDLE, pickle.dumps({"weight": np.array([1, None])}), "type 'object'")
    assert_refused(tmp_path / PADDLE, pickle.dumps({"weight": np.zeros(2, [("a", "O")])}), "not of numbers")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"(iposix\nmkdir\n.", "posix.mkdir"),
        (b"\x8c\x05numpy\x8c\x0endarray.tofile\x93.", "numpy.ndarray.tofile"),
        (b"\x82\x01.", "no instruction"),  # A callable by its number in copyreg.
        (b"cnumpy\nndarray\n)R.", "no function"),
        (b"cnumpy\ndtype\n}b.", "object with a state"),
        (b"c__builtin__\nbytes\nJ\xff\xff\xff\x7f\x85R.", "wrong arguments"),
        (pickle.BINBYTES8 + HUGE, "ends inside"),
        (pickle.BYTEARRAY8 + HUGE, "ends inside"),
        (pickle.BINUNICODE8 + HUGE, "ends inside"),
        (pickle.FRAME + HUGE, "ends early"),
        (b"}r\xff\xff\xff\xffj\xfe\xff\xff\xff.", "never stored"),
        (b"N(\x85.", "never made"),
        (b"})" + pickle.TUPLE1 * 30_000 + b"Ns.", "no name"),
        (b"<!DOCTYPE html>", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_lying_pickles(tmp_path, content, cause):
    assert_refused(tmp_path / PADDLE, content, cause)


def test_an_endless_pickle(tmp_path, monkeypatch):
    monkeypatch.setattr(unpickle, "_MOST_INSTRUCTIONS", 100)
    assert_refused(tmp_path / PADDLE, pickle.EMPTY_DICT * 101, "far longer")


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("shape", [(299,), (301,), (1 << 40,), (-300, -1), (0, 1 << 50, 1 << 50), (1,) * 99, (300.0,)])
def test_lying_arrays(tmp_path, shape, protocol):
    function, arguments, state = np.ones(300, np.float32).__reduce__()
    array = Call(function, *arguments, state=(state[0], shape, *state[2:]))
    assert_refused(tmp_path / PADDLE, pickle.dumps({"weight": array}, protocol), "damaged")


def test_lying_slices(tmp_path):
    values = np.ones(500, np.float32)
    for slices, count in ((["0"], 501), (["0", "0"], 1000), (["absent"], 500), ([], 0), (["0", "1", "2"], 1500)):
        plan = {"UnpackBigParamInfor@@": {"weight": {"OriginShape": (count,), "slices": slices}}}
        assert_refused(tmp_path / PADDLE, pickle.dumps(dict.fromkeys("012", values) | plan), "damaged")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("offset", "shape", "strides", "cause"),
    [
        (1, (12,), (1,), "beyond its storage"),
        (0, (3, 4), (5, 1), "beyond its storage"),
        (0, (1 << 40,), (1,), "beyond its storage"),
        (0, (1 << 20, 1 << 20), (0, 0), "far larger"),
        (-1, (2,), (1,), "offset"),
        (5, (2,), (-1,), "stride"),
        (0, (3, 4), (4,), "strides"),
    ],
)
def test_lying_views(tmp_path, offset, shape, strides, cause, zipped):
    function, (storage, _, _, _, *rest) = torch.ones(12).__reduce_ex__(2)
    view = Call(function, storage, offset, shape, strides, *rest)
    assert_refused(tmp_path / TORCH, torch_bytes({"weight": view}, zipped), cause)


def test_a_zip_bomb(tmp_path):
    bomb = rezipped(torch_bytes({"weight": torch.zeros(1 << 20)}), zipfile.ZIP_DEFLATED)
    assert_refused(tmp_path / TORCH, bomb, "unpack")


def test_cut_off_files(tmp_path, files):
    for name, content in files:
        read_all(tmp_path / name, content)
        for length in (0, 3, 30, len(content) // 2, len(content) - 1):
            assert_refused(tmp_path / name, content[:length], "cut off")


@pytest.mark.parametrize("name", [TORCH, PADDLE, "model.safetensors"])
def test_a_git_lfs_pointer(tmp_path, name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 250540281\n"
    assert_refused(tmp_path / name, pointer.encode(), "git lfs pull")


def test_a_file_cut_off_after_opening(tmp_path):
    (tmp_path / PADDLE).write_bytes(pickle.dumps({"weight": np.ones(500)}))
    tensors = Tensors(tmp_path)
    os.truncate(tmp_path / PADDLE, 1000)
    with pytest.raises(CheckpointError, match="cut off"):
        tensors.read("weight")


EDITS = st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, HUGE]))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.data(), st.lists(EDITS, min_size=1, max_size=3), st.booleans())
def test_mutated_files(tmp_path_factory, files, data, edits, in_place):
    name, content = files[data.draw(st.integers(0, len(files) - 1))]
    mutated = bytearray(content)
    for where, removed, added in edits:
        start = int(where * len(mutated))
        mutated[start : start + (len(added) if in_place else removed)] = added
    (folder := tmp_path_factory.getbasetemp() / "mutated").mkdir(exist_ok=True)
    try:
        read_all(folder / name, mutated)
    except CheckpointError as error:
        assert name in str(error) and str(error).replace(str(folder), "").isprintable()
