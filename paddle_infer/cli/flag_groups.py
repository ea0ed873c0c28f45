"""Lets a command take one object, such as SamplingParams, in place of the many flags that describe it."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Generic, TypeVar, Union, get_args, get_origin

from typer import Option

Built = TypeVar("Built")


@dataclass(frozen=True, eq=False)
class FlagGroup(Generic[Built]):
    flags: Mapping[str, Parameter]  # As Typer reads them.
    build: Callable[..., Built]  # Takes any of the flags' values, by name.

    @classmethod
    def of(cls, build: Callable[..., Built]) -> "FlagGroup[Built]":
        """The flags are the function's own parameters."""
        return cls(inspect.signature(build).parameters, build)

    def pick(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values that set one of this group's flags."""
        return {name: values[name] for name in self.flags if values.get(name) is not None}


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each flag of a group in place of a parameter that is `Annotated` with the group."""
    own = inspect.signature(command).parameters
    groups = {name: each for name in own for each in get_args(own[name].annotation) if isinstance(each, FlagGroup)}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        built = {name: group.build(**group.pick(values)) for name, group in groups.items()}
        command(**{name: built[name] if name in groups else values[name] for name in own})

    parameters = [parameter for name, parameter in own.items() if name not in groups]
    parameters += [parameter for group in groups.values() for parameter in group.flags.values()]
    run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def flag(name: str, kind: Any, default: Any, help: str, metavar: str | None = None) -> Parameter:
    spelling = flag_name(name)
    if default is True:
        spelling += f"/{flag_name(f'no_{name}')}"
    if get_origin(kind) is list:
        help += " May be repeated."
    option = Option(spelling, help=help, metavar=metavar)
    annotation = Annotated[kind | None if default is None else kind, option]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def field_flag(field: Field[Any], default: Any) -> Parameter:
    """Of a field with several types, the flag takes the sequence if there is one, or else the first."""
    is_union = get_origin(field.type) in (Union, UnionType)
    kinds = [each for each in get_args(field.type) if each is not NoneType] if is_union else [field.type]
    repeated = [list[get_args(each)[0]] for each in kinds if get_origin(each) is Sequence]  # type: ignore[misc]
    kind = str if field.metadata.get("is_size") else (repeated or kinds)[0]
    return flag(field.name, kind, default, field.metadata["help"])


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"
