"""The errors that a user can put right. Each message names the cause and the remedy."""


class PaddleInferError(Exception):
    """The base of all errors below."""


class CheckpointError(PaddleInferError, ValueError):
    """A checkpoint or an exported folder is missing, damaged or not supported."""


class RequestError(PaddleInferError, ValueError):
    """A prompt, a parameter or an option is not valid."""


class BackendError(PaddleInferError, RuntimeError):
    """The backend that was asked for cannot run here."""


class RankError(BackendError):
    """A tensor-parallel rank has died or failed. Its engine is of no more use: every later call raises this too."""


class ExportError(PaddleInferError, RuntimeError):
    """An export could not be written. Whatever was at its destination is unchanged."""


class NumericalError(PaddleInferError, ArithmeticError):
    """The model computed logits that are not finite."""
