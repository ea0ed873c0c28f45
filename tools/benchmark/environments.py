"""The Python environment of each engine. The peers' requirements conflict, so each has its own."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .storage import CACHE, REPOSITORY

TORCH = "torch==2.13.0"
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


class EngineError(Exception):
    """An engine could not be installed, converted for or run. The report lists the message."""


def describe_failure(status: int | None, output: str) -> str:
    lines = output.strip().splitlines()
    return f"exit status {status}: {lines[-1][:300] if lines else 'no output'}"


def run_checked(
    command: Sequence[str | Path], variables: Mapping[str, str] | None = None, folder: Path = REPOSITORY
) -> str:
    """Runs a command and returns its stdout. Its other output is shown only if it fails."""
    finished = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, **NO_TELEMETRY, **(variables or {})},
        capture_output=True,
        text=True,
        check=False,
    )
    if finished.returncode:
        print(finished.stderr[-3000:], file=sys.stderr)
        raise EngineError(describe_failure(finished.returncode, finished.stderr))
    return finished.stdout


@dataclass(frozen=True)
class Environment:
    """A virtual environment in the cache or, without a name, the one that runs the benchmark."""

    name: str | None = None
    packages: tuple[str, ...] = ()
    unwanted: tuple[str, ...] = ()  # dependencies to remove after installing
    build_variables: Mapping[str, str] = field(default_factory=dict)

    @property
    def python(self) -> Path:
        return CACHE / self.name / "bin" / "python" if self.name else Path(sys.executable)

    def install(self) -> None:
        if self.name is None:
            return
        stamp = CACHE / self.name / "installed.txt"
        recipe = f"{self.packages} without {self.unwanted}"
        if stamp.exists() and stamp.read_text() == recipe:
            return
        print(f"Installing {self.name}; this can take several minutes", file=sys.stderr)
        if not self.python.exists():
            run_checked([sys.executable, "-m", "venv", CACHE / self.name])
        run_checked([self.python, "-m", "pip", "install", *self.packages], self.build_variables)
        if self.unwanted:
            run_checked([self.python, "-m", "pip", "uninstall", "--yes", *self.unwanted])
        stamp.write_text(recipe)

    def convert(self, converter: str, *arguments: str | Path) -> None:
        run_checked([self.python, "-m", f"{__package__}.converters.{converter}", *arguments])


CURRENT = Environment()
CTRANSLATE2 = Environment("ctranslate2", (TORCH, "ctranslate2", "transformers"))
# Without its telemetry package, OpenVINO falls back on a stub that sends nothing.
OPENVINO = Environment(
    "openvino",
    (TORCH, "openvino-genai", "optimum-intel", "nncf"),
    unwanted=("openvino-telemetry", "torchvision"),
)
ONNX_RUNTIME = Environment("onnxruntime", (TORCH, "optimum-onnx[onnxruntime]"))
# Compiled here, because prebuilt copies may leave out this processor's instructions.
LLAMACPP = Environment(
    "llamacpp",
    ("gguf", "safetensors", "ml_dtypes", "pillow", "llama-cpp-python"),
    build_variables={
        "CMAKE_ARGS": "-DGGML_NATIVE=ON",
        "SKBUILD_CMAKE_DEFINE": f"CMAKE_PROJECT_llama.cpp_INCLUDE={Path(__file__).with_name('llamacpp.cmake')}",
    },
)
