"""The released names, parameters, flags and routes are all still there."""

import json

import pytest

from paddle_infer import Engine
from tests.release.frozen_sets import WHOLE_SETS
from tests.release.interface import breaks, function_facts, list_interface

# None still means 512 on the CPU.
RESPELT = {f"defaults {name} to 512": f"defaults {name} to None" for name in ("step_tokens", "--step-tokens")}


@pytest.mark.parametrize("root", WHOLE_SETS, ids=lambda root: root.name)
def test_nothing_released_is_gone_or_moved(root):
    listing = json.loads((root / "interface.json").read_text())
    released = {part: [RESPELT.get(fact, fact) for fact in facts] for part, facts in listing.items()}
    assert breaks(released, list_interface(Engine.from_pretrained(root / "checkpoint", device="cpu"))) == []


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0: ..., []),
        (lambda a=0, b=1, c=2: ..., []),
        (lambda a, new=0, b=1, *, c=2: ..., ["f no longer takes b at position 2"]),
        (lambda a, *, b=1, c=2: ..., ["f no longer takes b at position 2"]),
        (lambda a, /, b=1, *, c=2: ..., ["f no longer takes a by keyword"]),
        (lambda a, b=5, *, c=2: ..., ["f no longer defaults b to 1"]),
        (lambda a, b=1: ..., ["f no longer takes c by keyword", "f no longer defaults c to 2"]),
        (lambda a, b=1, *, c=2, new: ..., ["f now requires new"]),
    ],
)
def test_only_what_would_stop_a_caller_is_a_break(changed, expected):
    assert breaks({"f": function_facts(lambda a, b=1, *, c=2: ...)}, {"f": function_facts(changed)}) == expected
