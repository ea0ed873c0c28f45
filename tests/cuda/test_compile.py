"""Builds with nvcc, where there is one. No GPU is needed, but the check program runs on one if it is there."""

import os
import re
import subprocess
import sysconfig

import paddle
import pytest

from custom_ops import build
from paddle_infer.ops.gpu import gpu_count
from tests.cuda.emulated import paddle_folder
from tests.support.command import ROOT, run_python
from tests.support.gpu_paddle import environment_with_gpu_paddle
from tools.cuda_check.libraries import environment
from tools.cuda_check.sources import BUILD, build_program

# All that the CUDA ops need of Paddle and that its CPU wheel lacks.
GPU_ONLY = """
struct CUstream_st;
namespace paddle { struct Tensor { CUstream_st* stream() const; }; }
CUstream_st* paddle::Tensor::stream() const { return nullptr; }
"""

# In a process of its own, as Paddle takes one op library only.
USE_LIBRARY = """
import ctypes, pathlib, sys
import numpy as np
from paddle_infer.ops import host, library, selection

library._FOLDER = pathlib.Path(sys.argv[1])
ctypes.CDLL(sys.argv[2])
weights = selection.select_backend("cpu").new_weights("float32")
weights.store_matrix("matrix", 0, np.full((32, 32), 3, np.float32))
assert set(host.as_array(weights.tensors["matrix"]).view(np.float32).flat) == {3}
library.load_library().paddle_infer_cuda_problem.restype = ctypes.c_char_p
print(library.load_library().paddle_infer_cuda_problem(0).decode())
"""


@pytest.fixture(autouse=True)
def toolkit(monkeypatch):
    monkeypatch.delenv("PADDLE_INFER_CUDA_ARCHS", raising=False)
    if not gpu_count():
        monkeypatch.setenv("PADDLE_INFER_CUDA_ARCHS", "80,90")
    try:
        return build.Toolkit()
    except build.BuildError as error:
        pytest.skip(str(error))


@pytest.fixture
def install(tmp_path):
    """Runs setup.py beside a paddlepaddle-gpu made of the CPU wheel, and returns what the library says of GPU 0."""
    if paddle.is_compiled_with_cuda():
        pytest.skip("the real paddlepaddle-gpu is installed")
    python, packages = environment_with_gpu_paddle(tmp_path / "venv", paddle.__version__)
    libraries = packages / "paddle" / "libs"
    libraries.mkdir(parents=True)
    (libraries.parent / "include").symlink_to(paddle_folder() / "include")
    for library in (paddle_folder() / "libs").iterdir():
        (libraries / library.name).symlink_to(library)
    stand_in = libraries / "libphi_gpu.so"
    flags = ["-xc++", "-", "-shared", "-fPIC", f"-Wl,-soname,{stand_in.name}", "-o", stand_in]
    subprocess.run([*build.default_compiler(), *flags], input=GPU_ONLY, text=True, check=True)

    def run():
        command = [python, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
        subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": sysconfig.get_path("platlib")}, check=True)
        outcome = run_python("-c", USE_LIBRARY, tmp_path / "paddle_infer" / "ops", stand_in, CUDA_VISIBLE_DEVICES="")
        assert outcome.code == 0, outcome.err
        return outcome.out

    return run


def test_the_check_program_passes_on_a_gpu_and_says_if_there_is_none():
    program = build_program()
    result = subprocess.run([program], env={"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and "no usable CUDA GPU" in result.stderr
    if gpu_count():
        subprocess.run([program, "--checks"], env=environment(), check=True)


def test_no_kernel_spills_registers(toolkit):
    objects = build.compile_units(build.default_compiler(), toolkit.units(build.CUDA_KERNELS), BUILD / "objects")
    report = "".join(each.with_suffix(".log").read_text() for each in objects)
    functions = re.findall(
        r"Function properties for (\S+)\n.*, (\d+) bytes spill stores, (\d+) bytes spill loads", report
    )
    for kernel in ("WeightOnlyKernel", "PrefillKernel", "DecodeKernel", "StoreHeads"):
        assert any(kernel in name for name, _, _ in functions)
    assert set(re.findall(r"for 'sm_(\d+)'", report)) == set(map(str, toolkit.architectures()))
    assert [name for name, *spilled in functions if spilled != ["0", "0"]] == []


def test_the_cuda_ops_build_and_load(install):
    assert install().startswith("The CUDA kernels were built with CUDA")


def test_if_the_cuda_ops_do_not_build_the_cpu_ops_stay_and_say_why(install, monkeypatch):
    monkeypatch.setenv("PADDLE_INFER_CUDA_ARCHS", '"75"')
    problem = install()
    assert "were not built" in problem and """PADDLE_INFER_CUDA_ARCHS is '"75"'""" in problem


@pytest.mark.parametrize("setting", ["90 86", "8.6;9.0", "sm_86, sm_90,86"])
def test_the_architectures_can_be_chosen(toolkit, monkeypatch, setting):
    monkeypatch.setenv("PADDLE_INFER_CUDA_ARCHS", setting)
    [unit] = toolkit.units(build.CUDA_KERNELS[:1])
    assert {"-arch=compute_86", "-code=sm_86,sm_90,compute_86"} <= set(unit.flags)
