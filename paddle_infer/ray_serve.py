"""The application builder for `serve run` and Ray Serve configs: `paddle_infer.ray_serve:build_app`."""

import functools
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from paddle_infer.cli.serve import ServedModelFlags, ServerFlags
from paddle_infer.cli.workers import demand_of, load_share, with_absolute_model
from paddle_infer.cluster.reservations import reserve
from paddle_infer.cluster.session import check_ray
from paddle_infer.errors import RequestError
from paddle_infer.validation import check_integer

Group = TypeVar("Group", ServedModelFlags, ServerFlags)


def build_app(args: Mapping[str, Any]) -> Any:
    """Takes `replicas`, and the model's and the server's flags of `paddle-infer serve`, such as `max_queue`."""
    check_ray(None)
    from paddle_infer.cluster.replicas import application

    given = {name.replace("-", "_"): value for name, value in args.items()}
    known = ["replicas", *(field.name for group in (ServedModelFlags, ServerFlags) for field in fields(group))]
    if unknown := given.keys() - known:
        raise RequestError(f"There is no argument {min(unknown)!r}. Choose among {', '.join(known)}.")
    replicas = given.get("replicas", 1)
    replicas = check_integer("replicas", int(replicas) if str(replicas).isdecimal() else replicas, 1)
    flags = _filled(ServedModelFlags, given)
    settings = _filled(ServerFlags, given).settings(flags.model)
    # The cluster may not exist yet, so a replica asks for no more than it is told to.
    demand = replace(demand_of(flags, replicas), threads=flags.threads or 1)
    reservation = reserve(demand, [], may_grow=True)
    return application(functools.partial(load_share, with_absolute_model(flags), replicas), settings, reservation)


def _filled(group: type[Group], given: Mapping[str, Any]) -> Group:
    """`serve run` gives every value as a string, and YAML gives a size or a key of digits as a number."""
    from pydantic import TypeAdapter, ValidationError

    values = {field.name: given[field.name] for field in fields(group) if given.get(field.name) is not None}
    try:
        return TypeAdapter(group).validate_python({name: str(value) for name, value in values.items()})
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(f"The argument {first['loc'][0]} cannot be {first['input']!r}. {first['msg']}.") from None
