"""The forms in which the Engine's methods take prompts and parameters."""

import itertools
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence, Set
from typing import Any, TypeVar, cast

import numpy as np

from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams, check_field_names, merged_params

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


def as_conversations(messages: object) -> Sequence[Any] | None:
    """The conversations, if this is a list of them rather than a list of messages."""
    is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    return cast(Sequence[Any], messages) if is_batch else None


class ParamsReader:
    """Makes one call's SamplingParams from its `params`, its keywords and the checkpoint's defaults."""

    def __init__(self, keywords: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        check_field_names(keywords)
        self._keywords, self._defaults = keywords, defaults

    def one(self, params: object) -> SamplingParams:
        return merged_params(params, self._keywords, self._defaults)

    def for_each(self, prompts: Sequence[object], params: object) -> list[SamplingParams]:
        """The same params for each prompt, or its own if they are a list."""
        if not isinstance(params, list | tuple):
            return [self.one(params)] * len(prompts)
        return each_named("Prompt", self.one, one_each("params", params, prompts))

    def paired(self, prompts: Iterable[T], params: object) -> Iterator[tuple[T, SamplingParams]]:
        """Like `for_each`, but lazy, and the params may also be an iterator."""
        if isinstance(params, list | tuple | Iterator):
            return self._paired(prompts, iter(params))
        return zip(prompts, itertools.repeat(self.one(params)))

    def _paired(self, prompts: Iterable[T], params: Iterator[object]) -> Iterator[tuple[T, SamplingParams]]:
        """Takes a prompt first and then its params, which may depend on it."""
        absent = object()
        for prompt in prompts:
            if (own := next(params, absent)) is absent:
                raise RequestError("There are more prompts than params. Give one for each prompt.")
            yield prompt, self.one(own)
        if next(params, absent) is not absent:
            raise RequestError("There are more params than prompts. Give one for each prompt.")


def named(error: Exception, index: int, count: int, noun: str = "Prompt") -> Exception:
    """The same error, which says which of several inputs it is about."""
    return type(error)(f"{noun} {index}: {error}" if count > 1 else str(error))


def each_named(noun: str, convert: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    converted: list[T] = []
    try:
        for item in items:
            converted.append(convert(item))
    except RequestError as error:
        raise named(error, len(converted), len(items), noun) from None
    return converted


def one_each(name: str, values: Sequence[T], prompts: Sequence[object]) -> Sequence[T]:
    if len(values) != len(prompts):
        raise RequestError(f"There are {len(prompts)} prompts but {len(values)} {name}. Give one for each prompt.")
    return values
