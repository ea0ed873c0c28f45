"""`caption`: its rows, how it resumes, and its gallery."""

import base64
import hashlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from paddle_infer import Engine, SamplingParams
from paddle_infer.jobs.inputs import pages
from paddle_infer.jobs.inputs.image_files import find_images, read_ahead
from paddle_infer.jobs.outputs.gallery import write_gallery
from paddle_infer.jobs.outputs.resumable import open_resumable
from tests.support.checkpoints import edit_tensors
from tests.support.command import ROOT, assert_refused, run_command
from tests.support.vision import FAMILIES, build, random_image, reference_inputs

SHORT = SamplingParams(max_new_tokens=6)
PHOTOS = ["photos/B.JPG", "photos/a.png", "photos/sub/猫.webp", "photos/z.png"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captioner")
    return folder, *build("idefics3", folder)


@pytest.fixture(scope="module")
def engine(built):
    return Engine.from_pretrained(built[0])


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(PHOTOS):
        save(name, seed)


@pytest.fixture
def run(built):
    return lambda *flags: run_command("caption", "--model", built[0], "--max-new-tokens", 6, *flags)


def save(name, seed=0, **sizes):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    random_image(seed, **sizes).save(name)


def rows_of(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def captions(engine, paths, question=None):
    return [engine.generate([engine.caption_prompt(path, question)], SHORT)[0].text.strip() for path in paths]


def all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


class Page(HTMLParser):
    def __init__(self, name):
        super().__init__()
        self.tags, self.attributes, self.texts, self.pictures = set(), set(), [], []
        self.feed(Path(name).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()
        if tag == "img":
            encoded = dict(attributes)["src"].removeprefix("data:image/jpeg;base64,")
            self.pictures.append(Image.open(io.BytesIO(base64.b64decode(encoded, validate=True))))

    def handle_data(self, text):
        self.texts.append(text)


def test_an_answer_is_that_of_transformers(run, built):
    _, model, processor = built
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]
    inputs = reference_inputs(
        processor, processor.apply_chat_template(messages, add_generation_prompt=True), PHOTOS[:1]
    )
    with torch.no_grad():
        new_ids = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :].tolist()
    assert json.loads(run(PHOTOS[0], "--prompt", "What is it?", "--logprobs").out)["token_ids"] == new_ids


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_captions_from_a_checkpoint_and_an_export(run, family):
    build(family, Path("model"))
    [expected] = captions(Engine.from_pretrained("model"), PHOTOS[:1])
    assert run_command("export", "--model", "model", "--output", "export").code == 0
    for model in ("model", "export"):
        assert run(PHOTOS[0], "--model", model)[:2] == (0, expected + "\n")


def test_a_folder_is_labelled_in_order(run, engine):
    texts = captions(engine, PHOTOS)
    assert len(set(texts)) > 1
    outcome = run("photos")
    assert outcome[:2] == (0, "".join(f">>> {path}\n{text}\n\n" for path, text in zip(PHOTOS, texts, strict=True)))
    assert "Cut off by --max-new-tokens" in outcome.err


def test_max_tiles_and_candidates(run, built):
    one_tile = Engine.from_pretrained(built[0], max_tiles=1)
    params = SamplingParams(max_new_tokens=6, n=2, num_beams=2, logprobs=True, ignore_eos=True)
    [expected] = one_tile.generate([one_tile.caption_prompt(PHOTOS[0])], params)
    flags = (PHOTOS[0], "--n", 2, "--num-beams", 2, "--logprobs", "--ignore-eos")
    row = json.loads(run(*flags, "--max-tiles", 1, "--html", "out.html").out)
    assert row["logprobs"] == pytest.approx(expected.logprobs)
    assert row["logprobs"] != pytest.approx(json.loads(run(*flags).out)["logprobs"])
    assert Page("out.html").texts.count("Cut off at the token limit.") == 2


def test_the_search():
    for name in ("photos/.hidden/a.png", "photos/._a.png", "elsewhere/c.png"):
        save(name)
    for name in ("photos/notes.txt", "photos/phone.HEIC", "named.dat"):
        Path(name).write_text("text")
    os.mkfifo("photos/pipe.png")
    for name, target in {"sub/loop": "..", "linked": "../elsewhere", "dangling.png": "gone"}.items():
        Path("photos", name).symlink_to(target)
    found = find_images(["named.dat", "photos", "./photos/a.png", os.path.abspath("photos/sub")])
    names = ["B.JPG", "a.png", "dangling.png", "linked/c.png", "phone.HEIC", "sub/猫.webp", "z.png"]
    assert list(found.paths.values()) == ["named.dat", *(f"photos/{name}" for name in names)]
    assert found.skipped == [f"photos/{name}" for name in ("._a.png", ".hidden", "notes.txt", "pipe.png")]


def test_reading_keeps_a_little_ahead():
    paths = iter(PHOTOS * 25)
    images = read_ahead(map(pages.Page, paths))
    path, image = next(images)
    assert (path, image.size) == (PHOTOS[0], (41, 29)) and 2 <= 100 - len(list(paths)) <= 4
    images.close()


def test_a_bad_image_costs_only_its_row(run, engine):
    Path("photos/cut.png").write_bytes(Path(PHOTOS[1]).read_bytes()[:200])
    Path("photos/empty.jpg").touch()
    Path("photos/notes.txt").touch()
    outcome = run("photos", "absent.png", "--output", "out.jsonl")
    assert (outcome.code, outcome.out, outcome.err.count("error: ")) == (1, "", 3) and "notes.txt" in outcome.err
    assert [row["image"] for row in rows_of() if "error" in row] == ["photos/cut.png", "photos/empty.jpg", "absent.png"]
    good = [(row["image"], row["text"]) for row in rows_of() if "error" not in row]
    assert good == list(zip(PHOTOS, captions(engine, PHOTOS), strict=True))
    before, again = all_files(), run("photos", "absent.png", "--output", "out.jsonl")
    assert again.code == 1 and "photos/cut.png and 2 more" in again.err and all_files() == before
    assert_refused(run("photos/cut.png"), "photos/cut.png")


def test_a_folder_that_cannot_be_listed_gets_an_error(run, monkeypatch):
    def listdir(folder, real=os.listdir):  # Permissions do not stop root.
        if folder == "photos/sub":
            raise PermissionError
        return real(folder)

    monkeypatch.setattr(os, "listdir", listdir)
    outcome = run("photos")
    assert outcome.code == 1 and outcome.out.count(">>> ") == 3 and "folder 'photos/sub'" in outcome.err


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such names.")
def test_a_name_that_is_not_text(run):
    save(name := os.fsdecode(b"old/caf\xe9\n.png"))
    for _ in range(2):
        assert run("old", "--output", "out.jsonl", "--html", "out.html").code == 0
        assert [row["image"] for row in rows_of()] == [name]
        assert "old/caf\ufffd\n.png" in Page("out.html").texts and len(Page("out.html").pictures) == 1


def test_each_image_has_its_own_seed_through_a_resume(run):
    for name in "abcd":
        save(f"same/{name}.png")
    flags = ("same", "--output", "out.jsonl", "--temperature", 5, "--seed", 3, "--logprobs", "--ignore-eos")
    run(*flags)
    whole = rows_of()
    assert len({tuple(row["token_ids"]) for row in whole}) == 4
    Path("out.jsonl").write_text(f"{json.dumps(whole[0])}\n{json.dumps(whole[2])}\n")
    assert run(*flags).code == 0 and rows_of() == [whole[number] for number in (0, 2, 1, 3)]


def test_a_run_in_which_every_image_fails_changes_nothing(run):
    run("photos", "--html", "out.html")
    os.symlink("absent", "link")
    for output, content in (("out.jsonl", None), ("link", None), ("cut.jsonl", '{"image": "ph')):
        if content:
            Path(output).write_text(content)
        before = all_files()
        outcome = run("photos", "--stop-token-ids", 99999, "--output", output, "--html", "out.html")
        assert outcome.code == 2 and all_files() == before


def test_failed_images_are_written_once_any_has_a_caption(run):
    Path("bad.png").touch()
    assert run("bad.png", PHOTOS[0], "--output", "out.jsonl").code == 1
    assert run(PHOTOS[0], "absent.png", "--output", "out.jsonl").code == 1
    assert [row["image"] for row in rows_of()] == ["bad.png", PHOTOS[0], "absent.png"]


@pytest.mark.parametrize(("flag", "start"), [("--output", '{"image"'), ("--html", "<!DOCTYPE")])
def test_a_descriptor_is_added_to(run, flag, start):
    Path("log").write_text("earlier\n")
    with open("log", "a") as file:
        assert run(PHOTOS[0], flag, f"/dev/fd/{file.fileno()}").code == 0
    assert Path("log").read_text().startswith(f"earlier\n{start}")


def test_a_gallery_keeps_its_mode_and_is_not_held_up_by_a_pipe(run):
    Path("out.html").touch(0o600)
    assert run(PHOTOS[0], "--html", "out.html").code == 0 and os.stat("out.html").st_mode & 0o777 == 0o600
    os.mkfifo("out.html.partial")
    assert_refused(run(PHOTOS[0], "--html", "out.html"), "out.html.partial", "not a regular file")


def test_an_image_replaced_by_one_of_equal_size_is_pointed_out(run):
    save("a.bmp", 1)
    run("a.bmp", "--output", "out.jsonl")
    [row], old = rows_of(), os.stat("a.bmp")
    assert row["file_checksum"] == hashlib.sha256(Path("a.bmp").read_bytes()).hexdigest()[:16]
    assert "Changed" not in run("a.bmp", "--output", "out.jsonl").err
    save("a.bmp", 2)
    os.utime("a.bmp", ns=(old.st_atime_ns, old.st_mtime_ns))
    assert os.path.getsize("a.bmp") == old.st_size and "Changed" in run("a.bmp", "--output", "out.jsonl").err


def test_a_killed_run_resumes(run, built):
    names = [f"many/{number:02}.png" for number in range(40)]
    for seed, name in enumerate(names):
        save(name, seed)
    # Nobody writes to the pipe, so the run cannot end before it is killed.
    os.mkfifo("last.png")
    flags = ("many", "last.png", "--output", "out.jsonl", "--temperature", "1", "--seed", "3")
    command = [sys.executable, ROOT / "tools" / "caption.py", "--model", built[0], "--max-new-tokens", "6", *flags]
    with subprocess.Popen(command) as child:
        try:
            deadline = time.monotonic() + 300
            while not Path("out.jsonl").exists() or Path("out.jsonl").read_bytes().count(b"\n") < 3:
                assert child.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            assert_refused(run(*flags), "Another run")
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    os.remove("last.png")
    save("last.png")
    assert run(*flags).code == run(*flags, "--output", "whole.jsonl").code == 0
    assert [row["image"] for row in rows_of()] == [*names, "last.png"] and rows_of() == rows_of("whole.jsonl")


def test_an_output_cut_at_any_byte_is_completed():
    path, rows = Path("out.jsonl"), [{"image": name, "text": "é\u2028"} for name in ("猫", "b")]

    def complete():
        with open_resumable(path, "image", {"stop": ("a",)}) as output:
            for row in rows[len(list(output.earlier_rows())) :]:
                output.append(row)
        return path.read_bytes()

    whole = complete()
    assert rows_of() == [row | {"settings": {"stop": ["a"]}} for row in rows]
    for start in [*(whole[:size] for size in range(len(whole) - 1)), whole + b"\0" * 9, whole + whole[:20]]:
        path.write_bytes(start)
        assert complete() == whole


def test_resuming_does_only_what_is_missing(run, built):
    run("photos", "--output", "out.jsonl")
    whole = rows_of()
    kept = whole[1] | {"text": "Corrected"}
    Path("out.jsonl").write_text(f"{json.dumps(kept)}\n\n{json.dumps(whole[2])[:30]}")
    moved = shutil.copytree(built[0], Path("moved", built[0].name))
    outcome = run("./photos/", "--output", "out.jsonl", "--html", "out.html", "--model", moved, "--threads", 1)
    assert outcome.code == 0 and "rows for 1 of 4" in outcome.err
    rows = [json.loads(line) for line in Path("out.jsonl").read_bytes().splitlines() if line]
    assert rows == [kept, *(row | {"image": f"./{row['image']}"} for row in (whole[0], *whole[2:]))]
    page = Page("out.html")
    assert page.texts[page.texts.index("./photos/a.png") + 1] == "Corrected" and len(page.pictures) == 4


def test_rows_that_no_longer_fit_are_pointed_out(run, monkeypatch):
    run("photos", "--output", "out.jsonl")
    save("photos/a.png", width=90)
    os.remove("photos/z.png")
    monkeypatch.delattr(Engine, "from_pretrained")  # With nothing to do, no model is loaded.
    before, outcome = all_files(), run("photos", "--output", "out.jsonl")
    assert outcome.code == 0 and all_files() == before
    notes = {line.split()[0]: line.split()[-1] for line in outcome.err.splitlines()}
    assert (notes["Changed"], notes["Kept"]) == ("photos/a.png.", "photos/z.png.")


@pytest.mark.parametrize("flags", ["--prompt Why", "--weights int8", "--max-tiles 1", "--max-new-tokens 7", "--stop a"])
def test_other_settings_are_not_mixed_in(run, flags):
    run(PHOTOS[0], "--output", "out.jsonl", *flags.split())
    with open("out.jsonl", "a") as file:
        file.write('{"image": "cut')
    before = all_files()
    assert_refused(run("photos", "--output", "out.jsonl"), *flags.split())
    assert all_files() == before


def test_a_model_saved_over_the_first_is_not_mixed_in(run, built):
    folder = shutil.copytree(built[0], Path("model"))
    edit_tensors(folder, lambda state: state)
    run(PHOTOS[0], "--output", "out.jsonl", "--model", folder)
    edit_tensors(folder, lambda state: {key: value * 1.01 for key, value in state.items()})
    assert_refused(run("photos", "--output", "out.jsonl", "--model", folder), "--model")


@pytest.mark.parametrize(
    "content",
    [
        b"notes",
        b"notes\n",
        b"\0\0\0",
        b"\xff\xd8\xff",
        b"null",
        b'{"image": "a", "text": "b"}',
        b'{"image": "cut\n{}\n',
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(run, content):
    Path("theirs").write_bytes(content)
    before = all_files()
    assert_refused(run("photos", "--output", "theirs"), "theirs", "line 1")
    assert_refused(run("photos", "--html", "theirs"), "theirs", "overwrite")
    assert all_files() == before


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("absent.png --output out.jsonl", "absent.png"),
        ("empty", "no images"),
        ("photos --output photos", "folder"),
        ("photos --html photos", "folder"),
        ("photos --output absent/out.jsonl", "Cannot write"),
        ("photos --html absent/out.html", "Cannot write"),
        ("photos --output out --html ./out", "overwrite"),
        ("photos --output out.jsonl --html out.html --max-tiles 0", "max_tiles"),
        ("photos --output out.jsonl --model ./absent", "no folder"),
        ("photos --output out.jsonl --prompt caf\udce9", "Unicode"),
        pytest.param("photos --html " + "x" * 300, "Cannot write", id="long html"),
        pytest.param("photos --output " + "x" * 300, "Cannot write", id="long output"),
    ],
)
def test_bad_flags_change_no_file(run, flags, word):
    os.mkdir("empty")
    before = all_files()
    assert_refused(run(*flags.split()), word)
    assert all_files() == before


def test_a_text_model_is_refused(run, tiny_folder):
    assert_refused(run("photos", "--model", tiny_folder), "llama", "no images")


def test_the_gallery_keeps_text_as_text():
    def markup(word):
        return f"<script>{word}<p onclick='a' id=\"b\">&amp;"

    save(name := markup("name") + ".png", width=1600, height=400)
    rows = [{"image": name, "text": markup("caption")}, {"image": "bad.png", "error": markup("error")}]
    write_gallery(
        Path("out.html"), [pages.Page(row["image"]) for row in rows], rows, markup("model"), markup("question")
    )
    page = Page("out.html")
    assert all(markup(word) in "".join(page.texts) for word in ("name", "caption", "error", "model", "question"))
    assert not page.tags & {"script", "link"} and not page.attributes & {"onclick", "id", "href"}
    [picture] = page.pictures
    assert picture.size == (400, 100)
    assert np.abs(np.asarray(picture, float) - np.asarray(Image.open(name).resize(picture.size))).mean() < 4
