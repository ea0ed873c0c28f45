"""The command line: chooses what to measure, adds it to the stored results, then writes the report."""

import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from .chart import draw_chart
from .checkouts import find_checkout
from .comparison import Settings, score_quality, time_speeds
from .contenders import CONTENDERS, ENGINES
from .environments import EngineError
from .machine import measure_machine
from .measuring import AGAINST, Repeats, Threads, publish
from .models import MODELS, PRECISIONS
from .plan import MEASUREMENTS, Cell, Selection, Skip
from .results import Comparison, Results, ResultsError
from .storage import scratch_folder
from .table import render_table

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    models: Annotated[str, typer.Option(help=f"Any of {', '.join(MODELS)}.")] = "all",
    precisions: Annotated[str, typer.Option(help=f"Any of {', '.join(PRECISIONS)}.")] = "all",
    engines: Annotated[str, typer.Option(help=f"Any of {', '.join(ENGINES)}.")] = "all",
    workloads: Annotated[str, typer.Option(help=f"Any of {', '.join(MEASUREMENTS)}.")] = "all",
    skip: Annotated[
        str, typer.Option(help="Rows to leave out, by words of their label: 'f32 hint', or 'CTranslate2:batch'.")
    ] = "",
    against: Annotated[str | None, AGAINST] = None,
    calibrated: Annotated[
        Path | None, typer.Option(help="Folder that keeps the calibrated exports for later runs.")
    ] = None,
    repeats: Repeats = 3,
    threads: Threads = 2,
    output: Annotated[
        Path, typer.Option(help="Folder for the report. A run adds to the results that are there.")
    ] = Path("build/benchmark"),
    repeat_slow_peers: Annotated[
        bool, typer.Option("--repeat-slow-peers", help="Give every repeat even to peers far behind the best.")
    ] = False,
    prepare_only: Annotated[
        bool, typer.Option("--prepare-only", help="Install the peers and convert the models, then stop.")
    ] = False,
    report_only: Annotated[
        bool, typer.Option("--report-only", help="Redraw the table and chart from the output's results.json.")
    ] = False,
) -> None:
    """Time paddle-infer (dynamic and exported) against other CPU engines. Separate choices with commas."""
    results_file = output / "results.json"
    if report_only:
        if not results_file.exists():
            raise typer.BadParameter(f"{results_file} does not exist", param_hint="--output")
        _report(results_file)
        return

    selection = Selection(
        [MODELS[name] for name in _choose("--models", models, MODELS)],
        _choose("--precisions", precisions, PRECISIONS),
        _choose("--engines", engines, ENGINES),
        _choose("--workloads", workloads, MEASUREMENTS),
        _skips(skip),
        find_checkout(against) if against else None,
    )
    if not (cells := list(selection.cells())):
        raise typer.BadParameter("these models, precisions, engines and workloads leave nothing to measure")
    if prepare_only:
        _prepare_peers(cells)
        return

    output.mkdir(parents=True, exist_ok=True)
    machine = measure_machine(threads) if any(cell.is_timed for cell in cells) else None
    with Results.editing(results_file) as results:
        if machine:
            results.add_probe(machine)
    has_failed = False
    for cell in cells:
        with scratch_folder() as scratch:
            exports = Path(scratch)
            settings = Settings(threads, repeats, repeat_slow_peers, exports, (calibrated or exports).resolve())
            for comparison in _measure(cell, settings):
                has_failed |= any(row.error for row in comparison.rows)
                with Results.editing(results_file) as results:  # an interrupted run keeps what it finished
                    results.add(comparison)
    _report(results_file)
    if has_failed:
        raise typer.Exit(1)


def _choose(flag: str, value: str, known: Collection[str]) -> list[str]:
    chosen = set(known) if value == "all" else {name.strip() for name in value.split(",")}
    if unknown := sorted(chosen.difference(known)):
        raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}", param_hint=flag)
    return [name for name in known if name in chosen]


def _skips(value: str) -> list[Skip]:
    try:
        return [Skip.parse(text) for text in value.split(",") if text]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--skip") from None


def _prepare_peers(cells: Sequence[Cell]) -> None:
    with scratch_folder() as scratch:
        for cell in cells:
            for contender, _ in cell.entries:
                if not contender.engine.is_ours and cell.model.name not in contender.engine.unsupported:
                    print(f"{cell.model.name}: preparing {contender.label}", file=sys.stderr)
                    contender.prepare(cell.model, Path(scratch))


def _measure(cell: Cell, settings: Settings) -> Iterator[Comparison]:
    if cell.is_timed:
        yield time_speeds(cell, settings)
    yield from score_quality(cell, settings)


def _report(results_file: Path) -> None:
    results = Results.load(results_file)
    # The report's order does not depend on that of the runs.
    results.comparisons.sort(key=lambda each: (list(MODELS).index(each.model), PRECISIONS.index(each.precision)))
    for comparison in results.comparisons:
        places = {each.label: place for place, each in enumerate(CONTENDERS[comparison.precision])}
        comparison.rows.sort(key=lambda row: (row.is_peer, places.get(row.label, len(places))))
    publish(results_file.with_suffix(".md"), render_table(results))
    draw_chart(results, results_file.with_suffix(".svg"))


if __name__ == "__main__":
    try:
        app(prog_name="python -m tools.benchmark")
    except (EngineError, ResultsError) as error:
        print(f"The benchmark could not be set up: {error}", file=sys.stderr)
        sys.exit(2)
