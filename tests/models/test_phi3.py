"""Phi-3 against Transformers: its variants, and both sides of its switch of rotary tables.

Transformers chooses one table for a batch, so it is given each sequence alone.
"""

import json

import numpy as np
import paddle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import CheckpointError, Engine, FusedCausalLM, Prompt, SamplingParams
from paddle_infer.checkpoint.contents import read_checkpoint
from paddle_infer.generation.prompt_lookup import PromptLookup
from paddle_infer.models.loader import plan_model
from paddle_infer.ops.selection import select_backend
from tests.models.test_variants import TOLERANCE, assert_matches
from tests.nn.test_forward import SPECS
from tests.runtime.test_loop import Loop
from tests.support.checkpoints import ABSENT, edit_json
from tests.support.command import run_command
from tests.support.oracle import load_reference, random_prompts, reference_greedy, reference_logits, relative_error
from tests.support.phi3 import LONGROPE, PROMPTS, SWITCH, assert_follows_the_switch, greedy, save_phi3
from tests.support.shards import PROMPT, Ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_phi3(folder := tmp_path_factory.mktemp("phi3") / "checkpoint")
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    return load_reference(folder)


def load(folder, backend="auto", **options):
    return Engine.from_pretrained(folder, "float32", backend, threads=1, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"rope_parameters": {"rope_type": "default"}, "sliding_window": 7, "num_key_value_heads": 6},
        {"rope_parameters": LONGROPE | {"factor": 3.0}, "tie_word_embeddings": True, "hidden_act": "gelu"},
        {"rope_parameters": LONGROPE | {"attention_factor": 0.8}, "sliding_window": 33, "rms_norm_eps": 0.1},
    ],
    ids=["one table", "factor", "attention factor"],
)
def test_variant(tmp_path, options):
    assert_matches(tmp_path, save_phi3(tmp_path, **options))


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_the_first_configs_have_other_names_for_longrope(tmp_path, name):
    reference = save_phi3(tmp_path)
    scaling = {"type": name, "short_factor": LONGROPE["short_factor"], "long_factor": LONGROPE["long_factor"]}
    edit_json(tmp_path / "config.json", rope_parameters=ABSENT, rope_scaling=scaling, partial_rotary_factor=0.75)
    assert_matches(tmp_path, reference)


def test_a_context_within_the_original_one_has_no_switch(tmp_path):
    save_phi3(tmp_path)
    edit_json(tmp_path / "config.json", original_max_position_embeddings=ABSENT)  # It is then 4096.
    assert_matches(tmp_path, load_reference(tmp_path))
    plan = plan_model(read_checkpoint(tmp_path), select_backend("portable"), "float32")
    assert plan.blueprint.spec.transformer.rotary_switch is None


@pytest.mark.parametrize(
    ("key", "value"), [("long_factor", [1.0]), ("long_factor", None), ("long_mscale", 1.2), ("rope_type", "linear")]
)
def test_bad_scalings_are_refused_by_name(tmp_path, key, value):
    save_phi3(tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters=LONGROPE | {key: value})
    with pytest.raises(CheckpointError, match=f"rope_parameters.{key} is"):
        load(tmp_path)


def test_each_sequence_takes_its_own_table(folder, reference, backend):
    assert_follows_the_switch(load(folder, backend), reference)


def test_crossing_the_switch_gives_the_tokens_of_transformers_generate(folder, reference):
    (prompt,) = random_prompts([SWITCH - 3])
    for options in ({}, {"num_beams": 3}):
        options |= {"max_new_tokens": 9, "min_new_tokens": 9}
        expected = reference.generate(torch.tensor([prompt]), do_sample=False, **options)
        (result,) = load(folder).generate([prompt], SamplingParams(**options))
        assert result.token_ids == expected[0, len(prompt) :].tolist()


@settings(max_examples=8)
@given(
    lengths=st.lists(st.integers(SWITCH - 8, SWITCH + 2), min_size=2, max_size=4),
    step_tokens=st.sampled_from([7, 50]),
    blocks=st.sampled_from([2, 3, 20]),
)
def test_chunks_preemption_and_shared_prefixes(folder, reference, lengths, step_tokens, blocks):
    """All prompts share their first block, whose keys differ between the tables."""
    (text,) = random_prompts([SWITCH + 2])
    prompts, block_bytes = [text[:length] for length in lengths], load(folder)._runner.block_bytes
    engine = load(folder, step_tokens=step_tokens, cache_bytes=blocks * block_bytes)
    for prompt, result in zip(prompts, engine.generate(prompts, greedy(7)), strict=True):
        assert result.token_ids == reference_greedy(reference, prompt, 7)


def test_a_right_draft_stops_at_the_switch(folder, reference, monkeypatch):
    (prompt,) = random_prompts([SWITCH - 4])
    tokens = prompt + reference_greedy(reference, prompt, 12)
    monkeypatch.setattr(PromptLookup, "draft", lambda _, known, most: tokens[len(known) :][: min(most, 6)])
    (result,) = load(folder).generate([prompt], greedy(12, speculate=True))
    assert prompt + result.token_ids == tokens


def test_scores_take_the_table_of_all_that_is_fed(folder, reference):
    engine = load(folder, step_tokens=16)
    for tokens in random_prompts([SWITCH + 1, SWITCH + 2]):
        logprobs = torch.tensor(reference_logits(reference, tokens[:-1])).log_softmax(-1).numpy()
        expected = logprobs[np.arange(4, len(tokens) - 1), tokens[5:]]
        np.testing.assert_allclose(engine.score([tokens[:5]], [tokens[5:]])[0], expected, atol=1e-4)


def test_a_prompt_of_embeddings_crosses_the_switch(folder, reference):
    (prompt,) = random_prompts([SWITCH - 1])
    embeds = reference.get_input_embeddings().weight.detach().numpy()[prompt]
    (result,) = load(folder).generate([Prompt(embeds=embeds)], greedy(5))
    assert result.token_ids == reference_greedy(reference, prompt, 5)


@pytest.mark.parametrize("traced", [False, True])
def test_the_layer_gives_each_row_its_own_table(folder, reference, traced):
    layer = FusedCausalLM.from_pretrained(folder, "float32", threads=1, device="cpu")
    layer = paddle.jit.to_static(layer, input_spec=SPECS, full_graph=True) if traced else layer
    rows = [PROMPTS[0], [], *PROMPTS[1:]]
    ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        ids[index, ids.shape[1] - len(row) :], mask[index, ids.shape[1] - len(row) :] = row, 1
    logits = layer(paddle.to_tensor(ids), paddle.to_tensor(mask)).numpy()
    for found, row in zip(logits, rows, strict=True):
        assert not row or relative_error(found[-len(row) :], reference_logits(reference, row)) < TOLERANCE


def test_ranks_cut_the_fused_matrices(tmp_path, backend):
    reference = save_phi3(tmp_path, hidden_size=98, num_attention_heads=12, num_key_value_heads=6)
    logits = Ranks(3, select_backend(backend)).logits(tmp_path)
    assert relative_error(logits[: len(PROMPT)], reference_logits(reference, PROMPT)) < TOLERANCE


@pytest.mark.parametrize("ops", ["cpu", "portable"])
def test_exports_and_their_loops(folder, reference, ops):
    loop = Loop(folder, reference, "float32", ops)
    assert_follows_the_switch(Engine.from_pretrained(loop.folder, threads=1), reference)
    counts = [6, 2, 7, 3, 6]
    params = [SamplingParams(max_new_tokens=count) for count in counts]
    expected = [reference_greedy(reference, *each) for each in zip(PROMPTS, counts, strict=True)]
    assert loop(PROMPTS, params, stop_token_ids=np.int32([-1])) == expected
    manifest = json.loads((loop.folder / "paddle_infer.json").read_text())
    assert (manifest["format_version"], manifest["model"]["rotary_switch"]) == (3, SWITCH)
    assert "long_rotary" in manifest["requires"]


def test_verify(folder):
    outcome = run_command("verify", "--model", folder, "--weights", "float32", "--threads", 1, "--tokens", 100)
    assert outcome.code == 0, outcome
