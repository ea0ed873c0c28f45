"""An export that is not as it was written: damaged programs, edited side files, and a manifest that disagrees."""

import json
import mmap
import random
import shutil

import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from paddle_infer import CheckpointError, Engine, ExportError
from paddle_infer.runtime.export import manifest
from tests.support.checkpoints import ABSENT, edit_json, save_tiny
from tests.support.command import assert_refused, run_command
from tests.support.vision import build

MANIFEST, TEMPLATE = "paddle_infer.json", "chat_template.jinja"


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("integrity")
    save_tiny(root / "gpt2", "gpt2")
    Tokenizer(models.WordLevel({f"w{n}": n for n in range(211)}, "w0")).save(str(root / "gpt2" / "tokenizer.json"))
    (root / "gpt2" / TEMPLATE).write_text("w1")
    build("blip-2", root / "blip-2")
    Engine.from_pretrained(root / "gpt2", "int8", "cpu").export(root / "cpu")
    Engine.from_pretrained(root / "gpt2", "int4", "portable").export(root / "portable")
    Engine.from_pretrained(root / "blip-2", "float32", "cpu").export(root / "vision", loop=True)
    return root


@pytest.fixture(scope="module")
def source(exports):
    return Engine.from_pretrained(exports / "gpt2", "int8", "cpu")


@pytest.fixture
def folder(exports, tmp_path):
    return shutil.copytree(exports / "cpu", tmp_path / "export")


def edit_card(folder, field, value):
    model = section = json.loads((folder / MANIFEST).read_text())["model"]
    *parents, name = field.split(".")
    for parent in parents:
        section = section[parent]
    section[name] = value
    edit_json(folder / MANIFEST, model={key: each for key, each in model.items() if each is not ABSENT})


@pytest.mark.parametrize("name", ["model.json", "model.pdiparams", "vision.json", "vision.pdiparams", "loop.json"])
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(place=st.floats(0, 1), bit=st.integers(0, 7))
def test_any_flipped_bit_is_refused(exports, name, place, bit):
    file = exports / "vision" / name
    whole = file.read_bytes()
    damaged = bytearray(whole)
    damaged[round(place * (len(whole) - 1))] ^= 1 << bit
    file.write_bytes(damaged)
    try:
        with pytest.raises(CheckpointError, match=f"{name} is damaged"):
            Engine.from_pretrained(file.parent)
    finally:
        file.write_bytes(whole)


@pytest.mark.parametrize("size", [0, 1, mmap.PAGESIZE, 3 * mmap.PAGESIZE + 1])
def test_a_checksum_covers_every_window(tmp_path, monkeypatch, size):
    monkeypatch.setattr(manifest, "_WINDOW_BYTES", mmap.PAGESIZE)
    (file := tmp_path / "file").write_bytes(content := random.Random(0).randbytes(size))
    assert manifest.file_checksum(file) == xxhash.xxh3_64_hexdigest(content)


def test_a_zeroed_page_is_refused_and_can_be_exported_over(source, folder):
    with (folder / "model.pdiparams").open("r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    assert_refused(run_command("generate", "w1", "--model", folder), "model.pdiparams is damaged")
    source.export(folder)
    assert Engine.from_pretrained(folder).generate([[5]]) == source.generate([[5]])


def test_a_load_hashes_each_file_once_and_says_nothing(exports, tmp_path, monkeypatch, caplog):
    folder = shutil.copytree(exports / "vision", tmp_path / "export")
    files = sorted(file for file in folder.iterdir() if file.name != MANIFEST)
    (folder / "README.md").write_text("Mine")
    content = json.loads((folder / MANIFEST).read_text())
    (folder / MANIFEST).write_text(json.dumps(content, sort_keys=True, indent="\t"), "utf-16", newline="\r\n")
    hashed = []
    monkeypatch.setattr(
        "paddle_infer.runtime.export.integrity.file_checksum",
        lambda file: hashed.append(file) or manifest.file_checksum(file),
    )
    Engine.from_pretrained(folder)
    assert sorted(hashed) == files and not caplog.text


@pytest.mark.parametrize(
    ("name", "edit"), [(TEMPLATE, "changed"), ("tokenizer_config.json", "added"), (MANIFEST, "changed")]
)
def test_an_edit_is_used_named_and_kept(source, folder, caplog, name, edit):
    if name == MANIFEST:
        edit_card(folder, "context_length", 40)
    else:
        (folder / name).write_text("w2" if name == TEMPLATE else "{}")
    edited, engine = (folder / name).read_bytes(), Engine.from_pretrained(folder)
    assert len(caplog.records) == 1 and f"{name} was {edit}." in caplog.text
    assert engine.info.context_length == (40 if name == MANIFEST else 96)
    assert list(engine.chat_prompt([{"role": "user", "content": "w3"}]).token_ids) == [2 if name == TEMPLATE else 1]
    with pytest.raises(ExportError, match=name):
        source.export(folder)
    assert (folder / name).read_bytes() == edited


def test_a_removed_file_is_named_when_it_is_missed_and_when_it_returns(source, folder, caplog):
    (folder / TEMPLATE).unlink()
    for action in (Engine.from_pretrained, source.export):
        caplog.clear()
        action(folder)
        assert f"{TEMPLATE} was removed" in caplog.text
    assert (folder / TEMPLATE).read_text() == "w1"


def test_without_checksums_only_sizes_and_the_new_files_show_an_edit(source, folder, caplog):
    edit_json(folder / MANIFEST, checksums=ABSENT)
    assert Engine.from_pretrained(folder).generate([[5]]) == source.generate([[5]]) and not caplog.text
    (folder / TEMPLATE).write_text("w22")
    Engine.from_pretrained(folder)
    assert f"{TEMPLATE} was changed" in caplog.text
    with pytest.raises(ExportError, match=TEMPLATE):
        source.export(folder)
    (folder / TEMPLATE).write_text("w2")
    source.export(folder)
    assert f"The new export differs in {TEMPLATE}." in caplog.text


STEP_FIELDS = {
    "embedding_width": 64,
    "vocab_size": 200,
    "context_length": 97,
    "cache.layers": 1,
    "cache.block_shape": [32, 8],
    "weights": "bfloat16",
}


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        *((name, *change) for name in ("cpu", "portable") for change in STEP_FIELDS.items()),
        ("cpu", "cache.dtype", "float32"),
        ("cpu", "backend", "portable"),
        ("portable", "backend", "cpu"),
        ("portable", "weights", "int8"),
        ("vision", "vision.image_size", 48),
        ("vision", "vision.feature_rows", 8),
        ("vision", "vision.feature_width", 8),
        ("vision", "vision.cross_attention", True),
    ],
    ids=str,
)
def test_a_field_that_disagrees_with_the_program_is_named(exports, tmp_path, name, field, value, checksums):
    folder = shutil.copytree(exports / name, tmp_path / "export")
    edit_card(folder, field, value)
    if not checksums:
        edit_json(folder / MANIFEST, checksums=ABSENT)
    assert_refused(run_command("generate", "w1", "--model", folder), f"{MANIFEST} is damaged: its {field} is {value!r}")


@pytest.mark.parametrize(("field", "value"), [("vision", ABSENT), ("vision.image_token_id", "5")])
def test_a_damaged_description_of_images(exports, tmp_path, field, value):
    edit_card(folder := shutil.copytree(exports / "vision", tmp_path / "export"), field, value)
    with pytest.raises(CheckpointError, match=f"is damaged.*{field.rpartition('.')[2]}"):
        Engine.from_pretrained(folder)
