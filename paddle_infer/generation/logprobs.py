"""Log-probabilities, and the error for logits that have none."""

from paddle_infer.batch import Array
from paddle_infer.errors import NumericalError
from paddle_infer.ops.readout.host import is_finite
from paddle_infer.query import Answers, Logprobs


def non_finite_logits() -> NumericalError:
    return NumericalError(
        "The model computed non-finite logits (NaN or infinity). If it overflows 16 bits, load it with float32 "
        "weights; otherwise check the checkpoint and any embeddings given."
    )


def check_finite(logits: Array) -> None:
    if not is_finite(logits):
        raise non_finite_logits()


def logprobs_of(answers: Answers, row: int) -> Logprobs:
    if row not in answers.logprobs:
        raise non_finite_logits()
    return answers.logprobs[row]
