"""`paddle-infer info`."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from paddle_infer.cli.flag_groups import with_flag_groups
from paddle_infer.cli.flags import MODEL_OPTION_FLAGS
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.engine.startup import import_paddle_quietly
from paddle_infer.machine import checked_threads, memory_bytes, threads_of_a_rank
from paddle_infer.options import EngineOptions
from paddle_infer.version import __version__

_PACKAGES = ("numpy", "tokenizers", "safetensors", "huggingface_hub", "jinja2", "llguidance", "pillow", "typer")
_OPTIONAL_PACKAGES = ("fastapi", "uvicorn", "ray", "pypdfium2", "pi-heif")
# By name, as others with the same prefixes hold keys and private addresses, and this is pasted in public.
_VARIABLES = (
    "PADDLE_INFER_ISA",
    "PADDLE_INFER_CUDA_GRAPHS",
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "HF_HUB_OFFLINE",
)


@with_flag_groups
def info(
    options: Annotated[EngineOptions, MODEL_OPTION_FLAGS],
    model: Annotated[str | None, typer.Option(help="Also load this model, and describe it.")] = None,
) -> None:
    """Show what a bug report needs: the versions, the machine, and the backend and threads that would be used."""
    variables = " ".join(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ)  # Paddle sets some.
    import_paddle_quietly()
    import paddle

    from paddle_infer.ops import gpu
    from paddle_infer.ops.library import build_failure, load_library
    from paddle_infer.ops.selection import select_backend

    loaded = EngineFactory(model, options).load().info if model else None
    selected = select_backend(loaded.backend if loaded else options.backend, options.device)
    facts: dict[str, object] = {
        "paddle-infer": __version__,
        "paddle": paddle.__version__,
        "paddle build": f"CUDA {paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "CPU only",
        "python": platform.python_version(),
        "packages": ", ".join(map(_with_version, _PACKAGES)),
        "extras": ", ".join(map(_with_version, _OPTIONAL_PACKAGES)),
        "system": platform.platform(),
        "processor": _processor(),
        "memory": f"{memory_bytes() / 2**30:.1f} GiB",
        "environment": variables or "nothing set",
        "backend": selected.name,
        "device": gpu.describe(selected.place),
    }
    if not gpu.is_gpu(selected.place):
        facts["instruction set"] = selected.instruction_set or "chosen by Paddle"
    if selected.instruction_set:
        facts["supported sets"] = load_library().paddle_infer_supported_instruction_sets().decode()
    if failure := build_failure():
        facts["build failed"] = failure
    facts["threads"] = threads = checked_threads(options.threads)
    if (ranks := loaded.tensor_parallel if loaded else options.tensor_parallel or 1) > 1:
        facts["threads"] = f"{threads_of_a_rank(threads, ranks)} in each rank"
        facts["ranks"] = ranks
    if loaded:
        facts["model"] = f"{loaded.family}, {'exported' if loaded.exported else 'checkpoint'}"
        facts["jobs"] = ", ".join(loaded.jobs)
        if loaded.dimensions:
            facts["dimensions"] = loaded.dimensions
        facts["weights"] = f"{loaded.weights}, {loaded.weight_bytes / 1e6:.0f} MB"
        if loaded.other_formats:
            facts["other formats"] = ", ".join(loaded.other_formats)
        if loaded.quantization:
            facts["quantization"] = loaded.quantization
        if loaded.calibration:
            facts["calibration"] = loaded.calibration
        facts["products"] = loaded.products
        facts["context"] = f"{loaded.context_length} tokens"
    for name, value in facts.items():
        print(f"{name + ':':<17}{value}")


def _with_version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _processor() -> str:
    """On Linux, `platform` knows only the architecture."""
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return named[1]
    return platform.processor() or platform.machine()
