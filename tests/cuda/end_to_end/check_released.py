"""Exports that releases wrote, for the CPU or for a GPU, still give their answers on the device."""

import pytest

from paddle_infer import Engine
from tests.release.answers import assert_engine_answers, assert_loop_answers, assert_step_answers
from tests.release.frozen_sets import exports

NATIVE = exports(lambda export: export.backend != "portable" and export.ranks == 1)


@pytest.mark.parametrize("export", NATIVE, ids=str)
def test_through_the_engine(export):
    engine = Engine.from_pretrained(export.folder)
    assert (engine.info.backend, engine.info.device) == ("cuda", "gpu:0")
    assert_engine_answers(engine, export)


@pytest.mark.parametrize("export", [export for export in NATIVE if "llama" in export.folder.name], ids=str)
def test_with_paddle_alone(export):
    """The ops may not unpack such a script's weights in place, so they take another path than for the engine."""
    assert_step_answers(export)
    if export.has_loop:
        assert_loop_answers(export)
