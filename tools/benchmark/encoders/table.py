"""The table of a workload's entrants."""

from collections.abc import Sequence

from ..measuring import format_speed, markdown_table, yes_or_no
from ..race import Entrant, fastest_rival, peer_versions
from .workloads import Workload

TARGET = 1.3


def render(workload: Workload, entrants: Sequence[Entrant]) -> str:
    headings = ("Engine", workload.unit, "Range", "To the fastest peer", f"At least {TARGET}")
    rows = []
    for entrant in entrants:
        is_ours, label = entrant.contender.engine.is_ours, entrant.contender.label
        ratio = entrant.speed / fastest_rival(entrant, entrants).speed
        extremes = min(entrant.speeds), max(entrant.speeds)
        rows.append(
            [
                f"**{label}**" if is_ours else label,
                format_speed(entrant.speed),
                " to ".join(map(format_speed, extremes)) if len(entrant.speeds) > 1 else "One run",
                f"{ratio:.2f}",
                yes_or_no(ratio >= TARGET) if is_ours else "",
                *workload.quality_cells(entrant.outputs, entrants[0].outputs),
                f"{entrant.peak_memory / 1e6:,.0f}",
            ]
        )
    table = markdown_table((*headings, *workload.quality_headings, "Peak memory (MB)"), rows, text_columns=(0, 4))
    products = [
        f"{each.contender.label}: {each.details['products']}" for each in entrants if "products" in each.details
    ]
    notes = f"Arithmetic, as each reports it: {'; '.join(products)}. Versions: {peer_versions(entrants)}."
    return "\n\n".join([workload.describe(), table, notes])
