"""The backend `cuda` from Python down, on emulated kernels. One process cannot hold two op libraries."""

import subprocess
import sys
from pathlib import Path


def test_the_backend_on_an_emulated_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    files = sorted((Path(__file__).parent / "end_to_end").glob("check_*.py"))
    assert files
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", *files]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
