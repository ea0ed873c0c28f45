"""An exported embedder or reranker gives the loaded one's rows."""

import json

import numpy as np
import pytest

from paddle_infer import CheckpointError, ExportError
from paddle_infer.card import POOLING_MODES
from paddle_infer.checkpoint.folder import MANIFEST_FILE
from paddle_infer.runtime.export.manifest import read_manifest
from paddle_infer.runtime.export.predictor import PredictorRunner
from paddle_infer.runtime.export.writing import export_model
from tests.support.encoder_models import WIDTH, load_runner, run_texts, save_embedder, save_reranker, write_json

TEXTS = [[0, 9, 1, 7, 2], [*range(4, 44)], [0, 5, 2]]
PROMPTS = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
DENSE = [{"in_features": len(POOLING_MODES) * WIDTH, "out_features": 9}]
MODELS = {
    "mean": lambda folder: save_embedder(folder, "ernie", **PROMPTS),
    "every mode": lambda folder: save_embedder(folder, "mpnet", list(POOLING_MODES), DENSE, truncate_dim=5),
    "decoder": lambda folder: save_embedder(folder, "qwen3", "lasttoken"),
    "reranker": save_reranker,
}


@pytest.mark.parametrize(
    ("model", "backend", "weights"),
    [
        ("mean", "portable", "int8"),
        ("mean", "cpu", "int8"),
        ("every mode", "cpu", "float32"),
        ("decoder", "cpu", "bfloat16"),
        ("reranker", "cpu", "int4"),
    ],
)
def test_an_export_has_the_same_card_and_rows(model, backend, weights, tmp_path):
    loaded = load_runner(MODELS[model](tmp_path / "checkpoint"), backend, weights)
    export_model(loaded, {}, tmp_path / "export")
    exported = PredictorRunner(tmp_path / "export", 1)
    assert exported.card == loaded.card
    assert loaded.card.other_formats == (("grouped_int8",) if weights == "int8" else ())
    for texts in (TEXTS, TEXTS[:1]):
        step = (texts, 1, [2] * len(texts))
        np.testing.assert_allclose(run_texts(exported, *step), run_texts(loaded, *step), atol=1e-6)
    manifest = json.loads((tmp_path / "export" / MANIFEST_FILE).read_text())
    assert manifest["format_version"] == 3
    assert ("reranker" if model == "reranker" else "embedding") in manifest["requires"]
    if model == "mean":
        manifest["model"]["embedding"]["default_prompt"] = "absent"
        write_json(tmp_path / "export" / MANIFEST_FILE, manifest)
        with pytest.raises(CheckpointError, match="default_prompt"):
            read_manifest(tmp_path / "export")


def test_the_loop_is_refused(tmp_path):
    with pytest.raises(ExportError, match="can only embed"):
        export_model(load_runner(save_embedder(tmp_path / "checkpoint")), {}, tmp_path / "export", loop=True)
