"""Packaging, in the cheap form: no compiler, and this environment's dependencies."""

import json
import os
import shutil
import subprocess
import tarfile
import zipfile
from importlib.metadata import distribution

import pytest

from paddle_infer import Engine
from tests.support.command import ROOT, assert_refused, run_python
from tests.support.gpu_paddle import environment_with_gpu_paddle

# As the installed command would run, where Torch and Transformers are absent.
COMMAND = """
import sys
sys.modules.update(torch=None, transformers=None)
import paddle_infer.cli.app
assert paddle_infer.__file__.startswith(sys.argv[1])
paddle_infer.cli.app.main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """A source archive, and the wheel that was built from it, unpacked into `site`."""
    folder = tmp_path_factory.mktemp("install")
    for name in ("paddle_infer", "custom_ops"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, folder)
    outcome = run_python("-m", "build", "--no-isolation", "--skip-dependency-check", cwd=folder, CXX="/nonexistent")
    assert outcome.code == 0, outcome
    with zipfile.ZipFile(next(folder.glob("dist/*.whl"))) as wheel:
        wheel.extractall(folder / "dist" / "site")
    return folder / "dist"


def installed(dist, cwd, *arguments):
    return run_python("-c", COMMAND, dist, *arguments, cwd=cwd, PYTHONPATH=str(dist / "site"))


def test_the_source_archive_has_every_native_source(dist):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    sources = [path for path in (ROOT / "custom_ops").rglob("*") if path.suffix in (".cc", ".h", ".cu", ".cuh", ".py")]
    assert sources and {os.path.relpath(path, ROOT) for path in sources} <= names


def test_the_wheel_has_the_command_and_needs_no_oracle(dist):
    [metadata] = dist.glob("site/*.dist-info")
    assert sorted(path.name for path in (dist / "site").iterdir()) == ["paddle_infer", metadata.name]
    assert "paddle-infer = paddle_infer.cli.app:main" in (metadata / "entry_points.txt").read_text()
    lines = (metadata / "METADATA").read_text().splitlines()
    required = " ".join(line for line in lines if line.startswith("Requires-Dist") and "extra" not in line)
    assert "paddlepaddle" in required and "torch" not in required and "transformers" not in required


def test_without_a_compiler_it_works_and_says_once_why_it_is_slow(dist, tmp_path):
    outcome = installed(dist, tmp_path, "generate", "The capital of France is", "--max-new-tokens", 2)
    assert (outcome.code, outcome.out) == (0, " Paris.\n"), outcome.err
    warning, note = outcome.err.splitlines()
    assert "slower" in warning and "C++17 compiler" in warning and "cut off" in note


def test_without_a_compiler_a_native_export_is_refused(dist, tiny_folder, tmp_path):
    Engine.from_pretrained(tiny_folder, backend="cpu").export(tmp_path / "export")
    assert_refused(installed(dist, tmp_path, "generate", "Hi", "--model", "export"), "native ops", "portable")


def test_pip_keeps_paddlepaddle_gpu_although_it_hides_it_from_the_build(dist, tmp_path):
    python, _ = environment_with_gpu_paddle(tmp_path / "venv", "3.3.0")
    # All that pip can get, so the build would fail if it asked for Paddle.
    setuptools = distribution("setuptools")
    with zipfile.ZipFile(tmp_path / f"setuptools-{setuptools.version}-py3-none-any.whl", "w") as wheel:
        for file in setuptools.files:
            if file.suffix != ".pyc":
                wheel.write(file.locate(), file)
    options = ["--no-index", "--find-links", tmp_path, "--dry-run", "--no-deps", "--quiet", "--report", "-"]
    outcome = run_python("-m", "pip", "--python", python, "install", *options, dist.parent, PIP_COMPILE="false")
    assert outcome.code == 0, outcome.err
    required = json.loads(outcome.out)["install"][0]["metadata"]["requires_dist"]
    assert [line for line in required if line.startswith("paddlepaddle")] == ["paddlepaddle-gpu==3.3.0"]


@pytest.mark.parametrize(
    ("name", "version"), [("paddlepaddle-gpu", "2.6.2"), ("paddlepaddle-gpu", "3.1.1"), ("paddlepaddle", "3.2.1")]
)
def test_a_paddle_that_is_too_old_is_refused_and_not_replaced(tmp_path, name, version):
    python, _ = environment_with_gpu_paddle(tmp_path, version, name)
    environment = os.environ | {"PYTHONPATH": str(distribution("setuptools").locate_file(""))}
    result = subprocess.run([python, ROOT / "setup.py"], env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 1 and f"3.2.2 or later, and will not replace {name} {version}" in result.stderr


@pytest.mark.parametrize("editable", [False, True])
def test_a_build_that_fails_keeps_the_compiler_s_message(dist, tmp_path, editable):
    compiler = tmp_path / "c++"
    compiler.write_text("#!/bin/sh\necho 'In file included from a.cc:1:'; echo 'a.h:7:1: error: no DDim' >&2; exit 1\n")
    compiler.chmod(0o755)
    source = shutil.copytree(dist.parent, tmp_path / "source", ignore=shutil.ignore_patterns("dist", "build"))
    site = source if editable else tmp_path / "site"
    if editable:
        (source / "paddle_infer" / "ops" / f"libpaddle_infer_ops-{distribution('paddlepaddle').version}.so").touch()
    flags = ["build_ext", "--inplace"] if editable else ["build", "--build-lib", site]
    assert run_python("setup.py", *flags, cwd=source, CXX=str(compiler)).code == 0
    log = site / "paddle_infer" / "ops" / "build.log"
    assert "In file included from a.cc" in log.read_text()
    outcome = run_python("-c", COMMAND, site, "info", cwd=tmp_path, PYTHONPATH=str(site))
    assert outcome.code == 0 and "portable" in outcome.out, outcome
    for text in (outcome.out, outcome.err):
        assert "a.h:7:1: error: no DDim" in text and str(log) in text
