"""The forms in which the Engine's methods take prompts and parameters."""

import itertools
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence, Set
from typing import Any, TypeVar

import numpy as np

from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams

T = TypeVar("T")


def each_prompt(prompts: Any, name: str = "prompts") -> Iterable[Any]:
    """A lone string, Prompt or list of ids counts as a list of one."""
    if advice := _advice(prompts, name):
        raise RequestError(f"Expected a string or a list of {name}, not {type(prompts).__name__}. {advice}")
    if isinstance(prompts, str | bytes | bytearray) or not isinstance(prompts, Iterable):
        return [prompts]
    if isinstance(prompts, range):
        return [prompts] if prompts else []
    if hasattr(prompts, "ndim") and hasattr(prompts, "tolist"):  # An array or a tensor.
        prompts = prompts.tolist()
        if not isinstance(prompts, list):
            return [prompts]
    is_ids = isinstance(prompts, Sequence) and prompts and all(isinstance(item, int | np.integer) for item in prompts)
    return [prompts] if is_ids else prompts


def _advice(given: object, name: str) -> str | None:
    """The right form of a collection that would yield its keys or its columns, or yield in no order."""
    if any(hasattr(type(given), attribute) for attribute in ("columns", "column_names")):
        return f'Give the column that holds the {name}, such as table["text"].'
    if isinstance(given, Mapping):
        return "Give its values, or the list under one key; messages go in a list to chat."
    if isinstance(given, Set) and not isinstance(given, KeysView):
        return "A set has no order by which to match the results, so make a list of it."
    return None


def as_list(prompts: Any, name: str = "prompts") -> list[Any]:
    return list(each_prompt(prompts, name))


def as_params(params: object) -> SamplingParams:
    if params is None or isinstance(params, SamplingParams):
        return params or SamplingParams()
    if isinstance(params, str):
        return SamplingParams.from_sampler(params)
    raise RequestError(f"params must be SamplingParams or a sampler's name, not {type(params).__name__}.")


def with_params(prompts: Iterable[T], params: object) -> Iterator[tuple[T, SamplingParams]]:
    """Pairs each prompt with the same params, or with its own if they are a list or an iterator."""
    if isinstance(params, list | tuple | Iterator):
        return _paired(prompts, iter(params))
    return zip(prompts, itertools.repeat(as_params(params)))


def _paired(prompts: Iterable[T], params: Iterator[object]) -> Iterator[tuple[T, SamplingParams]]:
    """Takes a prompt first and then its params, which may depend on it."""
    absent = object()
    for prompt in prompts:
        if (own := next(params, absent)) is absent:
            raise RequestError("There are more prompts than params. Give one for each prompt.")
        yield prompt, as_params(own)
    if next(params, absent) is not absent:
        raise RequestError("There are more params than prompts. Give one for each prompt.")


def one_each(name: str, values: Sequence[T], prompts: Sequence[object]) -> Sequence[T]:
    if len(values) != len(prompts):
        raise RequestError(f"There are {len(prompts)} prompts but {len(values)} {name}. Give one for each prompt.")
    return values
