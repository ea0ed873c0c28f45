"""How far an engine's predictions on a page of prose are from those of Transformers in float32."""

from contextlib import closing
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from paddle_infer.verification.divergence import Tally
from paddle_infer.verification.passage import built_in_prose

from .contenders import REFERENCE
from .models import Model
from .worker import Worker

MAX_TOKENS = 1000  # within GPT-2's context


class QualityJudge:
    def __init__(self, model: Model, threads: int, scratch: Path) -> None:
        checkpoint = model.checkpoint()
        tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        self._tokens = tokenizer.encode(built_in_prose()).ids[:MAX_TOKENS]
        self._exchange_file = scratch / "logits.npy"
        with closing(Worker(REFERENCE, checkpoint, threads)) as reference:
            self._reference_logits = self._logits(reference)

    def judge(self, worker: Worker) -> tuple[float, float]:
        """Mean KL(reference || engine) in nats, and the engine's perplexity."""
        tally = Tally()
        tally.add(self._logits(worker)[:-1], self._reference_logits[:-1], self._tokens[1:])
        return tally.mean_kl, tally.perplexity

    def _logits(self, worker: Worker) -> np.ndarray:
        worker.call("save_logits", tokens=self._tokens, path=str(self._exchange_file))
        return np.load(self._exchange_file)
