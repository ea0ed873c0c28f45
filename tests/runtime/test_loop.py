"""The loop program, run on `paddle.inference` alone, against the engine."""

import functools
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import paddle
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import CheckpointError, Engine, ExportError, Prompt, RequestError, SamplingParams
from paddle_infer.engine.requests.generation import SamplingRequest
from paddle_infer.ops import load_native_ops
from paddle_infer.runtime.export.loop import graph
from tests.support.checkpoints import save_tiny
from tests.support.command import ROOT, assert_refused, run_command, run_python
from tests.support.oracle import random_prompts, reference_greedy, reference_logits
from tests.support.vision import build, mixed_prompts, reference_inputs

TEXT = [("opt", "float32", "cpu"), ("phi", "float32", "portable"), ("phi", "int4", "cpu"), ("opt", "uint4", "cpu")]
INTEGERS = ("max_new_tokens", "min_new_tokens", "top_k")
FLOATS = ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
UNIFORMS = np.random.default_rng(0).random(96, np.float32)
GREEDY = SamplingParams(max_new_tokens=6)


def load_program(folder, program, weights):
    config = paddle.inference.Config(f"{folder}/{program}.json", f"{folder}/{weights}.pdiparams")
    config.enable_custom_passes([], True)
    config.delete_pass("constant_folding_pass")
    config.disable_onednn()
    config.disable_glog_info()
    return paddle.inference.create_predictor(config)


class Loop:
    def __init__(self, checkpoint, reference, weights, backend):
        self.checkpoint, self.reference, self.folder = checkpoint, reference, checkpoint.with_name("export")
        self.engine = Engine.from_pretrained(checkpoint, weights, backend, threads=1)
        self.engine.export(self.folder, loop=True)
        self.card = json.loads((self.folder / "paddle_infer.json").read_text())["model"]
        self.predictor = load_program(self.folder, "loop", "model")

    def __call__(self, prompts, params, **changes):
        """`params` are for each row. The padding is no token, so reading it would be noticed."""
        width = max(map(len, prompts)) + 1
        inputs = {
            "input_ids": np.int32([prompt + [10**6] * (width - len(prompt)) for prompt in prompts]),
            "lengths": np.int32([len(prompt) for prompt in prompts]),
            "stop_token_ids": np.int32([*self.card["eos_token_ids"], *params[0].stop_token_ids]),
            "uniforms": np.tile(UNIFORMS, (len(prompts), 1)),
            **{name: np.int32([getattr(each, name) for each in params]) for name in INTEGERS},
            **{name: np.float32([getattr(each, name) for each in params]) for name in FLOATS},
        } | changes
        outputs = self.predictor.run([paddle.to_tensor(inputs[name]) for name in self.predictor.get_input_names()])
        tokens, counts = (output.numpy() for output in outputs)
        assert tokens.dtype == counts.dtype == np.int32 and tokens.shape == (len(prompts), counts.max())
        assert all((row[count:] == -1).all() for row, count in zip(tokens, counts, strict=True))
        return [row[:count].tolist() for row, count in zip(tokens, counts, strict=True)]

    def expected(self, prompts, params):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(SamplingRequest, "_uniform", lambda _self, _sample, position: float(UNIFORMS[position]))
            return [result.token_ids for result in self.engine.generate(prompts, params)]


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    @functools.cache
    def make(family, weights, backend):
        checkpoint = tmp_path_factory.mktemp("loop") / "checkpoint"
        reference = save_tiny(checkpoint, family) if family in ("opt", "phi") else build(family, checkpoint)[1]
        return Loop(checkpoint, reference, weights, backend)

    return make


@pytest.fixture(params=TEXT, ids="-".join)
def loop(loops, request):
    return loops(*request.param)


@pytest.fixture(params=TEXT[:2], ids="-".join)
def exact_loop(loops, request):
    return loops(*request.param)


def test_greedy_tokens_of_a_ragged_batch_up_to_the_context(loop):
    prompts = random_prompts([30, 1, 96, 64, 93])
    params = [replace(GREEDY, max_new_tokens=count, ignore_eos=True) for count in (7, 12, 5, 1, 2**31 - 1)]
    tokens = loop(prompts, params, stop_token_ids=np.int32([-1]), uniforms=np.zeros((5, 1), np.float32))
    assert [len(row) for row in tokens] == [7, 12, 1, 1, 4]
    assert tokens == loop.expected(prompts, params)
    if loop.card["weights"] == "float32":
        assert tokens[0] == reference_greedy(loop.reference, prompts[0], 7)


def test_a_stop_token_ends_a_row_only_after_its_minimum(loop):
    prompts = random_prompts([9]) * 3
    stop = loop(prompts[:1], [GREEDY])[0][0]
    params = [replace(GREEDY, stop_token_ids=[stop], min_new_tokens=least) for least in (0, 1, 6)]
    tokens = loop(prompts, params)
    assert tokens[0] == [stop] and tokens[1][0] != stop and len(tokens[2]) == 6 and stop not in tokens[2]
    assert tokens == loop.expected(prompts, params)


def test_each_penalty_changes_the_tokens_as_the_engine_does(loop):
    prompts = random_prompts([40]) * 4
    changes = [{}, {"repetition_penalty": 0.25}, {"frequency_penalty": -1.5}, {"presence_penalty": -1.5}]
    params = [replace(GREEDY, max_new_tokens=12, **change) for change in changes]
    tokens = loop(prompts, params)
    assert tokens[0] not in tokens[1:]
    assert tokens == loop.expected(prompts, params)


ROWS = st.tuples(
    st.lists(st.integers(0, 210), min_size=1, max_size=40),
    st.builds(
        SamplingParams,
        max_new_tokens=st.integers(3, 7),
        min_new_tokens=st.integers(0, 3),
        stop_token_ids=st.just(range(0, 211, 7)),
        temperature=st.sampled_from([0, 0.5, 2, 1e-38, 1e35]),
        top_k=st.sampled_from([0, 1, 5, 1000]),
        top_p=st.sampled_from([1, 0.75, 2**-20]),
        min_p=st.sampled_from([0, 0.125]),
        repetition_penalty=st.sampled_from([1, 0.5, 1.5]),
        frequency_penalty=st.sampled_from([0, -1, 0.5]),
        presence_penalty=st.sampled_from([0, -2, 1]),
    ),
)


@settings(max_examples=15)
@given(rows=st.lists(ROWS, min_size=1, max_size=4))
def test_any_mix_of_settings_gives_the_engines_tokens(exact_loop, rows):
    prompts, params = map(list, zip(*rows, strict=True))
    if exact_loop.card["backend"] == "portable":  # On the host, top_p keeps all tokens whose weights round alike.
        params = [replace(each, top_p=1) if each.temperature > 2 else each for each in params]
    assert exact_loop(prompts, params) == exact_loop.expected(prompts, params)


def test_sampled_frequencies_are_those_of_transformers(exact_loop):
    prompt, draws = [5, 17], 400
    scores = torch.tensor(reference_logits(exact_loop.reference, prompt)[-1:]) / 0.7
    for warper in (transformers.TopKLogitsWarper(12), transformers.TopPLogitsWarper(0.8)):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].numpy() * draws
    params = SamplingParams(max_new_tokens=1, temperature=0.7, top_k=12, top_p=0.8)
    uniforms = np.random.default_rng(1).random((draws, 1), np.float32)
    uniforms[:2, 0] = 0, 1
    counts = np.bincount(np.ravel(exact_loop([prompt] * draws, [params] * draws, uniforms=uniforms)), minlength=211)
    kept = expected > 0
    assert kept.sum() > 2 and not counts[~kept].any()
    assert ((counts - expected)[kept] ** 2 / expected[kept]).sum() < 31.3  # Chi-squared, 11 degrees, p = 0.001.


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"input_ids": np.int32([[5, 6], [7, 211]])}, "input_ids must be from 0 to 210', res index 1"),
        ({"input_ids": np.int32([[-1, 6], [7, 8]])}, "input_ids must be from 0 to 210', res index 0"),
        ({"input_ids": np.int32([5, 6])}, "input_ids must be a matrix"),
        ({"input_ids": np.int64([[5, 6], [7, 8]])}, "int32.*int64"),
        ({"input_ids": np.ones((2, 97), np.int32), "lengths": np.int32([1, 97])}, "context of 96 tokens"),
        ({"input_ids": np.ones((2, 96), np.int32), "lengths": np.int32([1, 96])}, "min_new_tokens must fit"),
        ({"lengths": np.int32([2, 0])}, "lengths must be from 1"),
        ({"lengths": np.int32([2, 4])}, "lengths must be from 1"),
        ({"lengths": np.int32([[2], [2]])}, "lengths must be a vector"),
        ({"top_p": np.float32([1])}, "top_p must have as many rows"),
        ({"top_p": np.float32([1, 0])}, "top_p must be above 0"),
        ({"top_k": np.int32([0, -1])}, "top_k must be"),
        ({"min_p": np.float32([0, 2])}, "min_p must be"),
        ({"temperature": np.float32([0, np.nan])}, "temperature must be"),
        ({"max_new_tokens": np.int32([0, 6])}, "max_new_tokens must be at least 1"),
        ({"min_new_tokens": np.int32([0, 7])}, "min_new_tokens must be from 0 to max"),
        ({"stop_token_ids": np.int32([211])}, "stop_token_ids must be from"),
        ({"stop_token_ids": np.int32([])}, "stop_token_ids must be a vector that is not empty"),
        ({"stop_token_ids": np.int32(range(211))}, "stop_token_ids must leave"),
        ({"repetition_penalty": np.float32([1, 0])}, "repetition_penalty must be"),
        ({"frequency_penalty": np.float32([0, np.inf])}, "frequency_penalty must be"),
        ({"presence_penalty": np.float32([0, np.nan])}, "presence_penalty must be"),
        ({"uniforms": np.float32([[0.5] * 6, [1.5] * 6])}, "uniforms must be from 0 to 1"),
        ({"uniforms": np.float32([[0.5] * 5] * 2)}, "uniforms must have a column"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_input_is_named_and_the_next_call_works(loops, changes, cause):
    loop, prompts = loops(*TEXT[0]), [[5, 6], [7, 8]]
    params = [replace(GREEDY, min_new_tokens=2, temperature=1)] * 2
    with pytest.raises((RuntimeError, ValueError), match=cause):
        loop(prompts, params, **changes)
    assert loop(prompts, params) == loop.expected(prompts, params)


def test_a_bad_row_is_refused_though_the_check_op_tests_only_the_first(tmp_path, monkeypatch):
    def as_on_a_gpu(found, expected, *options, check=paddle._C_ops.accuracy_check):
        return paddle.logical_and(check(found[:1], expected[:1], *options), found == expected)

    monkeypatch.setattr(paddle._C_ops, "accuracy_check", as_on_a_gpu)
    loop = Loop(tmp_path / "model", save_tiny(tmp_path / "model", "opt"), "float32", "cpu")
    with pytest.raises((RuntimeError, ValueError), match="top_k must be at least 0"):
        loop([[5, 6], [7, 8]], [GREEDY] * 2, top_k=np.int32([0, -1]))


def image_batch(loop, family, folder):
    """The engine's prompts, the processor's ids for them, and the loop's image inputs from the vision program."""
    prompts, vision = mixed_prompts(family, folder), load_program(loop.folder, "vision", "vision")
    ids, features = [], []
    for prompt in prompts:
        inputs = reference_inputs(loop.reference, prompt.text, prompt.images)
        ids.append(inputs["input_ids"][0].tolist())
        tiles = inputs["pixel_values"].numpy().reshape(-1, 3, 24, 24) if prompt.images else ()
        features.append([row for tile in tiles for row in vision.run([paddle.to_tensor(tile)])[0].numpy()])
    rows = np.float32([row for each in features for row in each])
    return prompts, ids, {"image_features": rows, "image_lengths": np.int32(list(map(len, features)))}


@pytest.mark.parametrize(
    ("family", "weights", "backend"),
    [
        ("blip-2", "float32", "cpu"),
        ("paligemma2", "bfloat16", "cpu"),
        ("idefics3", "int8", "cpu"),
    ],
)
def test_images_give_the_engines_tokens(loops, tmp_path, family, weights, backend):
    loop = loops(family, weights, backend)
    prompts, ids, images = image_batch(loop, family, tmp_path)
    params = [replace(GREEDY, repetition_penalty=1 + row % 2, min_new_tokens=3) for row in range(len(prompts))]
    expected = loop.expected(prompts, params)
    assert loop(ids, params, **images) == expected

    # The first three prompts have their image first, or none.
    unmarked = [[token for token in row if token != loop.card["vision"]["image_token_id"]] for row in ids[:3]]
    if family == "idefics3":
        with pytest.raises(RuntimeError, match="once for each of its image_lengths'"):
            loop(unmarked + ids[3:], params, **images)
    else:
        assert loop(unmarked + ids[3:], params, **images) == expected
    none = {"image_features": images["image_features"][:1], "image_lengths": np.int32([0])}
    assert loop(ids[1:2], params[1:2], **none) == expected[1:2]


def test_bad_image_inputs_are_named(loops):
    loop = loops("blip-2", "float32", "cpu")
    marker, features = loop.card["vision"]["image_token_id"], np.ones((7, 54), np.float32)
    for ids, rows, length, cause in [
        ([5], features, 6, "must add up"),
        ([5], features, -1, "image_lengths must be from 0"),
        ([5], features[:, 1:].copy(), 7, "must have 54 columns"),
        ([5], features * np.nan, 7, "image_features must be finite"),
        ([marker, 5], features, 7, "once for each"),
        ([marker, 5], features, 0, "once for each"),
        ([5] * 506, features, 7, "context of 512"),
        ([5], features * 2e38, 7, "logits are not finite"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            loop([ids], [GREEDY], image_features=rows, image_lengths=np.int32([length]))


def test_cross_attention_is_refused_by_name(tmp_path):
    build("idefics", tmp_path / "checkpoint")
    outcome = run_command("export", "--model", tmp_path / "checkpoint", "--loop", "--output", tmp_path / "export")
    assert_refused(outcome, "idefics", "without the loop")
    assert not (tmp_path / "export").exists()


def test_the_documented_example(exact_loop, tmp_path):
    example, _ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/programs.md").read_text(), re.DOTALL)
    native = exact_loop.card["backend"] == "cpu"
    (tmp_path / "loop.py").write_text(example + f"assert ('paddle_infer' in sys.modules) == {native}\n")
    prompts = random_prompts([28, 2])
    outcome = run_python("loop.py", exact_loop.folder, *(" ".join(map(str, each)) for each in prompts), cwd=tmp_path)
    assert outcome.code == 0, outcome.err
    assert json.loads(outcome.out) == exact_loop.expected(prompts, SamplingParams(max_new_tokens=8))


def test_the_command_writes_a_folder_that_the_engine_runs_too(loops, tmp_path):
    loop, folder = loops(*TEXT[0]), tmp_path / "export"
    shutil.copytree(loop.folder, folder)
    outcome = run_command("export", "--model", loop.checkpoint, "--weights", "float16", "--loop", "--output", folder)
    assert outcome.code == 0 and "with the loop program" in outcome.err
    assert [file.name for file in folder.glob("*.pdiparams")] == ["model.pdiparams"]
    prompts = [Prompt(token_ids=[5, 6])]
    expected = Engine.from_pretrained(loop.checkpoint, "float16").generate(prompts, GREEDY)
    assert Engine.from_pretrained(folder).generate(prompts, GREEDY) == expected
    (folder / "loop.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"loop\.json is cut off"):
        Engine.from_pretrained(folder)


def test_a_loop_that_misplaces_its_cache_is_not_kept(loops, tmp_path, monkeypatch):
    def overlapping(longest, card, allocate=graph._allocate):
        cache, tables = allocate(longest, card)
        return cache, tables * 0

    engine = loops(*TEXT[0]).engine
    monkeypatch.setattr(graph, "_allocate", overlapping)
    with pytest.raises(ExportError, match="loop program's tokens differ"):
        engine.export(tmp_path / "export", loop=True)
    assert not any(tmp_path.iterdir())


def test_load_native_ops_checks_its_threads():
    with pytest.raises(RequestError, match="threads"):
        load_native_ops(threads=0)
