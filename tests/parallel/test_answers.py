"""Two real ranks against one, and against Transformers. Starting ranks is slow, so all these tests share a pair."""

import json
import logging
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from paddle_infer import BackendError, CheckpointError, Engine, ExportError, RequestError, SamplingParams
from paddle_infer.runtime.export import manifest
from paddle_infer.runtime.export.signature import check_agreement
from paddle_infer.runtime.parallel import runner
from paddle_infer.specs import Shard
from tests.support import rank_faults
from tests.support.chat_model import save_chat_model
from tests.support.checkpoints import ABSENT, edit_json, edit_tensors, save_tiny
from tests.support.command import assert_refused, run_command
from tests.support.oracle import random_prompts, reference_logits, relative_error
from tests.support.paddleocr import assert_reads_as_transformers
from tests.support.phi3 import assert_follows_the_switch, save_phi3
from tests.support.vision import assert_matches_transformers, build, mixed_prompts, random_image

PROMPTS = random_prompts([1, 37, 70])
EVEN_HEADS = {
    "opt": {"hidden_size": 44, "num_attention_heads": 4},
    "phi": {"hidden_size": 80, "num_attention_heads": 4},
    "llama": {},
}
EVEN_IDEFICS = {"hidden_size": 56, "num_attention_heads": 4, "perceiver_config": {"resampler_n_heads": 4}}


@pytest.fixture(scope="module", autouse=True)
def group(loopback_only):
    shared = runner.start_group(2, None)
    with mock.patch.object(runner, "start_group", lambda *_: shared), mock.patch.object(shared, "close"):
        yield shared
    shared.close()


@pytest.fixture
def break_ranks(group):
    yield group.call
    group.call(rank_faults.mend)


@pytest.fixture(scope="module")
def one(tiny_folder):
    return Engine.from_pretrained(tiny_folder, "float32")


@pytest.fixture(scope="module")
def two(tiny_folder):
    return Engine.from_pretrained(tiny_folder, "float32", tensor_parallel=2, step_tokens=48)


@pytest.fixture(scope="module")
def export(two, tmp_path_factory):
    two.export(folder := tmp_path_factory.mktemp("export"))
    return folder


def assert_same_logits(engine, expected, limit=2e-5):
    for actual, wanted in zip(engine.logits(PROMPTS), expected, strict=True):
        assert relative_error(actual, wanted) < limit


@pytest.mark.parametrize("family", EVEN_HEADS)
def test_two_ranks_give_one_ranks_logits(family, tmp_path):
    model = save_tiny(tmp_path / "model", family, **EVEN_HEADS[family])
    whole = Engine.from_pretrained(tmp_path / "model", "float32")
    split = Engine.from_pretrained(tmp_path / "model", "float32", tensor_parallel=2, step_tokens=48)
    split.export(tmp_path / "export")
    exported = Engine.from_pretrained(tmp_path / "export")
    assert (exported.info.exported, exported.info.tensor_parallel, split.info.exported) == (True, 2, False)
    assert exported.info.weight_bytes == split.info.weight_bytes < 2 * whole.info.weight_bytes
    for engine in (split, exported):
        assert_same_logits(engine, whole.logits(PROMPTS))
        assert_same_logits(engine, [reference_logits(model, prompt) for prompt in PROMPTS])


def test_both_rotary_tables(tmp_path):
    reference = save_phi3(tmp_path)
    assert_follows_the_switch(Engine.from_pretrained(tmp_path, "float32", tensor_parallel=2), reference)


def test_idefics(tmp_path, break_ranks):
    model, processor = build("idefics", tmp_path / "model", **EVEN_IDEFICS)
    whole = Engine.from_pretrained(tmp_path / "model", "float32")
    split = Engine.from_pretrained(tmp_path / "model", "float32", tensor_parallel=2, step_tokens=48)
    split.export(tmp_path / "export")
    engines = [whole, split, Engine.from_pretrained(tmp_path / "export")]
    assert_matches_transformers(engines, model, processor, mixed_prompts("idefics", tmp_path))
    expected, *others = (engine.embed_images([random_image(9)]) for engine in engines)
    assert all(relative_error(each, expected) < 2e-5 for each in others)
    assert {path.name for path in (tmp_path / "export").glob("vision*")} == {
        f"vision-rank{rank}.{kind}" for rank in (0, 1) for kind in ("json", "pdiparams")
    }


def test_images_that_become_embeddings(tmp_path):
    model, processor = build("paligemma", tmp_path)
    engine = Engine.from_pretrained(tmp_path, "float32", tensor_parallel=2)
    assert_matches_transformers([engine], model, processor, mixed_prompts("paligemma", tmp_path))


def test_a_tower_of_patches_loaded_and_exported(tiny_paddleocr, tmp_path):
    folder, model, processor = tiny_paddleocr
    engine = Engine.from_pretrained(folder, "float32", tensor_parallel=2)
    engine.export(tmp_path / "export")
    assert_reads_as_transformers([engine, Engine.from_pretrained(tmp_path / "export")], model, processor, new_tokens=3)


# Ranks sum in another order, which can tip the rounding of a 16-bit value in the cache or of a product's input.
@pytest.mark.parametrize(("weights", "limit"), [("float16", 2**-9), ("bfloat16", 2**-6)])
def test_16_bit_weights_are_summed_in_float32(tiny_folder, weights, limit):
    expected = Engine.from_pretrained(tiny_folder, weights).logits(PROMPTS)
    assert_same_logits(Engine.from_pretrained(tiny_folder, weights, tensor_parallel=2), expected, limit)


def test_stock_ops(tiny_folder, one):
    engine = Engine.from_pretrained(tiny_folder, "float32", "portable", tensor_parallel=2)
    assert engine.info.backend == "portable"
    assert_same_logits(engine, one.logits(PROMPTS))


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "n": 2},
        {"temperature": 0.9, "top_k": 20, "n": 3, "seed": 5, "repetition_penalty": 1.3},
        {"speculate": True, "top_logprobs": 2},
    ],
    ids=["beams", "sampling", "speculation"],
)
def test_decoding(one, two, options):
    params = SamplingParams(max_new_tokens=12, ignore_eos=True, logprobs=True, **options)
    for actual, expected in zip(two.generate(PROMPTS, params), one.generate(PROMPTS, params), strict=True):
        for found, wanted in zip([actual, *actual.candidates], [expected, *expected.candidates], strict=True):
            assert found.token_ids == wanted.token_ids
            np.testing.assert_allclose(found.logprobs, wanted.logprobs, atol=1e-4)


def test_scores_and_streams_from_several_threads(one, two):
    params = SamplingParams(max_new_tokens=8, ignore_eos=True)
    with ThreadPoolExecutor(4) as threads:
        scores = threads.submit(two.score, PROMPTS, [[5, 6]] * 3)
        streamed = threads.map(lambda prompt: list(two.stream(prompt, params))[-1].result.token_ids, PROMPTS)
        assert list(streamed) == [result.token_ids for result in one.generate(PROMPTS, params)]
    np.testing.assert_allclose(scores.result(), one.score(PROMPTS, [[5, 6]] * 3), atol=1e-4)


def test_cpu_ranks_sum_without_the_op_that_a_gpu_build_breaks(one, two, break_ranks):
    break_ranks(rank_faults.forbid_the_eager_op)
    assert_same_logits(two, one.logits(PROMPTS))


def test_the_warnings_of_ranks_reach_the_logger_once(group, caplog):
    warning = b"paddle-infer: warning: "
    with caplog.at_level("WARNING", "paddle_infer"):
        group.call(rank_faults.write_to_stderr, [b"noise\n" + warning + b"on both\n"] * 2)
        group.call(rank_faults.write_to_stderr, [b"not a " + warning + b"line\n", warning + b"in two"])
        assert caplog.messages == ["Rank 0 of 2: on both"]
        group.call(rank_faults.write_to_stderr, [warning + b"on both\n", b" writes \xff\n"])
    assert caplog.record_tuples[1:] == [("paddle_infer", logging.WARNING, "Rank 1 of 2: in two writes \ufffd")]


def test_a_ranks_lack_of_memory_keeps_its_type(group):
    with pytest.raises(BackendError, match="too little") as raised:
        group.call(rank_faults.run_out_of_memory)
    assert isinstance(raised.value, MemoryError)


def test_threads_and_the_cache_are_totals(tiny_folder):
    info = Engine.from_pretrained(tiny_folder, threads=5, cache_bytes=1 << 20, tensor_parallel=2).info
    whole = Engine.from_pretrained(tiny_folder, cache_bytes=1 << 20).info
    assert (info.threads, info.cache_bytes, whole.tensor_parallel) == (4, whole.cache_bytes, 1)


def test_a_ranks_load_error_is_the_usual_one(tiny_folder, tmp_path):
    def spoil_the_last_row(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][-1, 0] = float("nan")
        return tensors

    edit_tensors(shutil.copytree(tiny_folder, tmp_path / "model"), spoil_the_last_row)
    messages = []
    for ranks in (1, 2):
        with pytest.raises(CheckpointError, match="non-finite") as raised:
            Engine.from_pretrained(tmp_path / "model", tensor_parallel=ranks)
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("which", [0, 3])
def test_an_export_that_lost_an_all_reduce_is_not_kept(two, tmp_path, break_ranks, which):
    break_ranks(rank_faults.lose_a_traced_all_reduce, which)
    with pytest.raises(ExportError, match="logits differ"):
        two.export(tmp_path / "export")
    assert not any(tmp_path.iterdir())


def test_ctrl_c_leaves_the_engine_usable(one, two, tmp_path, break_ranks):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        break_ranks(rank_faults.signal_in_step, 1, 2, signal.SIGINT, os.getpid())
        with pytest.raises(KeyboardInterrupt):
            two.generate(PROMPTS, SamplingParams(max_new_tokens=200, ignore_eos=True))
        break_ranks(rank_faults.signal_while_saving, signal.SIGINT, os.getpid())
        with pytest.raises(KeyboardInterrupt):
            two.export(tmp_path / "export")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_same_logits(two, one.logits(PROMPTS))
    assert not any(tmp_path.iterdir()) and two.info.cache_blocks_held == 0


def test_format_2(export):
    """Folders that users hold depend on all of this. tests/runtime/test_format.py pins the rest."""
    content = json.loads((export / "paddle_infer.json").read_text())
    released = {"format_version", "tensor_parallel", "written_by", "block_tokens", "model", "files"}
    assert content.keys() == released | {"requires", "programs", "checksums", "section_checksums"}
    assert "tensor_parallel" in content["requires"]
    assert (content["format_version"], content["tensor_parallel"]) == (2, 2)
    programs = [f"model-rank{rank}.{kind}" for rank in (0, 1) for kind in ("json", "pdiparams")]
    assert list(content["files"]) == ["generation_config.json", *programs]
    assert content["model"]["cache"]["block_shape"][0] == 1  # One rank's, of the model's two KV heads.
    assert "all_reduce" in (export / "model-rank1.json").read_text()


def test_an_export_runs_only_with_its_own_ranks(export, one, tmp_path):
    assert Engine.from_pretrained(export, tensor_parallel=2).info.tensor_parallel == 2
    for ranks in (1, 4):
        with pytest.raises(RequestError, match=f"tensor_parallel=2, so it cannot run with {ranks}"):
            Engine.from_pretrained(export, tensor_parallel=ranks)
    one.export(folder := shutil.copytree(export, tmp_path / "export"))
    assert manifest.read_manifest(folder).ranks == 1 and not list(folder.glob("*rank*"))
    with pytest.raises(RequestError, match="tensor_parallel=1, so it cannot run with 2"):
        Engine.from_pretrained(folder, tensor_parallel=2)


def test_damaged_exports(export, two, tmp_path):
    folder = shutil.copytree(export, tmp_path / "export")
    weights = bytearray((folder / "model-rank1.pdiparams").read_bytes())
    weights[-1] ^= 1
    (folder / "model-rank1.pdiparams").write_bytes(weights)
    with pytest.raises(CheckpointError, match=r"model-rank1\.pdiparams is damaged"), two._runner.beside(folder):
        pass
    check_agreement(folder, manifest.read_manifest(folder), Shard(1, 2))
    os.truncate(folder / "model-rank1.pdiparams", 100)
    with pytest.raises(CheckpointError, match=r"model-rank1\.pdiparams is cut off"):
        Engine.from_pretrained(folder)
    for ranks in (ABSENT, 1, 3, "2", True, 10**6):
        edit_json(folder / "paddle_infer.json", tensor_parallel=ranks)
        with pytest.raises(CheckpointError, match="damaged"):
            Engine.from_pretrained(folder)


def test_what_does_not_combine_is_refused_by_name(two, tiny_folder, export, tmp_path):
    with pytest.raises(ExportError, match="loop and tensor_parallel"):
        two.export(tmp_path, loop=True)
    with pytest.raises(ExportError, match="an export already"):
        Engine.from_pretrained(export).export(tmp_path)
    with pytest.raises(RequestError, match="from_model cannot take tensor_parallel"):
        Engine.from_model(object(), tensor_parallel=2)
    assert_refused(run_command("export", "--output", tmp_path, "--loop", "--tensor-parallel", 2), "loop and tensor")
    assert_refused(run_command("verify", "--model", tiny_folder, "--tensor-parallel", 2), "--tensor-parallel")
    assert_refused(run_command("verify", "--model", export), "--tensor-parallel")
    assert_refused(run_command("verify", "--model", tiny_folder, "--export", export), "--tensor-parallel")


def test_info_names_an_exports_ranks(export):
    shown = run_command("info", "--model", export, "--threads", 2).out
    assert "ranks:           2\n" in shown and "1 in each rank" in shown


def test_checking_an_export_leaves_no_copy_in_the_ranks(two, group, tmp_path):
    before = group.call(rank_faults.count_held)
    two.export(tmp_path)
    assert group.call(rank_faults.count_held) <= before


def test_a_grammar_and_biases_reach_the_rank_that_samples(tmp_path):
    save_chat_model(tmp_path)
    modes = [{"speculate": True}, {"temperature": 1.3, "seed": 1, "n": 2}, {"num_beams": 2}]
    params = [SamplingParams(regex="[a-z]{4}xyz[0-9]", logit_bias={70: 3}, **mode) for mode in modes]
    one, two = (Engine.from_pretrained(tmp_path, "float32", tensor_parallel=ranks) for ranks in (1, 2))
    assert two.generate(PROMPTS, params) == one.generate(PROMPTS, params)
