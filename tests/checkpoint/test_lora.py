"""Adapters that PEFT made, against PEFT's own unmerged model."""

import copy
import json
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from paddle_infer import CheckpointError, Engine, FusedCausalLM, Prompt, RequestError
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.jobs.outputs.run_settings import difference, run_settings
from paddle_infer.models.source import find_model
from paddle_infer.options import EngineOptions
from tests.support import gguf_files, paddleocr, vision
from tests.support.adapters import save_adapter
from tests.support.checkpoints import ABSENT, TINY, edit_json, edit_tensors, save_tiny
from tests.support.command import assert_refused, run_command
from tests.support.oracle import random_model, random_prompts, reference_logits, relative_error
from tests.support.packed_files import Scheme, save_packed

[PROMPT] = random_prompts([23], 200)
TOLERANCE = 2e-5
QV = ["q_proj", "v_proj"]
BASES = {
    "llama": ("llama", {"tie_word_embeddings": False}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {}),
    "phi": ("phi", {}),
    "gemma3": ("gemma3_text", {}),
    "ernie": ("ernie4_5", {}),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """A folder and its Transformers model for each."""
    folders = {name: tmp_path_factory.mktemp(name) for name in BASES}
    return {name: (folders[name], save_tiny(folders[name], family, **it)) for name, (family, it) in BASES.items()}


@pytest.fixture(scope="module")
def usual(bases, tmp_path_factory):
    """The base's folder, the adapter's, and PEFT's logits."""
    (base, model), folder = bases["llama"], tmp_path_factory.mktemp("adapter")
    adapted = save_adapter(folder, model, base, target_modules=[*QV, "down_proj"], use_dora=True)
    return base, folder, reference_logits(adapted, PROMPT)


@pytest.fixture
def adapter(usual, tmp_path):
    return shutil.copytree(usual[1], tmp_path / "adapter")


def logits_of(source, **options):
    return Engine.from_pretrained(source, **options).logits([PROMPT])[0]


def assert_is_merged(folder, base, model, **options):
    expected = reference_logits(save_adapter(folder, model, base, **options), PROMPT)
    assert relative_error(reference_logits(model, PROMPT), expected) > 100 * TOLERANCE
    assert relative_error(logits_of(folder), expected) < TOLERANCE


def edit_adapter(folder, edit):
    path = folder / "adapter_model.safetensors"
    tensors = {key: value.clone() for key, value in edit(load_file(path)).items()}
    path.unlink()
    save_file(tensors, path)


def save_tokenizer(folder, words):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"target_modules": r".*\.1\.mlp\..*_proj"}),
        ("llama", {"target_modules": QV, "layers_to_transform": 0}),
        ("llama", {"target_modules": QV, "modules_to_save": ["lm_head", "norm", "layers.1.mlp"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
        ("tied", {"target_modules": ["embed_tokens"]}),
        ("tied", {"target_modules": ["lm_head"]}),
        ("tied", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("tied", {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
        ("tied", {"target_modules": QV, "modules_to_save": ["embed_tokens"]}),
        ("tied", {"target_modules": QV, "modules_to_save": ["lm_head"]}),
        ("tied", {"target_modules": QV, "modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"}),
        ("gpt2", {"target_modules": ["c_proj", "wte", "wpe", "lm_head"], "use_dora": True}),
        ("gemma3", {"target_modules": ["embed_tokens", "k_proj"], "modules_to_save": ["q_norm"]}),
        ("ernie", {"target_modules": ["q_proj", "k_proj"]}),
        ("phi", {"target_modules": ["dense", "fc1", "lm_head"], "lora_bias": True, "bias": "lora_only"}),
    ],
    ids=str,
)
def test_logits_are_pefts(bases, tmp_path, base, options):
    assert_is_merged(tmp_path, *bases[base], **options)


_PATTERNS = st.sampled_from(
    ["q_proj", "proj", ".*_proj", r"1\.self_attn\.v_proj", r"^model\.layers\.0\..*", "[qk]_proj"]
)


@settings(max_examples=6)
@given(
    rank_pattern=st.dictionaries(_PATTERNS, st.integers(1, 7), max_size=1),
    alpha_pattern=st.dictionaries(_PATTERNS, st.floats(1, 9), min_size=1, max_size=1),
    use_rslora=st.booleans(),
    use_dora=st.booleans(),
)
def test_any_patterns_of_rank_and_alpha(bases, tmp_path_factory, **options):
    assert_is_merged(tmp_path_factory.mktemp("patterns"), *bases["llama"], target_modules=QV, **options)


@pytest.mark.parametrize(
    ("base", "size", "saved"),
    [
        ("phi", 230, None),
        ("tied", 205, None),
        ("tied", 230, ["embed_tokens"]),
        ("tied", 230, ["embed_tokens", "lm_head"]),
    ],
    ids=str,
)
def test_a_resized_vocabulary_comes_with_its_tokenizer(bases, tmp_path, base, size, saved):
    model = copy.deepcopy(bases[base][1])
    torch.manual_seed(0)
    model.resize_token_embeddings(size, mean_resizing=False)
    adapted = save_adapter(tmp_path, model, bases[base][0], target_modules=QV, modules_to_save=saved)
    save_tokenizer(tmp_path, [f"w{index}" for index in range(size)])
    [logits] = Engine.from_pretrained(bases[base][0], adapter=tmp_path).logits(f"w7 w{size - 1} w9")
    assert relative_error(logits, reference_logits(adapted, [7, size - 1, 9])) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("paligemma", [*QV, "linear", "patch_embedding"]),
        ("idefics3", "all-linear"),
        ("blip-2", ["qkv", "query", "q_proj", "lm_head"]),
        ("idefics", QV),
    ],
    ids=str,
)
def test_models_that_take_images(tmp_path, family, targets):
    model, processor = vision.build(family, tmp_path / "base")
    adapted = save_adapter(tmp_path / "adapter", model, tmp_path / "base", target_modules=targets, use_dora=True)
    prompt = Prompt("a photo of", images=[vision.random_image(0)])
    inputs = vision.reference_inputs(processor, prompt.text, prompt.images)
    expected = vision.reference_image_logits(adapted.get_base_model(), inputs)
    assert relative_error(vision.reference_image_logits(model, inputs), expected) > 100 * TOLERANCE
    assert relative_error(Engine.from_pretrained(tmp_path / "adapter").logits(prompt)[0], expected) < TOLERANCE


def test_paddleocr_vl_whose_modules_have_other_names_than_its_keys(tiny_paddleocr, tmp_path):
    folder, model, processor = tiny_paddleocr
    adapted = save_adapter(tmp_path, model, folder, target_modules="all-linear")
    engine = Engine.from_pretrained(tmp_path, threads=1)
    paddleocr.assert_reads_as_transformers([engine], adapted.get_base_model(), processor, new_tokens=2)


def test_a_base_without_its_prefix_and_an_adapter_as_a_pickle(bases, tmp_path):
    """As GPT-2 is published, and as PEFT saved before safetensors."""
    base = shutil.copytree(bases["gpt2"][0], tmp_path / "base")
    edit_tensors(base, lambda state: {key.removeprefix("transformer."): it for key, it in state.items()})
    adapted = save_adapter(tmp_path / "adapter", bases["gpt2"][1], target_modules=["c_fc"])
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    torch.save(
        {key.replace(".weight", ".default.weight"): it for key, it in load_file(file).items()}, file.with_suffix(".bin")
    )
    file.unlink()
    edit_json(file.with_name("adapter_config.json"), base_model_name_or_path="../base")
    assert relative_error(logits_of(file.parent), reference_logits(adapted, PROMPT)) < TOLERANCE


def test_it_is_merged_before_quantising_and_calibrating(bases, tmp_path):
    base, model = bases["llama"]
    adapted = save_adapter(tmp_path / "adapter", model, base, target_modules=QV, lora_alpha=6)
    with torch.no_grad():  # Few bits, so that no order of the sums can tip a weight to another level.
        for name, parameter in adapted.named_parameters():
            if ".lora_" in name:
                parameter.copy_((parameter * 32).round() / 32)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    words = [f"w{index}" for index in range(211)]
    for name in ("adapter", "merged"):
        save_tokenizer(tmp_path / name, words)
    for options in ({"weights": "int8"}, {"weights": "int4", "calibration": [" ".join(words * 3)]}):
        assert np.array_equal(logits_of(tmp_path / "adapter", **options), logits_of(tmp_path / "merged", **options))


@pytest.mark.parametrize(
    ("family", "scheme", "targets"),
    [
        ("llama", None, [*QV, "embed_tokens"]),
        ("llama", Scheme(symmetric=False, reordered=True), [*QV, "down_proj"]),
        ("llama", Scheme("awq", symmetric=False), "all-linear"),
        ("gpt2", Scheme(), ["c_proj"]),
    ],
    ids=str,
)
def test_a_quantised_base(tmp_path, family, scheme, targets):
    """No scheme stands for GGUF."""
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16, "intermediate_size": 96}
    model = random_model(family, **TINY[family] | sizes | {"tie_word_embeddings": True})
    if scheme:
        save_packed(base := tmp_path / "base", model, scheme)
    else:
        base = gguf_files.write_file(tmp_path / "m.gguf", *gguf_files.converted(model, lambda _: gguf_files.Type.Q4_0))
    expected = reference_logits(save_adapter(tmp_path / "adapter", model, base, target_modules=targets), PROMPT)
    assert relative_error(logits_of(tmp_path / "adapter", weights="float32"), expected) < TOLERANCE
    # The portable backend does not round the inputs, so the error is that of the merged matrices' eight bits.
    engine = Engine.from_pretrained(base, backend="portable", adapter=tmp_path / "adapter")
    effect = relative_error(reference_logits(model, PROMPT), expected)
    assert engine.info.weights.endswith("int4") and relative_error(engine.logits([PROMPT])[0], expected) < effect / 5
    assert relative_error(logits_of(tmp_path / "adapter"), expected) < effect / 3


def test_a_change_that_bfloat16_would_round_away_is_kept(bases, tmp_path):
    model = copy.deepcopy(bases["llama"][1])
    copy.deepcopy(model).bfloat16().save_pretrained(tmp_path / "base")
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    save_adapter(tmp_path / "large", model, tmp_path / "base", target_modules=QV)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Engine.from_pretrained(tmp_path / "large").info.weights == "bfloat16"
    adapted = save_adapter(tmp_path / "small", model, tmp_path / "base", target_modules=QV, lora_alpha=0.015)
    with pytest.warns(UserWarning, match="rounding to bfloat16 keeps only .* loaded as float32"):
        assert relative_error(logits_of(tmp_path / "small"), reference_logits(adapted, PROMPT)) < TOLERANCE
    with pytest.warns(UserWarning, match="rounding to bfloat16 keeps only .* Set weights to"):
        assert Engine.from_pretrained(tmp_path / "small", "bfloat16").info.weights == "bfloat16"


def test_exports_layers_and_verify(usual, tmp_path):
    base, adapter, expected = usual
    assert run_command("export", "--model", base, "--adapter", adapter, "--output", tmp_path / "export").code == 0
    assert relative_error(logits_of(tmp_path / "export"), expected) < TOLERANCE
    with pytest.raises(RequestError, match=r"is an export.*Export its checkpoint again"):
        logits_of(tmp_path / "export", adapter=adapter)
    assert (
        relative_error(FusedCausalLM.from_pretrained(base, adapter=adapter).engine().logits([PROMPT])[0], expected)
        < TOLERANCE
    )
    verify = ("verify", "--export", tmp_path / "export", "--skip", "quality", "--skip", "backends", "--model")
    assert (run_command(*verify, adapter).code, run_command(*verify, base).code) == (0, 1)


def test_ranks_merge_it_too(usual):
    assert relative_error(logits_of(usual[1], tensor_parallel=2), usual[2]) < TOLERANCE


def test_another_working_folder_finds_the_same_files(usual, adapter, monkeypatch):
    monkeypatch.chdir(adapter.parent)
    shutil.copytree(usual[0], "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="base")
    factories = [EngineFactory("adapter"), EngineFactory("base", EngineOptions(adapter="adapter"))]
    sent = pickle.dumps([factory.pinned() for factory in factories])
    monkeypatch.chdir(usual[0])
    for factory in pickle.loads(sent):
        assert (factory.source().path, factory.source().adapter) == (adapter.with_name("base"), adapter)


def test_a_resume_knows_an_adapter_by_its_files(usual, adapter):
    def settings_of(model, **options):
        return run_settings(EngineFactory(str(model), EngineOptions(**options)), {})

    base, original, _ = usual
    before = settings_of(base, adapter=original)
    assert difference(json.loads(json.dumps(before)), settings_of(adapter)) is None
    assert "--adapter" in difference(before, settings_of(base))
    assert "--adapter" in difference({"model": before["model"]}, before)  # As the first release wrote it.
    edit_json(adapter / "adapter_config.json", lora_alpha=6)
    assert "--adapter" in difference(before, rescaled := settings_of(adapter))
    edit_adapter(adapter, lambda state: {key: -value for key, value in state.items()})
    assert "--adapter" in difference(rescaled, settings_of(adapter))


def test_an_adapter_beside_weights_is_applied_only_on_request(usual, adapter):
    shutil.copytree(usual[0], adapter, dirs_exist_ok=True)
    for options in ({}, {"adapter": usual[1]}):
        with pytest.raises(CheckpointError, match="beside a whole model"):
            logits_of(adapter, **options)
    assert relative_error(logits_of(adapter, adapter=str(adapter)), usual[2]) < TOLERANCE


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type is 'SEQ_CLS'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights.*path_initial_model_for_weight_conversion"),
        ({"layer_replication": [[0, 1], [0, 2]]}, "layer_replication is set"),
        ({"alora_invocation_tokens": [0]}, "alora_invocation_tokens is set"),
        ({"target_parameters": ["mlp.up_proj.weight"]}, "target_parameters is set"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices is set"),
        ({"use_next_years_method": True}, "use_next_years_method is set"),
        ({"r": 4}, "the rank 4"),
        ({"lora_alpha": "16"}, "lora_alpha is '16'"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern.*regular expressions"),
        ({"use_dora": False}, "does not expect .*lora_magnitude_vector"),
        ({"base_model_name_or_path": ABSENT}, "does not name its base"),
        ({"base_model_name_or_path": "/trainer/llama"}, "'/trainer/llama'.*this folder as the adapter"),
    ],
    ids=str,
)
def test_what_is_not_implemented_or_is_wrong_is_named(adapter, changes, words):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(CheckpointError, match=words):
        logits_of(adapter)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda state: state | {"base_model.model.score.weight": torch.ones(2, 54)}, "matches .*score.weight"),
        (lambda state: {key.replace("v_proj", "w_proj"): it for key, it in state.items()}, "matches .*w_proj"),
        (lambda state: state | {"base_model.model.model.norm.weight": torch.ones(5)}, r"norm.weight has shape \[5\]"),
        (lambda state: state | {"base_model.model.lm_head.weight": torch.ones(300, 54)}, "211 and 300 rows"),
        (lambda state: {key: it for key, it in state.items() if "v_proj.lora_B" not in key}, "lacks .*v_proj.lora_B"),
        (lambda state: {key: it / 0 for key, it in state.items()}, "adapter_model.safetensors has non-finite"),
        (lambda state: {}, "has no tensors"),
    ],
)
def test_tensors_that_do_not_fit_are_named(adapter, edit, words):
    edit_adapter(adapter, edit)
    with pytest.raises(CheckpointError, match=words):
        logits_of(adapter)


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({"hidden_size": 48}, "of shape"),
        ({"num_hidden_layers": 1}, "nothing that matches"),
        ({"num_hidden_layers": 3}, r"no tensors for model\.layers\.2\."),
    ],
)
def test_a_wrong_base_is_refused(usual, tmp_path, sizes, words):
    save_tiny(tmp_path, "llama", **sizes)
    with pytest.raises(CheckpointError, match=f"{words}.*trained on.*{usual[0].name}"):
        logits_of(tmp_path, adapter=usual[1])


def test_a_wrong_base_is_told_by_its_name_before_a_download(usual, adapter, monkeypatch):
    monkeypatch.setattr("paddle_infer.checkpoint.hub.fetch_model", lambda *_: usual[0])
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="mirror/Meta-Tiny-3.1-bnb-4bit")
    for name in ("owner/tiny-3.1", "other/Tiny-3.1-GGUF:Q4_K_M"):
        assert find_model(name, EngineOptions(adapter=adapter)).path == usual[0]
    with pytest.raises(RequestError, match="trained on 'mirror/Meta-Tiny"):
        find_model("owner/Tiny-3.1-Instruct", EngineOptions(adapter=adapter))


def test_wrong_arguments_and_broken_folders(usual, adapter):
    base, file = usual[0], adapter / "adapter_model.safetensors"
    for options, words in [
        ({"adapter": [adapter]}, "adapter must be one folder"),
        ({"revision": "../main"}, "revision must be"),
        ({"revision": "v1"}, "revision is for a Hugging Face name"),
    ]:
        with pytest.raises(RequestError, match=words):
            logits_of(base, **options)
    with pytest.raises(RequestError, match="is an adapter too"):
        logits_of(usual[1], adapter=adapter)

    def generate(given):
        return run_command("generate", "Hi", "--model", base, "--adapter", given)

    assert_refused(generate(file), "is a file")
    assert_refused(generate(Path(base).parent), "is not an adapter")
    file.write_bytes(file.read_bytes()[:-9])
    assert_refused(generate(adapter), file)
    file.unlink()
    assert_refused(generate(adapter), "adapter_model.safetensors")
