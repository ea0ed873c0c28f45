"""`paddle-infer export`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from paddle_infer.cli.flag_groups import with_flag_groups
from paddle_infer.cli.flags import MODEL_FLAGS
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.engine.startup import import_paddle_quietly
from paddle_infer.errors import ExportError

# It goes unused. The default would take the room on a GPU that checking the export needs.
_CACHE_BYTES = 256 << 20


@contextmanager
def _signals_as_exits() -> Iterator[None]:
    """As exceptions, they let a half-written export be removed. One that is ignored, as under nohup, stays so."""
    previous = {
        number: signal.signal(number, lambda received, _: sys.exit(128 + received))
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@with_flag_groups
def export(
    factory: Annotated[EngineFactory, MODEL_FLAGS],
    output: Annotated[Path, typer.Option(help="The folder to write.")],
    loop: Annotated[
        bool, typer.Option("--loop", help="Add the whole generation loop as one program, which needs no scheduler.")
    ] = False,
    bundle_ops: Annotated[
        bool,
        typer.Option(
            "--bundle-ops",
            help="Add the op library and a script, run.py, so that the folder runs on a machine that has only the "
            "same Paddle release.",
        ),
    ] = False,
) -> None:
    """Write a folder that runs on Paddle Inference."""
    if str(output) == "-":
        raise ExportError("An export is a folder, so it cannot go to stdout. Give --output a folder's name.")
    import_paddle_quietly()
    from paddle_infer.runtime.export.bundle import check_bundle
    from paddle_infer.runtime.export.writing import check_destination, check_loop_ranks

    check_destination(output)  # Before the model is downloaded and loaded.
    if loop:
        check_loop_ranks(factory.options.tensor_parallel or 1)
    if bundle_ops:
        check_bundle(factory.options.backend, factory.options.tensor_parallel or 1)
    engine = factory.with_options(cache_bytes=_CACHE_BYTES).load()
    with _signals_as_exits():
        engine.export(output, loop=loop, bundle_ops=bundle_ops)
    info = engine.info
    details = f"{info.weights} weights, {info.weight_bytes / 1e6:.0f} MB, backend {info.backend}"
    details += f", with the adapter {factory.options.adapter}" if factory.options.adapter else ""
    details += ", calibrated" if info.calibration else ""
    details += ", with the loop program" if loop else ""
    details += ", with the ops and run.py" if bundle_ops else ""
    details += f", {info.tensor_parallel} ranks" if info.tensor_parallel > 1 else ""
    print(f"Exported {factory.model} to {output} ({details}).", file=sys.stderr)
