"""A setting that can stand in several places is taken from the one that Transformers takes it from."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import CheckpointError, Engine
from paddle_infer.checkpoint.contents import read_checkpoint
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.models.loader import load_model
from paddle_infer.models.rotary import read_rotary
from paddle_infer.models.vision import blip2, paligemma
from paddle_infer.ops.selection import select_backend
from paddle_infer.processing.tiling import read_tiler
from paddle_infer.processing.tokenizer import load_tokenizer
from tests.support.checkpoints import edit_json, edit_tensors, save_tiny
from tests.support.oracle import load_reference, reference_logits, relative_error
from tests.support.vision import _byte_level_tokenizer, build, piece_vocabulary, random_image

ORIGINAL = "original_max_position_embeddings"
SHARED = {
    "rope_theta": st.sampled_from([50.0, 700, 1e5]),
    "partial_rotary_factor": st.sampled_from([0.25, 0.75, 1.0]),
    ORIGINAL: st.sampled_from([16, 40, 200]),
}
SCALINGS = [
    {"rope_type": "default"},
    {"type": "linear", "factor": 2.0},
    {"type": "linear", "rope_type": "yarn", "factor": 3.0},
    {"rope_type": "yarn", "factor": 4.0, "truncate": None},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
]
SECTIONS = st.sampled_from([None, {}]) | st.builds(
    dict.__or__, st.sampled_from(SCALINGS), st.fixed_dictionaries({}, optional=SHARED)
)


@given(st.fixed_dictionaries({}, optional=SHARED | {"rope_scaling": SECTIONS, "rope_parameters": SECTIONS}))
@settings(max_examples=150)
def test_rotary_settings(values):
    config = transformers.PhiConfig(hidden_size=64, num_attention_heads=2, **json.loads(json.dumps(values)))
    expected = transformers.models.phi.modeling_phi.PhiRotaryEmbedding(config)
    spec, _ = read_rotary(Settings(values), 32, config.max_position_embeddings, 0.5)
    np.testing.assert_allclose(spec.frequencies, expected.inv_freq, rtol=2e-6)
    assert spec.scale == pytest.approx(expected.attention_scaling)


def test_an_alias_overrides_the_options_own_name(tmp_path):
    save_tiny(tmp_path, "gpt2")
    edit_json(tmp_path / "config.json", n_head=3, num_attention_heads=7)
    [logits] = Engine.from_pretrained(tmp_path).logits([[5, 9, 100, 7]])
    assert relative_error(logits, reference_logits(load_reference(tmp_path), [5, 9, 100, 7])) < 2e-5


def eos_ids(folder):
    return load_model(read_checkpoint(folder), select_backend("cpu", "cpu"), None).card.eos_token_ids


@pytest.mark.parametrize("family", ["idefics3", "paligemma", "blip-2"])
def test_eos_at_the_top_level_and_in_the_decoders_section(tmp_path, family):
    model, _ = build(family, tmp_path, text_config={"eos_token_id": 7})
    (tmp_path / "generation_config.json").unlink()
    for top_level in (9, None):
        edit_json(tmp_path / "config.json", eos_token_id=top_level)
        reference = type(model).from_pretrained(tmp_path)
        generating = reference.language_model if family == "blip-2" else reference
        assert eos_ids(tmp_path) == (generating.generation_config.eos_token_id,)


@torch.no_grad()
def test_each_part_of_a_tied_vocabulary_is_tied_by_itself(tmp_path):
    model, processor = build("idefics", tmp_path, tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda state: state | {"lm_head.additional_fc.weight": torch.ones(3, 54)})
    inputs = processor(text=[["a cat"]])
    expected = type(model).from_pretrained(tmp_path, attn_implementation="eager")(**inputs).logits[0].numpy()
    assert relative_error(Engine.from_pretrained(tmp_path).logits(inputs["input_ids"].tolist())[0], expected) < 2e-5


@pytest.mark.parametrize("kind", ["Blip", "Siglip", "CLIP", "ViT"])
def test_pixels_take_the_defaults_of_the_processor_that_is_named(kind):
    values, image = {"size": {"height": 24, "width": 24}, "do_center_crop": False}, random_image(0)
    expected = getattr(transformers, f"{kind}ImageProcessorPil")(**values)(image, return_tensors="np").pixel_values
    named = Settings(values | {"image_processor_type": f"{kind}ImageProcessorFast"})
    np.testing.assert_allclose(read_tiler(named, paligemma.PREPROCESSING, 24, None)(image).values, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("values", "word"),
    [
        ({"image_processor_type": "Idefics3ImageProcessor"}, "image_processor_type"),
        ({"feature_extractor_type": "CLIPFeatureExtractor"}, "do_center_crop"),
        ({"do_pad": True, "pad_size": {"height": 32, "width": 32}}, "pad_size"),
    ],
)
def test_other_preprocessing_is_refused(values, word):
    with pytest.raises(CheckpointError, match=word):
        read_tiler(Settings(values), blip2.PREPROCESSING, 24, None)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenizers")
    gpt2 = _byte_level_tokenizer(bos_token="<s>")
    gpt2.add_tokens(["<old>"])
    gpt2.save_pretrained(root / "gpt2")
    for name, spaced in (("llama", True), ("unspaced llama", False)):
        vocabulary = piece_vocabulary("<unk>", "<s>", "</s>")
        transformers.LlamaTokenizer(**vocabulary, add_prefix_space=spaced).save_pretrained(root / name)
    return root


def described(content, **flags):
    return {"added_tokens_decoder": {"267": {"content": content, **flags}}}


@pytest.mark.parametrize(
    ("kind", "config", "files"),
    [
        ("gpt2", described("<old>"), {"added_tokens": {"<a>": 268}, "special_tokens_map": {"pad_token": "<b>"}}),
        ("gpt2", {}, {"added_tokens": {"<a>": 268, "<old>": 267}, "special_tokens_map": {"pad_token": "<b>"}}),
        ("gpt2", described("<old>", special=True, lstrip=True), {}),
        ("gpt2", described("<old>") | {"pad_token": "<old>"}, {}),
        ("gpt2", {"extra_special_tokens": ["<a>"], "additional_special_tokens": ["<b>"]}, {}),
        ("gpt2", {"extra_special_tokens": {"image_token": "<a>"}, "additional_special_tokens": ["<b>"]}, {}),
        ("gpt2", {"extra_special_tokens": ["<a>"]}, {"special_tokens_map": {"extra_special_tokens": ["<b>"]}}),
        ("gpt2", {"extra_special_tokens": ["<a>"], "image_token": "<b>"}, {}),
        ("gpt2", {"pad_token": "<old>"}, {}),
        ("gpt2", described("<old>", special=False, normalized=True) | {"pad_token": "<old>"}, {}),
        ("gpt2", {"pad_token": "<a>", "sep_token": "<b>"}, {}),
        ("gpt2", {}, {"special_tokens_map": {"mask_token": {"content": "<a>", "lstrip": True, "rstrip": True}}}),
        ("gpt2", {"add_prefix_space": True}, {}),
        ("llama", {"add_bos_token": True, "add_eos_token": True}, {}),
        ("llama", {"add_prefix_space": False}, {}),
        ("unspaced llama", {"add_prefix_space": True}, {}),
    ],
    ids=str,
)
def test_tokenizer_files_that_disagree(tokenizers, tmp_path, kind, config, files):
    shutil.copytree(tokenizers / kind, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "tokenizer_config.json", **config)
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    tokenizer, reference = load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = "the <a> cat <b> sat <old> on</s>it"
    ids = reference(text).input_ids
    assert tokenizer.encode(text) == ids
    assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("change", [{"split_special_tokens": True}, {"fast_tokenizer_files": ["tokenizer.4.0.json"]}])
def test_other_tokenizer_settings_are_refused(tokenizers, tmp_path, change):
    shutil.copytree(tokenizers / "gpt2", tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "tokenizer_config.json", **change)
    with pytest.raises(CheckpointError, match=f"tokenizer_config.json: {next(iter(change))}"):
        load_tokenizer(tmp_path)
