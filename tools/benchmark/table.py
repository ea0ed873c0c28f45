"""Results as Markdown."""

from . import targets
from .limits import limits_of
from .measuring import format_speed, markdown_table
from .models import MODELS
from .results import Comparison, Machine, Results, Row

MARKS = {True: " ✓", False: " ✗", None: ""}
LEGEND = (
    "A speed is the median in tokens/s, then its ratio to the fastest peer and its share of the limit. Peak memory is "
    "resident memory, loading included. KL is the mean divergence from Transformers in float32. A bound follows its "
    "figure in brackets. ✓ marks a target that is met, ✗ one that is missed, and † a peer so far behind that it was "
    "not repeated."
)


def render_table(results: Results) -> str:
    sections = [_describe_machine(results.machine), LEGEND] if results.machine else [LEGEND]
    sections += [_comparison_section(comparison, results.machine) for comparison in results.comparisons]
    versions = {
        row.engine: row.details["version"]
        for comparison in results.comparisons
        for row in comparison.rows
        if row.details and row.is_peer
    }
    if versions:
        sections.append(f"Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}.")
    return "\n\n".join(sections)


def _describe_machine(machine: Machine) -> str:
    peaks = {"float32": machine.float32, "bfloat16": machine.bfloat16, "int8": machine.int8, "int4": machine.int4}
    arithmetic = ", ".join(f"{peak / 1e9:.0f} GOP/s in {name}" for name, peak in peaks.items() if peak)
    reads = f"{machine.bandwidth / 1e9:.1f} GB/s of reads"
    return f"{machine.processor}. Threads: {machine.threads}. Measured peaks: {reads}, {arithmetic}."


def _comparison_section(comparison: Comparison, machine: Machine | None) -> str:
    rows = [row for row in comparison.rows if row.timings or row.kl is not None]
    limits = limits_of(comparison, machine)
    columns = {"Engine": [f"**{row.label}**" if row.is_ours else row.label for row in rows]}
    for workload, limit in limits.items():
        columns[workload] = [_speed_cell(comparison, row, workload, limit) for row in rows]
    columns["Peak memory (MB)"] = [_memory_cell(row) for row in rows]
    columns["KL"] = [_kl_cell(comparison.model, row) for row in rows]
    columns["Perplexity"] = ["" if row.perplexity is None else f"{row.perplexity:.2f}" for row in rows]
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}

    lines = [list(cells) for cells in zip(*columns.values(), strict=True)]
    if limits:
        footers = {
            "Limit, computed": {workload: format_speed(limit) for workload, limit in limits.items()},
            "Target": {workload: f"{ratio}x" for workload, ratio in targets.RATIOS[comparison.precision].items()},
        }
        lines += [[name, *(cells.get(each, "") for each in list(columns)[1:])] for name, cells in footers.items()]

    notes = [f"- {row.label} was not run: {row.unsupported}." for row in comparison.rows if row.unsupported]
    notes += [f"- {row.label} failed with `{row.error}`" for row in comparison.rows if row.error]
    table = markdown_table(list(columns), lines) if rows else ""
    return "\n\n".join(
        filter(None, [f"### {MODELS[comparison.model].title}, {comparison.precision}", table, "\n".join(notes)])
    )


def _speed_cell(comparison: Comparison, row: Row, workload: str, limit: float) -> str:
    speed = row.speed(workload)
    if speed is None:
        return ""
    best_peer = comparison.best_peer_speed(workload)
    ratio = f"{speed / best_peer:.2f}x, " if best_peer else ""
    repeats = max(len(each.timings[workload].samples) for each in comparison.rows if workload in each.timings)
    dagger = "†" if len(row.timings[workload].samples) < repeats else ""
    mark = MARKS[targets.is_fast_enough(comparison, row, workload, limit)]
    return f"{format_speed(speed)}{dagger} ({ratio}{speed / limit:.0%}){mark}"


def _memory_cell(row: Row) -> str:
    if bounded := targets.memory_and_bound(row):
        peak, bound = bounded
        return f"{peak / 1e6:,.0f} ({bound / 1e6:,.0f}){MARKS[peak <= bound]}"
    peak = max((timing.peak_memory for timing in row.timings.values()), default=0)
    return f"{peak / 1e6:,.0f}" if peak else ""


def _kl_cell(model: str, row: Row) -> str:
    if row.kl is None:
        return ""
    bound = targets.kl_bound(model, row)
    return f"{row.kl:.4f}" + ("" if bound is None else f" ({bound}){MARKS[row.kl <= bound]}")
