"""The application builder for `serve run` and Ray Serve configs: `paddle_infer.ray_serve:build_app`."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar, get_args, get_origin

from paddle_infer.cli.flag_groups import FlagGroup
from paddle_infer.cli.flags import SERVED_ENGINE_FLAGS
from paddle_infer.cli.serve import SERVER_FLAGS
from paddle_infer.cluster.engines import demand_of, load_reserved
from paddle_infer.cluster.reservations import reserve
from paddle_infer.cluster.session import check_ray
from paddle_infer.errors import RequestError
from paddle_infer.validation import check_integer

Built = TypeVar("Built")


def build_app(args: Mapping[str, Any]) -> Any:
    """Takes `replicas`, and the model's and the server's flags of `paddle-infer serve`, such as `max_queue`."""
    check_ray(None)
    from paddle_infer.cluster.replicas import application

    given = {name.replace("-", "_"): value for name, value in args.items()}
    known = ["replicas", *SERVED_ENGINE_FLAGS.flags, *SERVER_FLAGS.flags]
    if unknown := given.keys() - known:
        raise RequestError(f"There is no argument {min(unknown)!r}. Choose among {', '.join(known)}.")
    replicas = given.get("replicas", 1)
    replicas = check_integer("replicas", int(replicas) if str(replicas).isdecimal() else replicas, 1)
    factory = _built(SERVED_ENGINE_FLAGS, given)
    settings = _built(SERVER_FLAGS, given).settings(factory.model)
    # The cluster may not exist yet, so a replica asks for no more than it is told to.
    demand = replace(demand_of(factory.options, replicas), threads=factory.options.threads or 1)
    reservation = reserve(demand, [], may_grow=True)
    return application(functools.partial(load_reserved, factory.pinned(), replicas), settings, reservation)


def _built(group: FlagGroup[Built], given: Mapping[str, Any]) -> Built:
    """`serve run` gives every value as a string, and YAML gives a size or a key of digits as a number."""
    from pydantic import TypeAdapter, ValidationError

    values = {}
    for name, value in group.pick(given).items():
        annotation = group.flags[name].annotation
        texts = list(map(str, value if isinstance(value, list | tuple) else [value]))
        try:
            values[name] = TypeAdapter(annotation).validate_python(texts if _is_repeated(annotation) else str(value))
        except ValidationError as error:
            raise RequestError(f"The argument {name} cannot be {str(value)!r}. {error.errors()[0]['msg']}.") from None
    return group.build(**values)


def _is_repeated(annotation: object) -> bool:
    return get_origin(annotation) is list or any(map(_is_repeated, get_args(annotation)))
