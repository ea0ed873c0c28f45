"""Where the scripts start. Without any flag of PaddleNLP's, they are `generate` and `export`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from paddle_infer.cli.app import app, main, reported_errors
from paddle_infer.cli.export import export
from paddle_infer.cli.paddlenlp.flags import ALWAYS_ON, HONOURED, CommandLine, parse, split
from paddle_infer.cli.paddlenlp.model import (
    MODEL_FLAGS,
    checked_device,
    model_settings,
    note,
    note_what_has_no_effect,
    refuse_overlaps,
)
from paddle_infer.cli.paddlenlp.predict import predict
from paddle_infer.errors import RequestError

_EXPORT_FLAGS = (*MODEL_FLAGS, "--output_path")


def predictor(arguments: Sequence[str]) -> None:
    _start("generate", arguments, [flag for flag in HONOURED if flag != "--output_path"])


def export_model(arguments: Sequence[str]) -> None:
    _start("export", arguments, _EXPORT_FLAGS)


def _start(name: str, arguments: Sequence[str], their_flags: Sequence[str]) -> None:
    line = split(arguments, _our_flags(name))
    if "--help" in line.our_flags:
        with reported_errors():
            print("With any of PaddleNLP's flags, its defaults and files apply, and the options below work too:")
            print(*(f"  {flag:<22}{HONOURED[flag][1]}" for flag in their_flags), sep="\n")
            print(f"  Always on: {', '.join(ALWAYS_ON)}\n")
        main([name, "--help"])
    main(["paddlenlp", "--", name, *arguments] if line.theirs else [name, *arguments])


# A command, so that errors reach the user as they do from the others.
@app.command("paddlenlp", hidden=True)
def _as_paddlenlp(name: str, arguments: list[str]) -> None:
    if os.environ.get("PADDLE_TRAINERS_NUM", "1") != "1":  # Each process would do all the work, into the same file.
        raise RequestError(
            "The scripts start their own ranks. Run them without paddle.distributed.launch, "
            f"and give --tensor-parallel {os.environ['PADDLE_TRAINERS_NUM']}."
        )
    our_flags = _our_flags(name)
    line = split(arguments, our_flags)
    (_export if name == "export" else _predict)(parse(line, our_flags), line)


def _predict(theirs: dict[str, Any], line: CommandLine) -> None:
    context = _command("generate").make_context("predictor.py", line.ours)
    given = {name: value for name, value in context.params.items() if _is_given(context, name)}
    predict(theirs, line.our_flags, given)


def _export(theirs: dict[str, Any], line: CommandLine) -> None:
    for flag in ("--data_file", "--output_file"):
        if flag in theirs:
            raise RequestError(f"{flag} belongs to predictor.py. Give --output_path for the export.")
    if theirs.get("--mode") == "static":
        raise RequestError("--mode static runs an export, but export_model.py reads a checkpoint. Leave it out.")
    refuse_overlaps(theirs, line.our_flags, {"--output_path": "--output"})
    if "--output_path" not in theirs and "--output" not in line.our_flags:
        raise RequestError("There is no place for the export. Give a folder as --output_path.")
    output = [f"--output={theirs['--output_path']}"] if "--output_path" in theirs else []
    values = _command("export").make_context("export_model.py", [*output, *line.ours]).params
    values |= model_settings(theirs, line.our_flags)
    values |= {"output": Path(values["output"]), "device": checked_device(theirs, values["backend"])}
    note_what_has_no_effect(theirs)
    if later := [flag for flag in theirs if flag in HONOURED and flag not in _EXPORT_FLAGS]:
        note(f"{', '.join(later)}: not stored, as an export runs with any value. Give predictor.py the one you want.")
    export(**values)


def _is_given(context: Any, name: str) -> bool:
    return context.get_parameter_source(name).name == "COMMANDLINE"


def _command(name: str) -> Any:
    commands: Any = typer.main.get_command(app)
    return commands.commands[name]


def _our_flags(name: str) -> dict[str, bool]:
    """Each flag of the command, and whether it takes a value. --device, which both have, counts as PaddleNLP's."""
    options = [each for each in _command(name).params if each.param_type_name == "option" and each.name != "device"]
    return {"--help": False} | {flag: not each.is_flag for each in options for flag in each.opts + each.secondary_opts}
