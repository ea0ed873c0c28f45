"""The `--table` flag, which every command that runs a job takes."""

from pathlib import Path
from typing import Annotated

from typer import Option

TableFlag = Annotated[
    Path | None,
    Option(help="Write the input's columns and the results to this .csv or .tsv file. A killed run resumes."),
]
