"""Reads what releases wrote into ./frozen, a folder for each. ./writer adds one."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

NEW_TOKENS = 5
# Relative to the largest logit. Instruction sets and devices round a matrix's inputs and the cache differently.
TOLERANCES = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 4e-2, "int8": 5e-2, "int4": 5e-2, "uint4": 5e-2}
# Each expected token leads by this much, so two logits that err within the tolerance cannot change places.
MARGIN = 0.12

SETS = sorted(path for path in (Path(__file__).parent / "frozen").glob("*") if path.is_dir())
# Those that also have result files and the interface. The others add only exports.
WHOLE_SETS = [root for root in SETS if (root / "interface.json").exists()]


@dataclass(frozen=True)
class Example:
    prompt: str
    chat: bool
    image: Path | None
    prompt_ids: list[int]
    token_ids: list[int]
    text: str
    logits: np.ndarray  # For the first new token, as the release computed them.
    pixels: np.ndarray | None  # The image's normalised tiles.
    sees_image: np.ndarray | None  # With cross-attention, whether each of the prompt's tokens does.


class Export:
    def __init__(self, folder):
        self.folder = folder
        self._expected = folder.parents[1] / "expected" / folder.name
        self.manifest = json.loads((folder / "paddle_infer.json").read_text())
        self.model = self.manifest["model"]
        self.backend = self.model["backend"]
        self.ranks = self.manifest.get("tensor_parallel", 1)
        self.has_loop = "loop.json" in self.manifest["files"]
        self.is_pooled = "embedding" in self.model or "reranker" in self.model
        # Its step generates with the first release's inputs, and any images are tiles.
        self.has_plain_step = not self.is_pooled and not self.model.keys() & {"encoder", "rotary_axes"}
        self.tolerance = TOLERANCES[self.model["weights"]]

    def __str__(self):
        return f"{self.folder.parents[1].name}/{self.folder.name}"

    def rows(self):
        return json.loads((self._expected / "examples.json").read_text())

    def examples(self):
        expected, examples = self._expected, []
        for index, row in enumerate(self.rows()):
            image = expected / f"{index}.png"
            with np.load(expected / f"{index}.npz") as stored:
                arrays = {name: stored.get(name) for name in ("logits", "pixels", "sees_image")}
            examples.append(Example(**row, **arrays, image=image if image.exists() else None))
        return examples


def exports(wanted):
    found = [export for root in SETS for export in map(Export, sorted(root.glob("exports/*"))) if wanted(export)]
    assert found  # pytest would skip a test without parameters.
    return found
