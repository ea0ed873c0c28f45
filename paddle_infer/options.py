"""The options of an engine, declared once. The command line's flags are derived from them."""

import hashlib
import inspect
import os
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from paddle_infer.errors import RequestError
from paddle_infer.files import read_prose
from paddle_infer.machine import checked_threads
from paddle_infer.specs import BACKENDS, checked_format
from paddle_infer.validation import check_choice, check_flag, check_integer, check_keywords, check_size

Function = TypeVar("Function", bound=Callable[..., Any])

_CALIBRATED_FORMATS = ("int4", "uint4")
_MOST_CALIBRATION_CHARACTERS = 50_000_000
_OTHER_LIBRARIES = {
    "device_map": "Use device, or tensor_parallel for several GPUs.",
    "dtype": "Use weights.",
    "quantization": "Use weights, such as int8 or int4.",
    "torch_dtype": "Use weights.",
    "trust_remote_code": "Leave it out: no code from a checkpoint is ever run.",
}
_REVISION = re.compile(r"(?!.*\.\.)\w[\w./+@#=-]{0,200}")


def _option(
    default: Any,
    help: str,
    *,
    changes_answers: bool = True,
    scope: str = "engine",
    is_size: bool = False,
    positional: bool = False,
) -> Any:
    """Declares an option, and with it a flag.

    `changes_answers` means by more than rounding, so that a job cannot be resumed with another value. `scope` says
    which commands take the flag: "model" is all that load one, "engine" those that run requests, and "images" those
    that run images. The flag of a size also takes values such as 512M.
    """
    metadata = {"help": help, "changes_answers": changes_answers, "scope": scope, "is_size": is_size}
    return field(default=default, kw_only=not positional, metadata=metadata)


@dataclass(frozen=True)
class EngineOptions:
    """Checks its values without importing Paddle. See docs/reference/python.md."""

    weights: str = _option(
        "auto",
        "auto (as stored, but bfloat16 for float16 where that is faster), float32 (fp32), float16 (fp16), "
        "bfloat16 (bf16), int8, int4 or uint4.",
        scope="model",
        positional=True,
    )
    backend: str = _option(
        "auto",
        "auto, cpu or cuda (native ops), or portable (stock Paddle ops).",
        changes_answers=False,
        scope="model",
        positional=True,
    )
    threads: int | None = _option(
        None,
        "The threads to compute with. By default, one for each physical core.",
        changes_answers=False,
        scope="model",
        positional=True,
    )
    device: str = _option(
        "auto",
        "auto (a GPU if Paddle has one), cpu, gpu or gpu:N. cuda means gpu.",
        changes_answers=False,
        scope="model",
    )
    cache_bytes: int | str | None = _option(  # Once checked, it is not a string.
        None,
        "The KV cache's budget, such as 512M or 2G. By default, up to a quarter of the memory, or half of what a GPU "
        "has free.",
        changes_answers=False,
        is_size=True,
    )
    step_tokens: int | None = _option(
        None,
        "The most tokens in one step; longer prompts are chunked. By default 512; more on cuda or for encoders.",
        changes_answers=False,
    )
    prefix_caching: bool = _option(True, "Reuse the cache of prefixes seen before.", changes_answers=False)
    max_tiles: int | None = _option(
        None, "SmolVLM: the most tiles for an image. 1 is fastest; more see finer detail.", scope="images"
    )
    min_pixels: int | None = _option(
        None, "PaddleOCR-VL: scale a smaller image up to so many pixels. By default, the model's own.", scope="images"
    )
    max_pixels: int | None = _option(
        None,
        "PaddleOCR-VL: scale a larger image down to so many pixels, 784 for each token. Fewer are faster; more see "
        "finer detail. By default, the model's own.",
        scope="images",
    )
    tensor_parallel: int | None = _option(
        None,
        "Split the model over this many processes, or GPUs. By default 1, or as it was exported.",
        changes_answers=False,
        scope="model",
    )
    special_tokens_in_messages: bool = _option(
        False, "Read text such as <|im_end|> in a chat message as that token. By default it stays text."
    )
    # Once checked, it is None, "auto" or a tuple of texts: a file is read here and only here, as it may be a pipe,
    # and a cluster's nodes may lack it.
    calibration: str | os.PathLike[str] | list[str] | tuple[str, ...] | None = _option(
        None, "Round int4 or uint4 weights to suit a text: auto (the model writes it), or a text file.", scope="model"
    )
    revision: str | None = _option(
        None, "The branch, tag or commit of a model on Hugging Face. By default, main.", scope="model"
    )
    adapter: str | os.PathLike[str] | None = _option(
        None, "A LoRA adapter to merge into the model: its folder, or its Hugging Face name.", scope="model"
    )
    generation_config: bool = _option(
        False,
        "Sample as the model's generation_config.json says: its temperature, top_k, top_p, min_p and "
        "repetition_penalty become the defaults. Values that you give still win.",
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", checked_format(self.weights) or "auto")
        check_choice("backend", self.backend, BACKENDS)
        object.__setattr__(self, "device", check_device(self.device))
        if self.threads is not None:
            object.__setattr__(self, "threads", checked_threads(self.threads))
        if self.cache_bytes is not None:
            object.__setattr__(self, "cache_bytes", check_size("cache_bytes", self.cache_bytes))
        for name in ("step_tokens", "max_tiles", "min_pixels", "max_pixels", "tensor_parallel"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_integer(name, value, 1))
        for name in ("prefix_caching", "special_tokens_in_messages", "generation_config"):
            check_flag(name, getattr(self, name))
        if self.revision is not None and not (isinstance(self.revision, str) and _REVISION.fullmatch(self.revision)):
            raise RequestError(f"revision must be a branch, a tag or a commit, not {reprlib.repr(self.revision)}.")
        if self.adapter is not None and not _is_path(self.adapter):
            raise RequestError(
                f"adapter must be one folder or one Hugging Face name, not {reprlib.repr(self.adapter)}."
            )
        if self.calibration is not None:
            if self.weights not in _CALIBRATED_FORMATS:
                raise RequestError(
                    f"calibration is for quantising a checkpoint to four bits, but weights is {self.weights!r}. "
                    "Set weights to int4 or uint4, or leave calibration out."
                )
            object.__setattr__(self, "calibration", _checked_calibration(self.calibration))

    @property
    def calibration_text(self) -> str | None:
        """None unless the user gave one."""
        return "\n\n".join(self.calibration) if isinstance(self.calibration, tuple) else None

    @property
    def calibration_name(self) -> str | None:
        """How results, exports and `info` name it: "auto", or "text" and a checksum."""
        if (text := self.calibration_text) is None:
            return "auto" if self.calibration else None
        return f"text {hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:16]}"


def _is_path(value: object) -> bool:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    return isinstance(path, str) and path != "" and "\0" not in path


def _checked_calibration(value: object) -> str | tuple[str, ...]:
    if isinstance(value, str) and value == "auto":
        return value
    if isinstance(value, str | os.PathLike) and (path := os.fsdecode(value)) and "\0" not in path:
        remedy = "calibration takes auto, a text file's path or, in Python, a list of strings."
        text, is_whole = read_prose(os.path.expanduser(path), _MOST_CALIBRATION_CHARACTERS, remedy)
        if not is_whole:
            raise RequestError(
                f"{path} has more than {_MOST_CALIBRATION_CHARACTERS:,} characters. Calibrate on a part of it."
            )
        return (text,)
    if not isinstance(value, list | tuple) or not all(isinstance(each, str) for each in value):
        raise RequestError(
            f"calibration must be 'auto', a text file's path or a list of strings, not {reprlib.repr(value)}."
        )
    if not any(each.strip() for each in value):
        raise RequestError("The calibration text is empty. Give a few pages of text, or 'auto'.")
    return tuple(value)


def options_from(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> EngineOptions:
    check_keywords(keywords, [each.name for each in fields(EngineOptions)], "option", _OTHER_LIBRARIES)
    return EngineOptions(*arguments, **keywords)


def takes_options(function: Function) -> Function:
    """Shows the options by name to `help` and `inspect`, for a function that takes them as `*` and `**`."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind == each.POSITIONAL_OR_KEYWORD]
    options = inspect.signature(EngineOptions).parameters.values()
    function.__signature__ = signature.replace(parameters=[*own, *options])  # type: ignore[attr-defined]
    return function


def check_device(device: object) -> str:
    """Gives Paddle's spelling of it."""
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|(gpu|cuda)(:[0-9]{1,4})?", device):
        raise RequestError(f"device must be auto, cpu, gpu or gpu:N, not {device!r}.")
    return device.replace("cuda", "gpu")
