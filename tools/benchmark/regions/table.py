"""The table of a region's entrants."""

from collections.abc import Sequence

from ..contenders import LLAMACPP, TRANSFORMERS, Engine
from ..measuring import markdown_table
from ..race import Entrant, fastest_rival, peer_versions, shared_start
from .workloads import Region

TARGETS = {"16-bit": 2, "int8": 3}  # the least speed, over that of the faster Transformers
HEADINGS = ("Engine", "Seconds", "Range", "To Transformers", "To llama.cpp", "Same tokens", "Peak memory (MB)")


def ratio_cell(entrant: Entrant, entrants: Sequence[Entrant], peer: Engine, target: float) -> str:
    """To that peer's fastest row of the same precision or a wider one. Empty for a peer, or if there is no such row."""
    rows = [each for each in entrants if each.contender.engine.name == peer.name or each is entrant]
    if not entrant.contender.engine.is_ours or rows[0] is entrant:
        return ""
    ratio = entrant.speed / fastest_rival(entrant, rows).speed
    return f"{ratio:.2f} {'✓' if ratio >= target else '✗'}"


def render(region: Region, entrants: Sequence[Entrant]) -> str:
    rows = []
    for entrant in entrants:
        label, speeds = entrant.contender.label, entrant.speeds
        rows.append(
            [
                f"**{label}**" if entrant.contender.engine.is_ours else label,
                f"{1 / entrant.speed:.2f}",
                f"{1 / max(speeds):.2f} to {1 / min(speeds):.2f}" if len(speeds) > 1 else "One run",
                ratio_cell(entrant, entrants, TRANSFORMERS, TARGETS.get(entrant.precision, 1)),
                ratio_cell(entrant, entrants, LLAMACPP, 1),
                str(shared_start(entrant.outputs, entrants[0].outputs)),
                f"{entrant.peak_memory / 1e6:,.0f}",
            ]
        )
    work = (
        f"{region.width:,} x {region.height:,} pixels: {region.patches:,} patches, "
        f"{region.prompt_tokens:,} prompt tokens and {region.new_tokens} new ones."
    )
    return "\n\n".join([work, markdown_table(HEADINGS, rows), f"Versions: {peer_versions(entrants)}."])
