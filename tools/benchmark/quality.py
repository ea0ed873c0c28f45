"""How far an engine's predictions on a page of prose are from those of Transformers in float32."""

from contextlib import closing
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from .contenders import REFERENCE
from .models import Model
from .worker import Worker

PROSE = Path(__file__).with_name("prose.txt")  # written for this benchmark, so in no model's training data
MAX_TOKENS = 1000  # within GPT-2's context


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


class QualityJudge:
    def __init__(self, model: Model, threads: int, scratch: Path) -> None:
        checkpoint = model.checkpoint()
        tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        self._tokens = tokenizer.encode(PROSE.read_text()).ids[:MAX_TOKENS]
        self._exchange_file = scratch / "logits.npy"
        with closing(Worker(REFERENCE, checkpoint, threads)) as reference:
            self._reference_logits = self._logits(reference)

    def judge(self, worker: Worker) -> tuple[float, float]:
        """Mean KL(reference || engine) in nats, and the engine's perplexity."""
        logits = self._logits(worker)
        divergences, surprisals = [], []
        for position, next_token in enumerate(self._tokens[1:]):
            expected, actual = _log_softmax(self._reference_logits[position]), _log_softmax(logits[position])
            divergences.append((np.exp(expected) * (expected - actual)).sum())
            surprisals.append(-actual[next_token])
        return float(np.mean(divergences)), float(np.exp(np.mean(surprisals)))

    def _logits(self, worker: Worker) -> np.ndarray:
        worker.call("save_logits", tokens=self._tokens, path=str(self._exchange_file))
        return np.load(self._exchange_file)
