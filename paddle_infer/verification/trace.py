"""Records what each part of one model is given and returns, and gives the same to another model's parts.

As both get the same input, an error shows in the part that makes it and in no later one.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from paddle import Tensor

from paddle_infer.batch import Array, Step
from paddle_infer.layers.fused import FusedLayer
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.ops.backend import computing_on
from paddle_infer.ops.host import as_tensor
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.verification.parts import looked_up_tables, model_parts, part_name
from paddle_infer.verification.probe import Observation, Probe
from paddle_infer.verification.single_layer import run_layer
from paddle_infer.verification.tolerance import difference, logit_difference

_TABLE_ROWS_AT_ONCE = 1024
_TABLE_SKETCH = 8


@dataclass
class _Calls:
    arguments: list[list[Any]] = field(default_factory=list)
    outputs: list[list[Array]] = field(default_factory=list)  # For each of the part's layers, for each call.


@dataclass(frozen=True)
class Trace:
    observation: Observation
    tables: dict[str, Array]
    calls: dict[str, _Calls]  # By the part's path, in the order of their first calls.


def record(runner: DynamicRunner, probe: Probe) -> Trace:
    parts = model_parts(runner)
    calls: dict[str, _Calls] = {}

    def note(path: str, part: FusedLayer, arguments: tuple[Any, ...], output: Tensor) -> None:
        own = calls.setdefault(path, _Calls())
        if isinstance(part, FusedMultiTransformer):
            hidden, step, _ = arguments
            own.arguments.append([hidden.numpy(), Step(*[None if each is None else each.numpy() for each in step])])
        else:
            own.arguments.append([argument.numpy() for argument in arguments])
            own.outputs = own.outputs or [[]]
            own.outputs[0].append(output.numpy())

    with ExitStack() as hooks:
        for path, part in parts.items():
            hooks.callback(part.register_forward_post_hook(functools.partial(note, path)).remove)
        observation = probe.observe(runner)
    for path, own in calls.items():
        if isinstance(stack := parts[path], FusedMultiTransformer):
            hidden, steps = map(list, zip(*own.arguments, strict=True))
            for layer in range(stack.spec.layers):
                hidden = run_layer(stack, layer, hidden, steps)
                own.outputs.append(hidden)
    return Trace(observation, _tables(runner), calls)


def replay(runner: DynamicRunner, trace: Trace) -> Iterator[tuple[str, float]]:
    """Each part's name and its difference from the trace, in the order in which they compute."""
    for name, rows in _tables(runner).items():
        yield name, difference(rows, trace.tables[name])
    parts = model_parts(runner)
    for path, own in trace.calls.items():
        part = parts[path]
        if isinstance(part, FusedMultiTransformer):
            given, steps = map(list, zip(*own.arguments, strict=True))
            for layer, expected in enumerate(own.outputs):
                actual = run_layer(part, layer, given, steps)
                yield part_name(path, part, layer), difference(*map(np.concatenate, (actual, expected, given)))
                given = expected
        else:
            place, measure = runner.backend.place, logit_difference if path == "head" else difference
            with computing_on(runner.backend):
                actual = [part(*[as_tensor(each, place) for each in call]).numpy() for call in own.arguments]
            yield part_name(path, part), measure(np.concatenate(actual), np.concatenate(own.outputs[0]))


def _tables(runner: DynamicRunner) -> dict[str, Array]:
    """Every row of the tables that are looked up in, each projected onto a few random directions to keep it small."""
    sketches = {}
    for name, table in looked_up_tables(runner).items():
        directions = np.random.default_rng(0).normal(size=(table.spec.inputs, _TABLE_SKETCH))
        ids = np.arange(table.spec.outputs, dtype=np.int32)
        chunks = np.split(ids, range(_TABLE_ROWS_AT_ONCE, len(ids), _TABLE_ROWS_AT_ONCE))
        rows = (table.look_up(as_tensor(chunk, runner.backend.place)).numpy() for chunk in chunks)
        with computing_on(runner.backend):
            sketches[name] = np.concatenate([each @ directions for each in rows])
    return sketches
