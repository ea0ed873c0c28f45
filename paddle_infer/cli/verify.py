"""`paddle-infer verify`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from paddle_infer.cli.flag_groups import with_flag_groups
from paddle_infer.cli.flags import MODEL_FLAGS
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.engine.startup import import_paddle_quietly
from paddle_infer.errors import RequestError
from paddle_infer.validation import check_choice, check_integer

_CHECK_FAILED = 1
_SKIPPABLE = ("backends", "export", "quality")


@with_flag_groups
def verify(
    factory: Annotated[EngineFactory, MODEL_FLAGS],
    export: Annotated[Path | None, typer.Option(help="Check this export of --model, rather than a new one.")] = None,
    text: Annotated[Path | None, typer.Option(help="Measure on this file, rather than the built-in prose.")] = None,
    tokens: Annotated[int, typer.Option(help="The most tokens of the text to measure on.")] = 1000,
    skip: Annotated[
        list[str] | None, typer.Option(help="Leave out this check: backends, export or quality. May be repeated.")
    ] = None,
) -> None:
    """Check a model's tensors, backends and export, and measure what quantising costs."""
    chosen = factory.options
    if chosen.tensor_parallel not in (None, 1):
        raise RequestError(
            "verify looks inside a model in one process, so it cannot take --tensor-parallel. Leave it out."
        )
    check_integer("--tokens", tokens, 2)
    for check in skip or ():
        check_choice("--skip", check, _SKIPPABLE)
    if export and "export" in (skip or ()):
        raise RequestError("--export names a folder to check, but --skip export leaves that out. Drop one of them.")
    # A shell leaves the ~ in --export=~/folder as it is.
    export, text = (path and Path(os.path.expanduser(path)) for path in (export, text))
    import_paddle_quietly()
    from paddle_infer.verification.plan import Options, Verification

    options = Options(factory.model, chosen, export, text, tokens, skip or ())
    failed, skipped = [], []
    for finding in Verification(options, lambda work: print(f"{work}...", file=sys.stderr)).findings():
        lines = [f"{finding.check:<10}{finding.status:<10}{finding.summary}", *finding.details]
        print(*lines, sep="\n" + " " * 20, flush=True)
        failed += [finding.check] * (finding.status == "FAILED")
        skipped += [finding.check] * (finding.status == "skipped")
    verdict = f"Failed: {', '.join(failed)}." if failed else "No check failed."
    print(verdict + (f" Skipped: {', '.join(skipped)}." if skipped else ""))
    if failed:
        raise typer.Exit(_CHECK_FAILED)
