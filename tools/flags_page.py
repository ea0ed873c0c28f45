"""Writes docs/reference/flags.md from the commands' own help texts: `python -m tools.flags_page`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path

import typer
from typer.core import TyperArgument, TyperOption

from paddle_infer.cli.app import app
from paddle_infer.cli.flags import INPUT_FLAGS, SAMPLING_FLAGS, WORKER_FLAGS
from paddle_infer.options import EngineOptions

Parameter = TyperArgument | TyperOption

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "flags.md"
OPENING = """\
<!-- Written by `python -m tools.flags_page`. Edit the help texts in the code, not this page. -->
# Flags

This page lists what `paddle-infer COMMAND --help` prints. [Commands](commands.md) describes their behaviour, and
[the Python API](python.md#loading) and [Decoding](decoding.md) say more about the model and sampling flags."""
PLACEHOLDERS = {"str": "TEXT", "int": "N", "float": "X", "path": "PATH"}


def _engine_options(scope: str) -> list[str]:
    return [each.name for each in fields(EngineOptions) if each.metadata["scope"] == scope]


# Flags that several commands share are listed once, under these headings.
GROUPS = {
    "Input": list(INPUT_FLAGS.flags),
    "Model": _engine_options("model"),
    "Engine": _engine_options("engine"),
    "Image": _engine_options("images"),
    "Sampling": list(SAMPLING_FLAGS.flags),
    "Worker": list(WORKER_FLAGS.flags),
}


def page() -> str:
    return "\n\n".join(_paragraphs()) + "\n"


def _paragraphs() -> Iterator[str]:
    yield OPENING
    root = typer.main.get_command(app)
    context = typer.Context(root)
    if root.params:
        yield "These flags stand in place of a command:"
        yield _table(root.params, context)
    shared: dict[str, list[Parameter]] = {}
    for name, command in root.commands.items():
        if command.hidden:
            continue
        own = {each.name: each for each in command.params}
        groups = [title for title, names in GROUPS.items() if own.keys() >= set(names)]
        for title in groups:
            shared[title] = [own.pop(each) for each in GROUPS[title]]
        yield f"## {name}"
        yield _escaped(command.help)
        yield _table(own.values(), context)
        links = ", ".join(f"[{title.lower()} flags](#{title.lower()}-flags)" for title in groups)
        yield f"It also takes: {links}."
    for title in GROUPS:
        yield f"## {title} flags"
        yield _table(shared[title], context)


def _table(parameters: Iterable[Parameter], context: typer.Context) -> str:
    rows = [f"| `{_spelling(each, context)}` | {_default(each)} | {_escaped(each.help)} |" for each in parameters]
    return "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *rows])


def _spelling(parameter: Parameter, context: typer.Context) -> str:
    if isinstance(parameter, TyperArgument):
        return parameter.metavar or f"{parameter.name.upper()}..."
    usage, _ = parameter.get_help_record(context)
    return re.sub(r"<(?:list\[)?(\w+)\]?>", lambda kind: PLACEHOLDERS[kind[1]], usage).replace("|", r"\|")


def _default(parameter: Parameter) -> str:
    if parameter.required:
        return "Required"
    if isinstance(parameter.default, bool):
        return "On" if parameter.default else "Off"
    return "" if parameter.default is None else f"`{parameter.default}`"


def _escaped(text: str) -> str:
    """Keeps Markdown from reading a help text's signs as its own, outside the text's code spans."""
    pieces = re.split(r"(`[^`]*`)", " ".join(text.split()))
    pieces[::2] = [re.sub(r"([\\<*$])", r"\\\1", each) for each in pieces[::2]]
    return "".join(pieces).replace("|", r"\|")


if __name__ == "__main__":
    PAGE.write_text(page())
