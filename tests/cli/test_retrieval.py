"""`embed` and `rerank`, against the engine's own calls, which other tests compare with sentence-transformers."""

import csv
import itertools
import json
import shutil
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import Engine
from paddle_infer.jobs.outputs.result_files import json_line
from paddle_infer.jobs.outputs.vectors import VectorLayout, stored_vector
from paddle_infer.jobs.worklists.prompts import PromptWorklist
from tests.support.checkpoints import edit_json
from tests.support.command import assert_refused, run_command
from tests.support.encoder_models import LIMIT, save_embedder, save_reranker

TEXTS = ["a red fox", "tea", "the long way round", "x", "no way"]
LONG = "z" * LIMIT


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_embedder(tmp_path_factory.mktemp("embedder"), prompts={"query": "q: "})
    return folder, Engine.from_pretrained(folder)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = save_reranker(tmp_path_factory.mktemp("reranker"))
    return folder, Engine.from_pretrained(folder)


@pytest.fixture
def embed(embedder):
    return lambda *flags, **options: run_command("embed", "--model", embedder[0], *flags, **options)


@pytest.fixture
def rerank(reranker):
    return lambda *flags: run_command("rerank", "--model", reranker[0], *flags)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def stopped_after(rows):
    add, calls = PromptWorklist.add, itertools.count()

    def add_or_stop(*arguments):
        if next(calls) == rows:
            raise KeyboardInterrupt
        add(*arguments)

    return mock.patch.object(PromptWorklist, "add", add_or_stop)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--prompt-name", "query", "--dimensions", 8], {"prompt_name": "query", "dimensions": 8}),
        (["--prompt", "so "], {"prompt": "so "}),
    ],
)
def test_every_output_has_the_engines_vectors(embed, embedder, tmp_path, flags, options):
    expected = embedder[1].embed(TEXTS, **options)
    printed = embed(*TEXTS, *flags)
    assert (printed.code, printed.err) == (0, "")
    assert_close([row["embedding"] for row in records(printed.out)], expected)
    assert embed(*TEXTS, *flags, "--output", tmp_path / "v.jsonl", "--table", tmp_path / "v.csv").code == 0
    assert (tmp_path / "v.jsonl").read_text() == printed.out
    assert_close([json.loads(row["embedding"]) for row in table(tmp_path / "v.csv")], expected)
    assert embed(*TEXTS, *flags, "--output", tmp_path / "v.npy").code == 0
    array = np.load(tmp_path / "v.npy")
    assert array.dtype == np.float32
    assert_close(array, expected)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["v.csv", "v.jsonl", "v.npy"]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=6))
def test_json_gives_back_the_same_float32(values):
    line = json_line(VectorLayout().shown({"embedding": stored_vector(np.float32(values))}))
    assert np.float32(json.loads(line)["embedding"]).tolist() == values


def test_failed_rows_keep_their_places(embed, embedder, tmp_path):
    (tmp_path / "in.csv").write_text(f"tokens,title,body\n1,{LONG},a\n2,b,c\n,,\n3,too few\n4,d,e\n")
    flags = "--input", tmp_path / "in.csv", "--template", "{title}: {body}", "--output", tmp_path / "v.npy"
    outcome = embed(*flags, "--table", tmp_path / "v.csv")
    assert outcome.code == 1
    assert all(words in outcome.err for words in ("set --truncate", "line 4 is blank", "are NaN", "2 failed"))
    array, rows = np.load(tmp_path / "v.npy"), table(tmp_path / "v.csv")
    assert np.isnan(array[[0, 2]]).all()
    assert_close(array[[1, 3]], embedder[1].embed(["b: c", "d: e"]))
    assert [(row["input_tokens"], row["embedding"]) for row in rows] == [("1", ""), ("2", "1"), ("", ""), ("4", "3")]


@pytest.mark.parametrize(("lines", "noted"), [(b"a\n\nb\n\nc\n", 1), (b"a\nb\n\n\n", 0)])
def test_a_blank_line_is_pointed_out_if_it_moves_a_row(embed, tmp_path, lines, noted):
    assert embed("--input", "-", "--output", tmp_path / "v.npy", stdin=lines).err.count("is blank") == noted


def test_truncated_texts_are_counted(embed, embedder, rerank):
    outcome = embed("tea", LONG, "--truncate")
    assert outcome.code == 0 and "0 failed, 1 cut off" in outcome.err
    assert [(row["tokens"], row["truncated"]) for row in records(outcome.out)] == [(5, False), (LIMIT, True)]
    assert_close(records(outcome.out)[1]["embedding"], embedder[1].embed([LONG[:-2]])[0])
    assert_refused(rerank("--query", "q", LONG), "--truncate")
    assert "1 cut off" in rerank("--query", "q", LONG, "--truncate").err


def test_a_stopped_run_leaves_the_old_array_and_resumes(embed, embedder, tmp_path):
    output, flags = tmp_path / "v.npy", [LONG, *TEXTS, "--truncate", "--output", tmp_path / "v.npy"]
    assert embed(*flags).code == 0
    whole = np.load(output)
    output.write_bytes(b"old")
    with stopped_after(3):
        assert embed(*flags).code == 130
    partial = Path(f"{output}.partial")
    partial.write_bytes(partial.read_bytes()[:-20])
    assert_refused(embed(*flags, "--dimensions", 4), "--dimensions 4")
    other = shutil.copytree(embedder[0], tmp_path / "other")
    edit_json(other / "1_Pooling/config.json", pooling_mode="cls")
    assert_refused(embed(*flags, "--model", other), "pooling")
    assert output.read_bytes() == b"old"
    outcome = embed(*flags)
    assert outcome.code == 0 and "6 rows done (2 in an earlier run), 0 failed, 1 cut off" in outcome.err
    assert_close(np.load(output), whole)
    assert not partial.exists()


def test_an_array_is_written_without_holding_it(tmp_path):
    record, count = {"embedding": stored_vector(np.ones(1024, np.float32))}, 2000
    with (tmp_path / "v.npy").open("w") as file:
        tracemalloc.start()
        VectorLayout().write(tmp_path / "v.npy", file, lambda: itertools.repeat(record, count), count)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert np.load(tmp_path / "v.npy").sum() == 1024 * count and peak < 1 << 20


def test_documents_are_printed_best_first_and_written_in_order(rerank, reranker, tmp_path):
    scores = reranker[1].rerank("fox", TEXTS)
    lines = [line.split("\t") for line in rerank("--query", "fox", *TEXTS).out.splitlines()]
    assert [text for _, text in lines] == [TEXTS[index] for index in np.argsort(-scores)]
    assert rerank("--query", "fox", *TEXTS, "--output", tmp_path / "out").code == 0
    assert_close([row["score"] for row in records((tmp_path / "out").read_text())], scores)


def test_each_row_may_have_its_own_query(rerank, reranker, tmp_path):
    (tmp_path / "in.csv").write_text("Ask,prompt\nfox,tea\n,tea\nway,no way\n")
    flags = "--input", tmp_path / "in.csv", "--query-column"
    assert_refused(rerank(*flags, "query"), "'query'", "'Ask', 'prompt'")
    first, second, third = records(rerank(*flags, "ask").out)
    assert_close(first["score"], reranker[1].rerank("fox", ["tea"])[0])
    assert_close(third["score"], reranker[1].rerank("way", ["no way"])[0])
    assert "is empty" in second["error"]


def test_what_would_fail_every_row_is_refused_once(embed, rerank, embedder, reranker, tmp_path):
    assert_refused(embed("a", "b", "--model", reranker[0]), "rerank")
    assert_refused(rerank("a", "b", "--query", "q", "--model", embedder[0]), "embed")
    assert_refused(run_command("generate", "a", "b", "--model", embedder[0]), "embed")
    assert_refused(run_command("classify", "a", "b", "--labels", "x,y", "--model", embedder[0]), "embed")
    assert_refused(run_command("caption", __file__, embedder[0] / "config.json", "--model", embedder[0]), "embed")
    assert_refused(run_command("chat", "--model", embedder[0]), "embed")
    assert_refused(embed("a", "b", "--prompt-name", "passage"), "query", "--prompt")
    assert_refused(embed("a", "b", "--dimensions", 33), "32")
    assert_refused(embed("a", "--output", tmp_path / "v.npz"), "v.npy")
    assert_refused(rerank("a", "--query", "q", "--output", tmp_path / "v.npy"), "embed")
    assert_refused(rerank("a"), "--query")
    assert not list(tmp_path.iterdir())


def test_info_names_the_job_and_the_width(embedder):
    assert "jobs: embed dimensions: 32" in " ".join(run_command("info", "--model", embedder[0]).out.split())
