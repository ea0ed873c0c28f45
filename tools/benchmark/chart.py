"""Results as a grid of bar charts: a row for each model and precision class, a column for each workload."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .limits import limits_of
from .measuring import format_speed
from .results import Comparison, Results, Row
from .workloads import WORKLOADS

OUR_COLOUR, BASELINE_COLOUR, PEER_COLOUR, LIMIT_COLOUR = "#1f62c4", "#8fb4ea", "#aab2bd", "#b4472f"
STYLE = {
    "font.size": 9,
    "svg.fonttype": "none",  # text stays text: small, and searchable
    "svg.hashsalt": "benchmark",  # the same results give the same file
}


def draw_chart(results: Results, path: Path) -> None:
    """Writes the format that the path's suffix names; nothing, if no engine was timed."""
    timed = [each for each in results.comparisons if _timed_rows(each)]
    if not timed or not results.machine:
        path.unlink(missing_ok=True)
        return
    workloads = [name for name in WORKLOADS if any(name in each.workloads for each in timed)]
    heights = [len(_timed_rows(each)) for each in timed]
    with matplotlib.rc_context(STYLE):
        size = (3 + 2.7 * len(workloads), 0.5 + 0.2 * sum(heights) + 0.4 * len(timed))
        figure = Figure(figsize=size, layout="constrained")
        figure.suptitle(f"Tokens/s, threads: {results.machine.threads}\n{results.machine.processor}")
        grid = figure.subplots(len(timed), len(workloads), squeeze=False, height_ratios=heights)
        for comparison, panels in zip(timed, grid, strict=True):
            limits = limits_of(comparison, results.machine)
            for workload, panel in zip(workloads, panels, strict=True):
                panel.set_axis_off()
                if workload in limits:
                    _draw_panel(
                        panel, comparison, workload, limits[workload], with_names=workload == next(iter(limits))
                    )
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _timed_rows(comparison: Comparison) -> list[Row]:
    return [row for row in comparison.rows if row.timings]


def _colour(row: Row) -> str:
    return OUR_COLOUR if row.is_ours else BASELINE_COLOUR if row.is_baseline else PEER_COLOUR


def _draw_panel(panel: Axes, comparison: Comparison, workload: str, limit: float, with_names: bool) -> None:
    rows = _timed_rows(comparison)
    speeds = [row.speed(workload) or 0 for row in rows]
    best_peer = comparison.best_peer_speed(workload)
    panel.barh(range(len(rows)), speeds, color=[_colour(row) for row in rows])
    panel.axvline(limit, color=LIMIT_COLOUR, linestyle=":", linewidth=1, zorder=0)
    for position, (row, speed) in enumerate(zip(rows, speeds, strict=True)):
        label = format_speed(speed) if speed else "failed" if row.error else "not run"
        if speed and row.is_ours and best_peer:
            label += f" ({speed / best_peer:.2f}x)"
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}  # hides the limit's line
        panel.text(speed + limit * 0.02, position, label, va="center", fontsize=8, bbox=backing)
        if with_names:
            panel.text(-limit * 0.02, position, row.label, ha="right", va="center")
    panel.set(xlim=(0, max(limit * 1.05, max(speeds) * 1.45)), ylim=(len(rows) - 0.4, -0.6))
    model = f"{comparison.model} {comparison.precision} " if with_names else ""
    panel.set_title(model + workload, loc="left", fontsize=9, fontweight="bold")
    panel.set_title(f"limit {limit:,.0f}", loc="right", fontsize=8, color=LIMIT_COLOUR)
