"""`paddle-infer info`."""

from typing import Annotated

import typer

from paddle_infer.cli.flag_groups import with_flag_groups
from paddle_infer.cli.flags import MODEL_OPTION_FLAGS
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.engine.startup import import_paddle_quietly
from paddle_infer.machine import checked_threads, threads_of_a_rank
from paddle_infer.options import EngineOptions
from paddle_infer.version import __version__


@with_flag_groups
def info(
    options: Annotated[EngineOptions, MODEL_OPTION_FLAGS],
    model: Annotated[str | None, typer.Option(help="Also load this model, and describe it.")] = None,
) -> None:
    """Show the backend, the device, the instruction set and the threads that would be used."""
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
