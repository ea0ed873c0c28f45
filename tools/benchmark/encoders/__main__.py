"""The command line."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from ..measuring import Repeats, Threads, publish
from ..race import Entrant, race
from ..storage import scratch_folder
from .table import render
from .workloads import Embeddings, Summaries


class Work(str, Enum):
    SUMMARIES = "summaries"
    EMBEDDINGS = "embeddings"


def main(
    work: Work,
    repeats: Repeats = 3,
    threads: Threads = 2,
    output: Annotated[Path, typer.Option(help="Folder for the table.")] = Path("build/benchmark"),
    prepare_only: Annotated[
        bool, typer.Option("--prepare-only", help="Install the peers and convert the model, then stop.")
    ] = False,
) -> None:
    """Time flan-t5-small's summaries or all-MiniLM-L6-v2's embeddings against other engines, and check the outputs."""
    workload = Summaries() if work is Work.SUMMARIES else Embeddings()
    entrants = [Entrant(precision, each) for precision, group in workload.contenders.items() for each in group]
    with scratch_folder() as scratch:
        if prepare_only:
            for entrant in entrants:
                entrant.contender.prepare(workload, Path(scratch))
            return
        race(workload, entrants, threads, repeats, Path(scratch))
    publish(output / f"{work.value}.md", f"Threads: {threads}. {render(workload, entrants)}")


if __name__ == "__main__":
    typer.run(main)
