"""The commands, and how their errors reach the user."""

import os
import sys
from collections.abc import Sequence

import typer

from paddle_infer.cli.caption import caption
from paddle_infer.cli.chat import chat
from paddle_infer.cli.export import export
from paddle_infer.cli.generate import generate
from paddle_infer.cli.info import info
from paddle_infer.cli.serve import serve
from paddle_infer.cli.verify import verify
from paddle_infer.errors import PaddleInferError

NOTHING_DONE = 2

app = typer.Typer(
    help="Fast transformer inference on PaddlePaddle.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, caption, chat, serve, export, verify, info):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="paddle-infer")
    except PaddleInferError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(NOTHING_DONE)
    except MemoryError:
        print("error: Out of memory. Try smaller --weights, such as int8, or lower --cache-bytes.", file=sys.stderr)
        sys.exit(NOTHING_DONE)
