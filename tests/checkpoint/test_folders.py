"""Which files of a folder make the model. None that Transformers would read is passed over."""

import json
import os
import shutil
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from paddle_infer import CheckpointError, Engine
from paddle_infer.checkpoint import safetensors_file
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.files import PROCESSOR_FILES, TOKENIZER_FILES
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.oracle import load_reference, reference_logits, relative_error

PROMPT = [5, 9, 100, 7]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def assert_is(reference, folder):
    [logits] = Engine.from_pretrained(folder).logits([PROMPT])
    assert relative_error(logits, reference_logits(reference, PROMPT)) < 2e-5


def assert_refused(source, pattern):
    with pytest.raises(CheckpointError, match=pattern):
        Engine.from_pretrained(source)


def test_an_adapter_beside_the_weights_is_not_passed_over(folder, tiny_reference):
    (folder / "lora_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="lora_config.json.*not applied"):
        assert_is(tiny_reference, folder)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert_refused(folder, "adapter_config.json.*beside a whole model")


def test_an_adapter_among_the_weights_is_refused(folder):
    adapter = {"model.layers.0.self_attn.v_proj.lora_A.default.weight": torch.ones(4, 54)}
    edit_tensors(folder, lambda state: {f"base_model.model.{key}": it for key, it in (state | adapter).items()})
    assert_refused(folder, "v_proj.lora_A.*adapter.*merge_and_unload")


OPTIONAL = ["config.json", "generation_config.json", "adapter_config.json", "paddle_infer.json", "model.safetensors"]
OPTIONAL += [*TOKENIZER_FILES, *PROCESSOR_FILES, "additional_chat_templates", "additional_chat_templates/default.jinja"]


@pytest.mark.parametrize("name", OPTIONAL)
def test_a_dangling_link_is_not_an_absent_file(folder, name):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("../../blobs/0123")
    assert_refused(folder, f"{name} is a link to ../../blobs/0123")


def test_links_that_nothing_reads_may_dangle(folder, tiny_reference):
    for name in ("README.md", "pytorch_model.bin", "onnx"):
        (folder / name).symlink_to("absent")
    assert_is(tiny_reference, folder)


def test_loops_pipes_and_folders_in_the_place_of_a_file(folder):
    (folder / "tokenizer.json").symlink_to("tokenizer.json")
    assert_refused(folder, "tokenizer.json is a link")
    (folder / "tokenizer.json").unlink()
    for make, remove in ((os.mkfifo, os.unlink), (os.mkdir, os.rmdir)):
        make(folder / "tokenizer.json")
        assert_refused(folder, "tokenizer.json is not a regular file")
        remove(folder / "tokenizer.json")


@pytest.mark.parametrize("source", ["models", "models/small"])
def test_a_dangling_link_is_not_taken_for_a_hub_name(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("paddle_infer.checkpoint.hub.fetch_model", None)
    os.symlink("unmounted", "models")
    assert_refused(source, "models is a link to unmounted")


def test_a_shard_must_hold_what_the_index_lists(tiny_reference, tmp_path):
    tiny_reference.save_pretrained(tmp_path, max_shard_size="50KB")
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)  # So that it could do without the head.
    shards = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    shard = tmp_path / shards["lm_head.weight"]
    edit_json(tmp_path / INDEX, weight_map=shards | {"model.layers.0.self_attn.rotary_emb.inv_freq": shard.name})
    assert_is(tiny_reference, tmp_path)
    kept = {key: it.clone() for key, it in load_file(shard).items() if key != "lm_head.weight"}
    shard.unlink()
    save_file(kept, shard)
    assert_refused(tmp_path, f"{shard.name} lacks lm_head.weight, which the index lists")
    shard.unlink()
    shard.symlink_to("absent")
    assert_refused(tmp_path, f"{shard.name} is a link")


@pytest.mark.parametrize("name", ["tuned.safetensors", "best/model.safetensors", "tuned.safetensors.index.json"])
def test_the_config_may_name_the_weights(folder, name):
    tuned = {key: -it for key, it in load_file(folder / "model.safetensors").items()}
    edit_json(folder / "config.json", transformers_weights=name)
    assert_refused(folder, f"{name} is missing.*transformers_weights")
    (folder / "best").mkdir()
    if name.endswith(".json"):
        (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(tuned, "a.safetensors")}))
    save_file(tuned, folder / ("a.safetensors" if name.endswith(".json") else name), metadata={"format": "pt"})
    assert_is(load_reference(folder), folder)


@pytest.mark.parametrize("name", ["../model/model.safetensors", "/model.safetensors", "pytorch_model.bin", "", 1])
def test_the_named_weights_must_be_safetensors_inside_the_folder(folder, name):
    edit_json(folder / "config.json", transformers_weights=name)
    assert_refused(folder, "transformers_weights is .* inside the model's folder")


def test_configs_for_several_versions_are_refused(folder):
    edit_json(folder / "config.json", configuration_files=["config.4.0.0.json"])
    assert_refused(folder, "configuration_files")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("", prefix) for prefix in ("module.", "_orig_mod.", "base_model.model.", "_forward_module.", "model.")),
        ("", "module.module._orig_mod.base_model.model."),
        ("", "_forward_module.model._orig_mod."),
        ("model.", "model._orig_mod."),
        (".self_attn.", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn."),
        ("v_proj.", "v_proj.base_layer."),
    ],
)
def test_the_names_of_wrappers_are_passed_over(folder, tiny_reference, old, new):
    edit_tensors(folder, lambda state: {key.replace(old, new, 1): it for key, it in state.items()})
    assert_is(tiny_reference, folder)


def test_a_model_that_torch_wrapped(folder, tiny_reference):
    (folder / "model.safetensors").unlink()
    torch.save(torch.nn.DataParallel(tiny_reference).state_dict(), folder / "pytorch_model.bin")
    assert_is(tiny_reference, folder)


def test_a_wrapped_copy_beside_the_weights_is_refused(folder):
    edit_tensors(folder, lambda state: state | {"module.lm_head.weight": -state["lm_head.weight"]})
    assert_refused(folder, "lm_head.weight and module.lm_head.weight are two spellings")


@pytest.mark.parametrize("name", [os.fsdecode("模型".encode("gbk")), "run [1]*?", "{0} %s \\ $HOME"], ids=ascii)
@pytest.mark.parametrize("kind", ["shards", "torch"])
def test_any_name_of_a_folder_will_do(folder, tiny_reference, name, kind):
    (folder / "model.safetensors").unlink()
    if kind == "shards":
        tiny_reference.save_pretrained(folder, max_shard_size="50KB")
    else:
        torch.save(tiny_reference.state_dict(), folder / "pytorch_model.bin")
    assert_is(tiny_reference, folder.rename(folder.with_name(name)))


@pytest.mark.parametrize("kind", ["safetensors", "zipped again", "zipped again, in one storage"])
def test_reading_many_tensors_does_not_go_through_their_file_for_each(tmp_path, kind):
    rows = torch.randn(50, 8)
    state = {f"row{n}": row if "one storage" in kind else row.clone() for n, row in enumerate(rows)}
    if kind == "safetensors":
        save_file(state, tmp_path / "model.safetensors")
    else:
        torch.save(state, tmp_path / "plain")
        with (
            zipfile.ZipFile(tmp_path / "plain") as plain,
            zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w", zipfile.ZIP_DEFLATED) as packed,
        ):
            for name in plain.namelist():
                packed.writestr(name, plain.read(name))
    tensors = Tensors(tmp_path)
    owner, name = {
        "safetensors": (safetensors_file, "safe_open"),
        "zipped again": (zipfile.ZipFile, "__init__"),
    }.get(kind, (zipfile.ZipFile, "open"))
    with mock.patch.object(
        owner, name, autospec=owner is zipfile.ZipFile or None, side_effect=getattr(owner, name)
    ) as opened:
        np.testing.assert_array_equal([tensors.read(key) for key in state], rows)
    assert opened.call_count <= 1
