"""The commands, and how their errors reach the user."""

import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from paddle_infer.cli.caption import caption
from paddle_infer.cli.chat import chat
from paddle_infer.cli.classify import classify
from paddle_infer.cli.embed import embed
from paddle_infer.cli.export import export
from paddle_infer.cli.generate import generate
from paddle_infer.cli.info import info
from paddle_infer.cli.notes import NotingCommand
from paddle_infer.cli.rerank import rerank
from paddle_infer.cli.serve import serve
from paddle_infer.cli.standard_streams import checked_stdout, print_last_error
from paddle_infer.cli.verify import verify
from paddle_infer.errors import PaddleInferError
from paddle_infer.jobs.outputs.write_errors import ReaderGoneError
from paddle_infer.version import __version__

NOTHING_DONE = 2
READER_GONE = 141  # What a shell reports for a program that SIGPIPE ended.

app = typer.Typer(
    help="Fast transformer inference on PaddlePaddle.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, classify, caption, embed, rerank, chat, serve, export, verify, info):
    app.command(cls=NotingCommand)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"paddle-infer {__version__}")
        raise typer.Exit


@app.callback()
def _own_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"  # Without a line of our source.
    with reported_errors():
        app(arguments, prog_name="paddle-infer")


@contextmanager
def reported_errors() -> Iterator[None]:
    """Ends the process with one line and an exit code, rather than a traceback."""
    try:
        with checked_stdout():
            yield
    except ReaderGoneError:
        sys.exit(READER_GONE)
    except PaddleInferError as error:
        print_last_error(error)
        sys.exit(NOTHING_DONE)
    except MemoryError:
        print_last_error("Out of memory. Try smaller --weights, such as int8, or lower --cache-bytes.")
        sys.exit(NOTHING_DONE)
