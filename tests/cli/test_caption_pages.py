"""`caption` on documents: a page is a row."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from paddle_infer import Engine, SamplingParams
from tests.support.command import assert_refused, run_command
from tests.support.image_files import tiff_pages
from tests.support.pdf_files import encrypted, scanned_pdf
from tests.support.vision import build, random_image

SCANS = [random_image(seed) for seed in range(3)]
OUTPUT = ("--output", "out.jsonl")


@pytest.fixture(scope="module")
def captioner(tmp_path_factory):
    build("idefics3", folder := tmp_path_factory.mktemp("captioner"))
    return folder


@pytest.fixture(scope="module")
def texts(captioner):
    engine = Engine.from_pretrained(captioner)
    results = engine.generate(list(map(engine.caption_prompt, SCANS)), SamplingParams(max_new_tokens=6))
    texts = [result.text.strip() for result in results]
    assert len(set(texts)) == 3
    return texts


@pytest.fixture
def run(captioner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("in/a.pdf").write_bytes(scanned_pdf(SCANS))
    Path("in/b.tif").write_bytes(tiff_pages([(np.asarray(scan), 8, 2, {}) for scan in SCANS]))
    SCANS[1].save("in/c.png")
    return lambda *flags: run_command("caption", "--model", captioner, "--max-new-tokens", 6, *flags)


def rows():
    records = map(json.loads, Path("out.jsonl").read_bytes().splitlines())
    return [(row["image"], row.get("page"), row.get("text", row.get("error"))) for row in records]


def pages_of(path, texts):
    return [(path, number, text) for number, text in enumerate(texts, 1)]


def test_a_page_is_a_row_in_every_output(run, texts):
    Path("in/locked.pdf").write_bytes(encrypted(scanned_pdf(SCANS), "secret"))
    outcome = run("in", "--dpi", 72, *OUTPUT, "--table", "out.csv", "--html", "out.html")
    assert outcome.code == 1 and "8 rows done, 1 failed" in outcome.err
    *good, locked = rows()
    assert good == [*pages_of("in/a.pdf", texts), *pages_of("in/b.tif", texts), ("in/c.png", None, texts[1])]
    assert locked[:2] == ("in/locked.pdf", None) and "needs a password" in locked[2]
    header, *table = csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert header[:3] == ["image", "page", "text"] and [row[1] for row in table] == [*"123123", "", ""]
    gallery = Path("out.html").read_text()
    pictures = [part.split('"')[0] for part in gallery.split("base64,")[1:]]
    assert len(set(pictures)) == 3 and pictures == [*pictures[:3] * 2, pictures[1]] and "in/b.tif, page 3" in gallery

    assert "rows for 8 of 8" in run("in", "--dpi", 72, *OUTPUT).err
    Path("in/locked.pdf").write_bytes(scanned_pdf(SCANS))
    assert run("in", "--dpi", 72, *OUTPUT).code == 0 and rows()[8:] == pages_of("in/locked.pdf", texts)


def test_pages_resume_with_their_own_seeds(run):
    flags = ("in", "--dpi", 72, "--temperature", 1, "--seed", 3, *OUTPUT)
    assert run(*flags).code == 0
    whole = Path("out.jsonl").read_bytes()
    Path("out.jsonl").write_bytes(whole[: whole.index(b"\n") + 40])
    assert "rows for 1 of 7" in run(*flags).err and Path("out.jsonl").read_bytes() == whole

    Path("out.jsonl").unlink()
    assert "Shorter than --pages: in/a.pdf and 1 more" in run(*flags, "--pages", "3,9").err
    assert [row[1] for row in rows()] == [3, 3, None] and run(*flags).code == 0
    assert sorted(Path("out.jsonl").read_bytes().splitlines()) == sorted(whole.splitlines())
    assert_refused(run(*flags, "--dpi", 100), "--dpi 72")


def test_without_page_flags_a_tiff_is_one_image_and_its_row_is_page_one(run, texts):
    assert run("in/b.tif")[:2] == (0, texts[0] + "\n")
    outcome = run("in", *OUTPUT)
    assert outcome.code == 0 and outcome.err.count("--pages all") == 2
    assert rows() == [("in/b.tif", None, texts[0]), ("in/c.png", None, texts[1])]
    assert run("in/b.tif", "--pages", "all", *OUTPUT).code == 0
    assert rows()[2:] == pages_of("in/b.tif", texts)[1:]


def test_a_pdf_that_is_named_or_has_no_images_beside_it_needs_no_flag(run, texts):
    labels = [f">>> in/a.pdf, page {number}" for number in (1, 2, 3)]
    Path("in/b.tif").unlink()
    Path("in/c.png").unlink()
    for source in ("in/a.pdf", "in"):
        assert [line for line in run(source).out.splitlines() if line.startswith(">>>")] == labels
    assert run("in/a.pdf", "--dpi", 72, "--pages", 2)[:2] == (0, texts[1] + "\n")


def test_refusals(run):
    assert_refused(run("in/a.pdf", "--pages", "4-"), "has 3 pages, so there is no page 4")
    assert_refused(run("in/a.pdf", "--pages", "2-1"), "--pages must be")
    assert_refused(run("in/a.pdf", "--dpi", 0), "--dpi must be")
    assert_refused(run("in/a.pdf", "--task", "poem"), "--task must be one of ocr, table")
    assert_refused(run("in/a.pdf", "--task", "ocr", "--prompt", "Why?"), "not both")
    assert_refused(run("in/a.pdf", "--task", "ocr"), "no prompts for tasks")


def test_a_task_is_the_models_own_prompt(run, tiny_paddleocr):
    folder = tiny_paddleocr[0]
    engine = Engine.from_pretrained(folder)
    params = SamplingParams(max_new_tokens=6, logprobs=True)
    for task, words in {"ocr": "OCR:", "table": "Table Recognition:"}.items():
        outcome = run("in/b.tif", "--model", folder, "--task", task, "--logprobs")
        expected = engine.generate([engine.caption_prompt(scan, words) for scan in SCANS], params)
        found = [json.loads(line)["logprobs"] for line in outcome.out.splitlines()]
        np.testing.assert_allclose(found, [result.logprobs for result in expected], atol=1e-5)

    [first] = engine.generate([engine.caption_prompt(SCANS[1], "OCR:")], params)
    flags = ("caption", "in/c.png", "--model", folder, "--stop-token-ids", first.token_ids[1], *OUTPUT)
    assert run_command(*flags, "--task", "ocr").code == 0
    assert json.loads(Path("out.jsonl").read_bytes())["settings"]["max_new_tokens"] == 4096
    assert_refused(run_command(*flags, "--task", "chart"), "--task 'ocr'")
    Path("out.jsonl").unlink()
    assert run("in/c.png", "--model", folder, "--task", "spotting", *OUTPUT).code == 0
    settings = json.loads(Path("out.jsonl").read_bytes())["settings"]
    assert (settings["max_new_tokens"], settings["skip_special_tokens"]) == (6, False)
