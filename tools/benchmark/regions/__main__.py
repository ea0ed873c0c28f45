"""The command line."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from ..measuring import Repeats, Threads, publish
from ..race import Entrant, race
from ..storage import scratch_folder
from .profile import measure_profiles
from .table import render
from .waiting import measure_waiting
from .workloads import READERS, REGIONS, SMALL


class Work(str, Enum):
    PREPARE = "prepare"
    SMALL = "small"
    LARGE = "large"
    WAITING = "waiting"


def main(
    work: Work,
    repeats: Repeats = 3,
    threads: Threads = 2,
    skip: Annotated[list[str] | None, typer.Option(help="Leave out the rows whose label has these words.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Profile our engine on the region, with perf.")] = False,
    regions: Annotated[int, typer.Option(min=1, help="For `waiting`: stop when so many have passed the tower.")] = 4,
    output: Annotated[Path, typer.Option(help="Folder for the table.")] = Path("build/benchmark"),
) -> None:
    """Measure PaddleOCR-VL with random weights: a region against other engines, or the server's memory."""
    entrants = [
        Entrant(precision, each)
        for precision, group in READERS.items()
        for each in group
        if not any(words in each.label for words in skip or ())
    ]
    with scratch_folder() as scratch:
        if work is Work.PREPARE:
            for entrant in entrants:
                entrant.contender.prepare(SMALL, Path(scratch))
            return
        ours = [each.contender for each in entrants if each.contender.engine.is_ours]
        if work is Work.WAITING:
            report = measure_waiting(ours, threads, regions)
        elif profile:
            report = measure_profiles(ours, REGIONS[work.value], threads)
        else:
            race(REGIONS[work.value], entrants, threads, repeats, Path(scratch))
            report = render(REGIONS[work.value], entrants)
    publish(output / f"regions-{work.value}{'-profile' * profile}.md", f"Threads: {threads}. {report}")


if __name__ == "__main__":
    typer.run(main)
