"""No value in a config ends in a traceback, or has anything built that the tensors do not bear out."""

import contextlib
import copy
import json
import math
import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import CheckpointError, Engine, Prompt, RequestError
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.errors import NumericalError
from paddle_infer.models.rotary import read_rotary
from tests.support.checkpoints import TINY, edit_json, save_tiny
from tests.support.t5 import save_t5
from tests.support.vision import FAMILIES, build, random_image

NUMBERS = [0, 1, 2, -1, 2**24, 2**31, 2**70, 10**400, 0.5, 1.0, 1 + 1e-15, 5e-324, 1e-30, 1e-6, 1e6, 1e30, 1e308]
VALUES = st.sampled_from([*NUMBERS, math.inf, math.nan, None, True, "1", [], [1], [[]], {}, {"a": 1}])
ORIGINAL = "original_max_position_embeddings"


@pytest.fixture(scope="module", params=[*TINY, "t5", *FAMILIES])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param in TINY:
        save_tiny(folder, request.param)
    elif request.param == "t5":
        save_t5(folder)
    else:
        build(request.param, folder)
        for file in folder.glob("tokenizer*") if request.param.startswith("paligemma") else ():
            file.unlink()  # Its processor adds a thousand tokens at each load.
    return folder


def options(values, path=()):
    for key, value in values.items():
        yield (*path, key), value
        if isinstance(value, dict):
            yield from options(value, (*path, key))


@contextlib.contextmanager
def changed(file, path, value):
    original = file.read_text()
    section = content = json.loads(original)
    for key in path[:-1]:
        section = section[key]
    section[path[-1]] = copy.deepcopy(value)
    file.write_text(json.dumps(content))
    try:
        yield
    finally:
        file.write_text(original)


def test_a_huge_size_is_refused_before_anything_is_built(saved):
    config = saved / "config.json"
    Engine.from_pretrained(saved)
    words = ("size", "dim", "layer", "head", "depth", "latents", "query_tokens", "n_embd", "n_inner", "n_positions")
    refused = set()
    for path, value in options(json.loads(config.read_text())):
        if type(value) is int and any(word in path[-1] for word in words):
            with changed(config, path, 2**24):
                tracemalloc.start()
                try:
                    Engine.from_pretrained(saved)
                except CheckpointError:
                    refused.add(path[-1])
                    assert tracemalloc.get_traced_memory()[1] < 4 << 20, path
                finally:
                    tracemalloc.stop()
    assert "vocab_size" in refused and refused & {"num_hidden_layers", "n_layer", "num_layers"}


def test_a_false_count_of_layers_is_named(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", num_hidden_layers=2**24)
    with pytest.raises(CheckpointError, match=r"num_hidden_layers is 16777216, .* missing .* model\.layers\.2\."):
        Engine.from_pretrained(tmp_path)


def test_any_value_of_any_option_runs_or_is_refused(saved):
    files = [file for file in (saved / "config.json", saved / "processor_config.json") if file.exists()]
    places = [(file, path) for file in files for path, _ in options(json.loads(file.read_text()))]
    prompt = Prompt(token_ids=[5, 6], images=[random_image(0)] * (len(files) - 1))

    @given(st.sampled_from(places), VALUES)
    @settings(max_examples=25)
    def check(place, value):
        with changed(*place, value), contextlib.suppress(CheckpointError, RequestError, NumericalError):
            [logits] = Engine.from_pretrained(saved, cache_bytes=1 << 20).logits([prompt])
            assert np.isfinite(logits).all()

    check()


SCALINGS = {
    "linear": {"factor": 2.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {
        "factor": 4.0,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1,
        "mscale_all_dim": 1,
        "attention_factor": None,
    },
    "longrope": {"factor": 4.0, "short_factor": 1, "attention_factor": None},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", SCALINGS)
@given(data=st.data())
@settings(max_examples=150)
def test_rotary_numbers_give_finite_angles_or_are_refused_by_name(kind, data):
    rope = {"rope_theta": 1e4, ORIGINAL: 64, "partial_rotary_factor": 1, **SCALINGS[kind]}
    changes = data.draw(st.dictionaries(st.sampled_from(list(rope)), st.sampled_from(NUMBERS), min_size=1, max_size=3))
    rope |= changes | {"rope_type": kind}
    rope["short_factor"] = [rope.get("short_factor")] * 5
    try:
        spec, context = read_rotary(Settings({"rope_parameters": rope}), 10, 2**24)
    except CheckpointError as error:
        assert any(f"rope_parameters.{key} is" in str(error) for key in (*changes, "high_freq_factor"))
    else:
        assert np.isfinite(np.float32(spec.frequencies) * np.float32(context)).all()
        assert np.isfinite(np.float32(spec.scale) ** 2)


@pytest.mark.parametrize(("kind", "key"), [("yarn", "rope_theta"), ("longrope", ORIGINAL)])
def test_one_is_refused_where_its_logarithm_divides(kind, key):
    rope = {"rope_type": kind, "factor": 4.0, "short_factor": [1] * 5}
    with pytest.raises(CheckpointError, match=f"config.json: {key} is 1,.*{kind}"):
        read_rotary(Settings({"rope_scaling": rope, key: 1}), 10, 512)
