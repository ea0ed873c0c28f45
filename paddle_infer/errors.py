"""The errors that a user can put right. Each message names the cause and the remedy."""

from collections.abc import Sequence


class PaddleInferError(Exception):
    """The base of all errors below."""


class CheckpointError(PaddleInferError, ValueError):
    """A checkpoint or an exported folder is missing, damaged or not supported."""


class TensorError(CheckpointError):
    """A checkpoint's tensors do not fit its config, or cannot serve as weights."""


class RequestError(PaddleInferError, ValueError):
    """A prompt, a parameter or an option is not valid."""


class TooLongError(RequestError):
    """A prompt or a text has more tokens than the model's context holds."""


class KeywordError(RequestError, TypeError):
    """A call has a keyword that does not exist. Like Python's own error for that, it is a TypeError."""


class BackendError(PaddleInferError, RuntimeError):
    """The backend that was asked for cannot run here."""


class OutOfMemoryError(BackendError, MemoryError):
    """The device has too little free memory for the weights, the cache or a step."""


class RankError(BackendError):
    """A tensor-parallel rank has died or failed. Its engine is of no more use: every later call raises this too."""


class ImageError(RequestError):
    """An image of a prompt cannot be read or used."""


class ExportError(PaddleInferError, RuntimeError):
    """An export could not be written. Whatever was at its destination is unchanged."""


class NumericalError(PaddleInferError, ArithmeticError):
    """The model computed logits that are not finite."""


def some_of(names: Sequence[str], most: int = 3) -> str:
    """For a message of one line."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
