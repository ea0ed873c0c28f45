"""The flags that name where a job's results go."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

STDOUT = Path("/dev/stdout")


def output_option(help: str) -> Any:
    return Option(parser=_output_path, metavar="FILE", help=f"{help} - is stdout.")


def _output_path(text: str) -> Path:
    """It sees the text, as a Path cannot tell - from ./-."""
    return STDOUT if text == "-" else Path(text)


OutputFlag = Annotated[Path | None, output_option("Write JSON Lines to this file. A killed run resumes.")]
TableFlag = Annotated[
    Path | None,
    output_option("Write the input's columns and the results to this .csv or .tsv file. A killed run resumes."),
]
