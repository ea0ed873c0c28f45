"""The forms in which the Engine's methods take prompts and parameters."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams

T = TypeVar("T")


def each_prompt(prompts: Any) -> Iterable[Any]:
    """A lone string, Prompt or list of ids counts as a list of one. So does what has no order, to be refused."""
    if isinstance(prompts, str | bytes | bytearray | Mapping | set | frozenset) or not isinstance(prompts, Iterable):
        return [prompts]
    if hasattr(prompts, "ndim") and hasattr(prompts, "tolist"):  # An array or a tensor.
        prompts = prompts.tolist()
        if not isinstance(prompts, list):
            return [prompts]
    is_ids = isinstance(prompts, Sequence) and prompts and all(isinstance(item, int | np.integer) for item in prompts)
    return [prompts] if is_ids else prompts


def as_list(prompts: Any) -> list[Any]:
    return list(each_prompt(prompts))


def as_params(params: object) -> SamplingParams:
    if params is None or isinstance(params, SamplingParams):
        return params or SamplingParams()
    if isinstance(params, str):
        return SamplingParams.from_sampler(params)
    raise RequestError(f"params must be SamplingParams or a sampler's name, not {type(params).__name__}.")


def one_each(name: str, values: Sequence[T], prompts: Sequence[object]) -> Sequence[T]:
    if len(values) != len(prompts):
        raise RequestError(f"There are {len(prompts)} prompts but {len(values)} {name}. Give one for each prompt.")
    return values
