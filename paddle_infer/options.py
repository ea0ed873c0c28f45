"""The options of an engine, declared once. The command line's flags are derived from them."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from paddle_infer.errors import RequestError
from paddle_infer.machine import checked_threads
from paddle_infer.specs import BACKENDS, checked_format
from paddle_infer.validation import check_choice, check_flag, check_integer

Function = TypeVar("Function", bound=Callable[..., Any])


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
    """Checks its values without importing Paddle. See docs/python.md."""

    weights: str = _option(
        "auto", "auto (as stored), float32, float16, bfloat16, int8, int4 or uint4.", scope="model", positional=True
    )
    backend: str = _option(
        "auto",
        "auto, cpu or cuda (native ops), or portable (stock Paddle ops).",
        changes_answers=False,
        scope="model",
        positional=True,
    )
    threads: int | None = _option(
        None, "By default, one for each physical core.", changes_answers=False, scope="model", positional=True
    )
    device: str = _option(
        "auto", "auto (a GPU if Paddle has one), cpu, gpu or gpu:N.", changes_answers=False, scope="model"
    )
    cache_bytes: int | None = _option(
        None,
        "The KV cache's budget, such as 512M or 2G. By default, a quarter of the memory, or half of what a GPU has "
        "free.",
        changes_answers=False,
        is_size=True,
    )
    step_tokens: int | None = _option(
        None,
        "The most tokens in one step; longer prompts are chunked. By default 512, or 4096 on cuda.",
        changes_answers=False,
    )
    prefix_caching: bool = _option(True, "Reuse the cache of prefixes seen before.", changes_answers=False)
    max_tiles: int | None = _option(
        None, "SmolVLM: the most tiles for an image. 1 is fastest; more see finer detail.", scope="images"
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

    def __post_init__(self) -> None:
        checked_format(self.weights)
        check_choice("backend", self.backend, BACKENDS)
        check_device(self.device)
        if self.threads is not None:
            object.__setattr__(self, "threads", checked_threads(self.threads))
        for name in ("cache_bytes", "step_tokens", "max_tiles", "tensor_parallel"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_integer(name, value, 1))
        for name in ("prefix_caching", "special_tokens_in_messages"):
            check_flag(name, getattr(self, name))


def takes_options(function: Function) -> Function:
    """Shows the options by name to `help` and `inspect`, for a function that takes them as `*` and `**`."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind == each.POSITIONAL_OR_KEYWORD]
    options = inspect.signature(EngineOptions).parameters.values()
    function.__signature__ = signature.replace(parameters=[*own, *options])  # type: ignore[attr-defined]
    return function


def check_device(device: object) -> str:
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|gpu(:[0-9]{1,4})?", device):
        raise RequestError(f"device must be auto, cpu, gpu or gpu:N, not {device!r}.")
    return device
