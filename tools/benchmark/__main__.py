"""The command line: chooses what to measure, then writes the report."""

import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated

import typer

from .chart import draw_chart
from .comparison import Settings, compare
from .contenders import CONTENDERS, ENGINES, REFERENCE, Contender
from .environments import EngineError
from .machine import measure_machine
from .measuring import Repeats, Threads, publish
from .models import MODELS, PRECISIONS, Model
from .quality import QualityJudge
from .results import Comparison, Results
from .storage import scratch_folder
from .table import render_table
from .workloads import WORKLOADS

QUALITY = "quality"
MEASUREMENTS = (*WORKLOADS, QUALITY)

Plan = dict[Model, dict[str, list[Contender]]]  # model -> precision class -> contenders

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    models: Annotated[str, typer.Option(help=f"Any of {', '.join(MODELS)}.")] = "all",
    precisions: Annotated[str, typer.Option(help=f"Any of {', '.join(PRECISIONS)}.")] = "all",
    engines: Annotated[str, typer.Option(help=f"Any of {', '.join(ENGINES)}.")] = "all",
    workloads: Annotated[str, typer.Option(help=f"Any of {', '.join(MEASUREMENTS)}.")] = "all",
    repeats: Repeats = 3,
    threads: Threads = 2,
    output: Annotated[Path, typer.Option(help="Folder for the report.")] = Path("build/benchmark"),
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
        _report(Results.load(results_file), output)
        return

    measurements = _choose("--workloads", workloads, MEASUREMENTS)
    plan = _plan(
        [MODELS[name] for name in _choose("--models", models, MODELS)],
        _choose("--precisions", precisions, PRECISIONS),
        _choose("--engines", engines, ENGINES),
        measurements,
    )
    if not plan:
        raise typer.BadParameter("these models, precisions, engines and workloads leave nothing to measure")
    if prepare_only:
        _prepare_peers(plan)
        return

    output.mkdir(parents=True, exist_ok=True)
    timed = [WORKLOADS[name] for name in measurements if name != QUALITY]
    settings = Settings(measure_machine(threads), timed, repeats, repeat_slow_peers)
    results = Results(settings.machine, repeats)
    for comparison in _run(plan, settings, with_quality=QUALITY in measurements):
        results.comparisons.append(comparison)
        results.save(results_file)  # an interrupted run keeps what it finished
    _report(results, output)
    if any(row.error for comparison in results.comparisons for row in comparison.rows):
        raise typer.Exit(1)


def _choose(flag: str, value: str, known: Collection[str]) -> list[str]:
    chosen = set(known) if value == "all" else {name.strip() for name in value.split(",")}
    if unknown := sorted(chosen.difference(known)):
        raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}", param_hint=flag)
    return [name for name in known if name in chosen]


def _plan(models: list[Model], precisions: list[str], engines: list[str], measurements: list[str]) -> Plan:
    plan: Plan = {}
    for model in models:
        if not set(measurements) & set(model.workloads) and not (model.is_trained and QUALITY in measurements):
            continue
        for precision in precisions:
            contenders = [each for each in CONTENDERS[precision] if each.engine.name in engines]
            if not model.workloads:  # there only to check our own quantisation
                contenders = [each for each in contenders if each.engine.is_ours or each is REFERENCE]
            if contenders and precision in model.precisions:
                plan.setdefault(model, {})[precision] = contenders
    return plan


def _prepare_peers(plan: Plan) -> None:
    with scratch_folder() as scratch:
        for model, classes in plan.items():
            for contender in (each for contenders in classes.values() for each in contenders):
                if not contender.engine.is_ours and model.name not in contender.engine.unsupported:
                    print(f"{model.name}: preparing {contender.label}", file=sys.stderr)
                    contender.prepare(model, Path(scratch))


def _run(plan: Plan, settings: Settings, with_quality: bool) -> Iterator[Comparison]:
    """One model and class at a time: all of its contenders are in memory together."""
    for model, classes in plan.items():
        with scratch_folder() as scratch:
            judged = with_quality and model.is_trained
            judge = QualityJudge(model, settings.machine.threads, Path(scratch)) if judged else None
            for precision, contenders in classes.items():
                yield compare(model, precision, contenders, settings, judge)


def _report(results: Results, output: Path) -> None:
    publish(output / "results.md", render_table(results))
    draw_chart(results, output / "results.svg")


if __name__ == "__main__":
    try:
        app(prog_name="python -m tools.benchmark")
    except EngineError as error:
        print(f"The benchmark could not be set up: {error}", file=sys.stderr)
        sys.exit(2)
