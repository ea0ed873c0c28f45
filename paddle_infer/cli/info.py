"""`paddle-infer info`."""

from typing import Annotated

import typer

from paddle_infer.cli.options import ModelFlags
from paddle_infer.engine.startup import import_paddle_quietly
from paddle_infer.machine import checked_threads, threads_of_a_rank
from paddle_infer.specs import checked_format
from paddle_infer.version import __version__


def info(
    model: Annotated[str | None, typer.Option(help="Also load this model, and describe it.")] = None,
    weights: Annotated[str, typer.Option(help="As for `generate`.")] = "auto",
    backend: Annotated[str, typer.Option(help="As for `generate`.")] = "auto",
    threads: Annotated[int | None, typer.Option(min=1, help="As for `generate`.")] = None,
    device: Annotated[str, typer.Option(help="As for `generate`.")] = "auto",
    tensor_parallel: Annotated[int | None, typer.Option(min=1, help="As for `generate`.")] = None,
) -> None:
    """Show the backend, the device, the instruction set and the threads that would be used."""
    checked_format(weights)
    import_paddle_quietly()
    import paddle

    from paddle_infer.ops import gpu
    from paddle_infer.ops.library import build_failure, load_library
    from paddle_infer.ops.selection import select_backend

    loaded = ModelFlags(model, weights, backend, threads, device, tensor_parallel).load().info if model else None
    selected = select_backend(loaded.backend if loaded else backend, device)
    facts: dict[str, object] = {
        "paddle-infer": __version__,
        "paddle": paddle.__version__,
        "backend": selected.name,
        "device": gpu.describe(selected.place),
    }
    if not gpu.is_gpu(selected.place):
        facts["instruction set"] = selected.instruction_set or "chosen by Paddle"
    if selected.instruction_set:
        facts["supported sets"] = load_library().paddle_infer_supported_instruction_sets().decode()
    if failure := build_failure():
        facts["build failed"] = failure
    facts["threads"] = threads = checked_threads(threads)
    if (ranks := loaded.tensor_parallel if loaded else tensor_parallel or 1) > 1:
        facts["threads"] = f"{threads_of_a_rank(threads, ranks)} in each rank"
        facts["ranks"] = ranks
    if loaded:
        facts["model"] = f"{loaded.family}, {'exported' if loaded.exported else 'checkpoint'}"
        facts["weights"] = f"{loaded.weights}, {loaded.weight_bytes / 1e6:.0f} MB"
        facts["context"] = f"{loaded.context_length} tokens"
    for name, value in facts.items():
        print(f"{name + ':':<17}{value}")
