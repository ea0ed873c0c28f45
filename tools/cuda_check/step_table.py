"""The table of --steps: times, limits, and the ratios that have targets."""

from collections.abc import Iterator

from tools.cuda_check.step_results import Card, Load, Results, Run, Step

MOST_MEMORY_SHARE = 0.05

LEGEND = """\
A ratio is of speeds, so above 1 the first is faster. ! marks a missed target:
  bfloat16 / Torch   1.1 in decoding, and 0.9 in a prefill (1.0 on the 8B)
  on the 8B          against bfloat16, int8 1.5, int4 2 and uint4 1.8 up to 16 rows, and all 1 up to 64 rows
  memory             5% of the card's, for graphs and workspaces together
A limit is the step's least bytes at the speed of a copy, or its least operations at cuBLAS's, whichever takes longer.
The error is the logits' worst against the CPU ops, through two layers, as a share of the largest logit.
The workspace is the most that a step held at once, its own rows included."""


def target(shape: str, weights: str, load: Load) -> float | None:
    """The least speed of bfloat16 against Torch's, or of a quantised format against bfloat16's."""
    if weights == "bfloat16":
        return 1.1 if load.decodes else 1.0 if shape == "8B" else 0.9
    if shape != "8B" or not load.decodes or load.sequences > 64:
        return None
    return {"int8": 1.5, "int4": 2.0, "uint4": 1.8}[weights] if load.sequences <= 16 else 1.0


def limit(card: Card, step: Step) -> float | None:
    return max(step.bytes / card.bandwidth, step.operations / card.rate) if card.bandwidth and card.rate else None


def table(results: Results) -> str:
    card, loads = results.card, results.loads()
    if card is None or not loads:
        return "No step ran."
    titles = [f"{load.sequences} row{'s' * (load.sequences > 1)}" if load.decodes else load.tokens for load in loads]
    rows = [["", "", *(f"{title} " for title in titles), "error", "graphs", "in graphs", "workspace", "memory "]]
    for shape in results.runs:
        rows += [[], *([shape, *row] for row in _rows_of(results, card, shape))]
    pasts = ", ".join(sorted({str(load.past) for load in loads if load.decodes}))
    lines = [f"Milliseconds a step: decoding of so many rows after {pasts} tokens, then prefills of so many tokens."]
    if card.bandwidth and card.rate:
        lines.append(f"A copy moves {card.bandwidth / 1e9:.0f} GB/s, and cuBLAS does {card.rate / 1e12:.0f} TFLOP/s.")
    return "\n".join([*lines, "", *_aligned(rows), "", LEGEND])


def _rows_of(results: Results, card: Card, shape: str) -> Iterator[list[str]]:
    loads, runs = results.loads(), results.runs[shape]
    seconds: dict[str, dict[Load, float | None]] = {}
    for weights, run in runs.items():
        seconds[weights] = {load: step.seconds for load, step in run.steps.items()}
        yield [
            weights,
            *(_milliseconds(seconds[weights].get(load)) for load in loads),
            _error(run),
            *_memory(card, run),
        ]
    if shape in results.torch_seconds:
        seconds["Torch"] = dict(results.torch_seconds[shape])
        yield ["Torch", *(_milliseconds(seconds["Torch"].get(load)) for load in loads)]
    for weights, run in runs.items():
        limits = {load: limit(card, step) for load, step in run.steps.items()}
        yield [f"limit, {weights}", *(_milliseconds(limits.get(load)) for load in loads)]
    for weights in runs:
        rival = "Torch" if weights == "bfloat16" else "bfloat16"
        if rival in seconds:
            ours, theirs = seconds[weights], seconds[rival]
            ratios = [_ratio(ours.get(load), theirs.get(load), target(shape, weights, load)) for load in loads]
            yield [f"{weights} / {rival}", *ratios]


def _marked(figure: str, misses: bool = False) -> str:
    return figure + ("!" if misses else " ")


def _milliseconds(seconds: float | None) -> str:
    return _marked(f"{seconds * 1e3:.2f}" if seconds else "-")


def _ratio(ours: float | None, theirs: float | None, least: float | None) -> str:
    if not ours or not theirs:
        return _marked("-")
    return _marked(f"{theirs / ours:.2f}", least is not None and theirs / ours < least)


def _error(run: Run) -> str:
    errors = [step.error for step in run.steps.values() if step.error is not None]
    return f"{max(errors):.1%}" if len(errors) == len(run.steps) else "NaN"


def _memory(card: Card, run: Run) -> list[str]:
    if not (memory := run.memory):
        return []
    share = (memory.graph_bytes + memory.workspace_bytes) / card.memory_bytes
    sizes = [f"{size / 1e6:.0f} MB" for size in (memory.graph_bytes, memory.workspace_bytes)]
    return [str(memory.graphs), *sizes, _marked(f"{share:.1%}", share > MOST_MEMORY_SHARE)]


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    """The first two columns are names, and the others figures."""
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    for row in rows:
        cells = [cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i]) for i, cell in enumerate(row)]
        yield "  ".join(cells).rstrip()
