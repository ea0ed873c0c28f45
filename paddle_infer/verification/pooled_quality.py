"""What a weight format costs an embedder or a reranker, against float32."""

from collections.abc import Callable, Sequence

import numpy as np

from paddle_infer.batch import Array, ModelInputs, Run, blocks_for
from paddle_infer.card import ModelCard
from paddle_infer.errors import NumericalError
from paddle_infer.runtime.runner import Runner
from paddle_infer.specs import WeightFormat
from paddle_infer.verification.findings import Finding
from paddle_infer.verification.passage import Passage
from paddle_infer.verification.quality import CHECK, rows_by_format

_TEXT_TOKENS = 48
_QUERY_TOKENS = 8


def _runs(passage: Passage, card: ModelCard) -> list[Run]:
    """A reranker's query is the start of the text before the document, or of the document itself, by turns."""
    pieces, runs = passage.pieces(_TEXT_TOKENS), []
    for number, piece in enumerate(pieces):
        query = pieces[number - number % 2][:_QUERY_TOKENS]
        ids = (passage.enclosed(query, piece) if card.reranker else passage.enclosed(piece))[: card.context_length]
        second_start = len(passage.enclosed(query)) if card.reranker else 0
        inputs = ModelInputs(prefix_length=len(ids) * card.bidirectional, second_start=min(second_start, len(ids)))
        runs.append(Run(ids, 0, range(blocks_for(len(ids))), 1, inputs))
    return runs


def _outputs(runner: Runner, runs: Sequence[Run]) -> tuple[Array, int]:
    cache = runner.new_cache(max(len(run.blocks) for run in runs))
    outputs = np.concatenate([runner.run([run], cache).astype(np.float64) for run in runs])
    if not np.isfinite(outputs).all():
        raise NumericalError("The model's outputs are not finite. Check the checkpoint, or use other weights.")
    return outputs, runner.card.weight_bytes


def _mean_and_worst(outputs: Array, reference: Array, card: ModelCard) -> str:
    if card.reranker:
        changes = np.abs(outputs - reference)
        return f"{changes.mean():>14.3g}{changes.max():>10.3g}"
    sizes = np.linalg.norm(outputs, axis=1) * np.linalg.norm(reference, axis=1)
    cosines = (outputs * reference).sum(1) / np.maximum(sizes, 1e-30)
    return f"{cosines.mean():>14.5f}{cosines.min():>10.5f}"


def measure_formats(
    load: Callable[[WeightFormat], Runner], formats: Sequence[WeightFormat], passage: Passage, card: ModelCard
) -> Finding:
    runs = _runs(passage, card)
    outputs: dict[WeightFormat, Array] = {}

    def columns(name: WeightFormat) -> str:
        outputs[name], size = _outputs(load(name), runs)
        change = "" if name == "float32" else _mean_and_worst(outputs[name], outputs["float32"], card)
        return f"{size / 1e6:>8.1f}{change}"

    status, rows = rows_by_format(formats, columns)
    mean, worst = ("mean change", "largest") if card.reranker else ("mean cosine", "lowest")
    rows.insert(0, f"{'weights':<9}{'MB':>8}{mean:>14}{worst:>10}")
    what = "scores" if card.reranker else "vectors"
    return Finding(CHECK, status, f"{len(runs)} {what} against float32, on {passage.description}", rows)
