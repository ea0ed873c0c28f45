"""Results as Markdown."""

from .measuring import markdown_table
from .results import Comparison, Machine, Results, Row
from .workloads import WORKLOADS

LEGEND = (
    "A speed is the median in tokens/s, then its ratio to the best peer and its share of the limit. Peak "
    "memory is resident memory, loading included. KL is the mean divergence from Transformers in float32."
)


def render_table(results: Results) -> str:
    sections = [f"{_describe_machine(results.machine)} Repeats: {results.repeats}.", LEGEND]
    sections += [_comparison_section(comparison, results.repeats) for comparison in results.comparisons]
    versions = {
        row.engine: row.details["version"]
        for comparison in results.comparisons
        for row in comparison.rows
        if row.details and not row.is_ours
    }
    if versions:
        sections.append(f"Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}.")
    return "\n\n".join(sections)


def _describe_machine(machine: Machine) -> str:
    peaks = {"float32": machine.float32, "bfloat16": machine.bfloat16, "int8": machine.int8}
    arithmetic = ", ".join(f"{peak / 1e9:.0f} GOP/s in {name}" for name, peak in peaks.items() if peak)
    reads = f"{machine.bandwidth / 1e9:.1f} GB/s of reads"
    return f"{machine.processor}. Threads: {machine.threads}. Measured peaks: {reads}, {arithmetic}."


def _comparison_section(comparison: Comparison, repeats: int) -> str:
    rows = comparison.rows
    columns = {"Engine": [f"**{row.label}**" if row.is_ours else row.label for row in rows]}
    for workload in comparison.limits:
        columns[workload] = [_speed_cell(comparison, row, workload, repeats) for row in rows]
    columns["Peak memory"] = [f"{row.peak_memory / 1e6:,.0f} MB" if row.peak_memory else "" for row in rows]
    columns["KL"] = ["" if row.kl is None else f"{row.kl:.4f}" for row in rows]
    columns["Perplexity"] = ["" if row.perplexity is None else f"{row.perplexity:.2f}" for row in rows]
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}

    lines = [list(cells) for cells in zip(*columns.values(), strict=True)]
    if comparison.limits:
        limits = {workload: _tokens_per_second(limit) for workload, limit in comparison.limits.items()}
        lines.append(["Limit, computed", *(limits.get(heading, "") for heading in list(columns)[1:])])
    table = markdown_table(list(columns), lines)

    notes = [f"- {row.label} was not run: {row.unsupported}." for row in rows if row.unsupported]
    notes += [f"- {row.label} failed with `{row.error}`" for row in rows if row.error]
    if "†" in table:
        notes.append("- † From fewer repeats: a slow peer is not timed again once it is far behind the best.")
    heading = f"### {comparison.model}, {comparison.precision}"
    return "\n".join([heading, "", table, "", *notes]).rstrip()


def _speed_cell(comparison: Comparison, row: Row, workload: str, repeats: int) -> str:
    speed = row.speed(workload)
    if speed is None:
        return ""
    best_peer = comparison.best_peer_speed(workload)
    ratio = f"{speed / best_peer:.2f}x, " if best_peer else ""
    mark = "†" if len(row.samples[workload]) < repeats * WORKLOADS[workload].turns else ""
    return f"{_tokens_per_second(speed)}{mark} ({ratio}{speed / comparison.limits[workload]:.0%})"


def _tokens_per_second(speed: float) -> str:
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.1f}"
