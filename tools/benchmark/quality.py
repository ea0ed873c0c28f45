"""How far an engine's predictions on a page of prose are from those of Transformers in float32."""

import hashlib
from contextlib import closing
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from paddle_infer.verification.divergence import Tally
from paddle_infer.verification.passage import built_in_prose

from .contenders import REFERENCE
from .models import Model
from .storage import CACHE, build_once, scratch_folder
from .worker import Worker

MAX_TOKENS = 1000  # within GPT-2's context


class QualityJudge:
    def __init__(self, model: Model, threads: int) -> None:
        checkpoint = model.checkpoint()
        tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        self._tokens = tokenizer.encode(built_in_prose()).ids[:MAX_TOKENS]

        def compute(draft: Path) -> None:
            with closing(Worker(REFERENCE, checkpoint, threads)) as reference:
                self._save_logits(reference, draft)

        # The folder is named after the checkpoint's revision.
        key = hashlib.sha256(repr((checkpoint.name, self._tokens)).encode()).hexdigest()[:16]
        self._reference_file = build_once(CACHE / "models" / model.name / f"reference-{key}.npy", compute)

    def judge(self, worker: Worker) -> tuple[float, float]:
        """Mean KL(reference || engine) in nats, and the engine's perplexity."""
        with scratch_folder() as scratch:
            file = Path(scratch, "logits.npy")
            self._save_logits(worker, file)
            return self._score(file)

    def judge_reference(self) -> tuple[float, float]:
        return self._score(self._reference_file)

    def _save_logits(self, worker: Worker, file: Path) -> None:
        worker.call("save_logits", tokens=self._tokens, path=str(file))

    def _score(self, file: Path) -> tuple[float, float]:
        logits, reference = (np.load(each, mmap_mode="r")[:-1] for each in (file, self._reference_file))
        tally = Tally()
        tally.add(logits, reference, self._tokens[1:])
        return tally.mean_kl, tally.perplexity
