"""Randomised, odd-sized checkpoints that take images, from text and image files, against Transformers."""

import json
import re

import numpy as np
import pytest
import torch

from paddle_infer import CheckpointError, Engine, Prompt
from tests.support.checkpoints import ABSENT, edit_json, edit_tensors
from tests.support.devices import native
from tests.support.oracle import relative_error
from tests.support.vision import (
    FAMILIES,
    assert_matches_transformers,
    build,
    mixed_prompts,
    random_image,
    reference_image_logits,
    reference_inputs,
)

TOLERANCE = 2e-5


def load(folder, backend=None):
    return Engine.from_pretrained(folder, "float32", backend or native(), threads=1)


def assert_matches(family, folder, model, processor, backends=None):
    engines = [load(folder, backend) for backend in backends or (native(), "portable")]
    assert_matches_transformers(engines, model, processor, mixed_prompts(family, folder), new_tokens=4)


OTHER_TOWER = {"layer_norm_eps": 1e-3, "hidden_act": "quick_gelu", "image_size": 23, "patch_size": 5}
VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("blip-2", {"vision_config": OTHER_TOWER | {"qkv_bias": False}, "qformer_config": {"layer_norm_eps": 5e-4}}),
    ("blip-2", {"qformer_config": {"cross_attention_frequency": 1, "hidden_act": "relu"}}),
    ("blip-2", {"qformer_config": {"cross_attention_frequency": 3}}),
    ("paligemma", {"vision_config": OTHER_TOWER | {"vision_use_head": True}, "tie_word_embeddings": False}),
    ("paligemma2", {"text_config": {"sliding_window": 50, "attn_logit_softcapping": None}}),
    ("idefics", {"use_resampler": False, "perceiver_config": {"use_resampler": True}}),
    ("idefics", {"qk_layer_norms": False, "alpha_type": "float", "cross_layer_interval": 1}),
    ("idefics", {"perceiver_config": {"qk_layer_norms_perceiver": False}, "additional_vocab_size": 0}),
    ("idefics", {"vision_config": OTHER_TOWER, "rms_norm_eps": 0.1, "hidden_act": "gelu"}),
    ("idefics", {"tie_word_embeddings": True, "cross_layer_interval": 4}),
    ("idefics3", {"vision_config": OTHER_TOWER, "tie_word_embeddings": True}),
    ("idefics3", {"vision_config": {"patch_size": 4}, "scale_factor": 3}),
]


@pytest.mark.parametrize(("family", "options"), VARIANTS, ids=str)
def test_variant(tmp_path, family, options):
    assert_matches(family, tmp_path, *build(family, tmp_path, **options))


def respell_as_in_4x(folder):
    def respell(config):
        rope = config.pop("rope_parameters", None)
        config = {name: respell(value) if name.endswith("_config") else value for name, value in config.items()}
        config["torch_dtype"] = config.pop("dtype", None)
        config.pop("layer_types", None)
        return config | ({"rope_theta": rope["rope_theta"], "rope_scaling": None} if rope else {})

    (folder / "config.json").write_text(json.dumps(respell(json.loads((folder / "config.json").read_text()))))
    pixels = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    edit_json(folder / "processor_config.json", image_processor=ABSENT)


def rename(state, names):
    for old, new in names.items():
        state = {re.sub(f"^{old}", new, key): value for key, value in state.items()}
    return state


PALIGEMMA_4X = {
    "model.language_model": "language_model.model",
    "model.vision_tower": "vision_tower.vision_model",
    "model.multi_modal": "multi_modal",
    "lm_head": "language_model.lm_head",
}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}


@pytest.mark.parametrize(
    ("family", "options", "names", "buffers"),
    [
        ("blip-2", {}, {}, []),
        ("paligemma", {"text_config": ROPE}, PALIGEMMA_4X, []),
        ("paligemma2", {"text_config": ROPE}, PALIGEMMA_4X, []),
        ("paligemma", {}, {"model.vision_tower": "model.vision_tower.vision_model"}, []),
        (
            "idefics",
            {},
            {},
            [
                "model.vision_model.embeddings.position_ids",
                "model.layers.1.self_attn.rotary_emb.inv_freq",
                "model.gated_cross_attn_layers.0.cross_attn.rotary_emb.inv_freq",
            ],
        ),
        ("idefics3", {"text_config": ROPE}, {}, []),
    ],
    ids=["blip-2", "paligemma", "paligemma2", "paligemma-late-4.x", "idefics", "idefics3"],
)
def test_the_spellings_of_transformers_4(tmp_path, family, options, names, buffers):
    model, processor = build(family, tmp_path, **options)
    edit_tensors(tmp_path, lambda _: rename(model.state_dict(), names) | dict.fromkeys(buffers, torch.ones(3)))
    respell_as_in_4x(tmp_path)
    assert_matches(family, tmp_path, model, processor, [native()])


def test_paligemma_under_the_keys_that_transformers_5_holds_in_memory(tmp_path):
    model, processor = build("paligemma", tmp_path)
    edit_tensors(tmp_path, lambda _: model.state_dict())
    assert_matches("paligemma", tmp_path, model, processor, [native()])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_without_the_values_that_are_defaults(tmp_path, family):
    def without_defaults(saved, config):
        defaults = type(config)().to_dict()
        return {
            name: without_defaults(value, getattr(config, name)) if name.endswith("_config") else value
            for name, value in saved.items()
            if name == "model_type" or name not in defaults or value != defaults[name]
        }

    model, processor = build(family, tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(without_defaults(json.loads(path.read_text()), model.config)))
    assert "layer_norm_eps" not in path.read_text()
    assert_matches(family, tmp_path, model, processor, [native()])


def test_smolvlm_is_idefics3_by_another_name(tmp_path):
    model, processor = build("idefics3", tmp_path)
    edit_json(tmp_path / "config.json", model_type="smolvlm")
    assert_matches("idefics3", tmp_path, model, processor, [native()])


def test_an_old_blip2_without_an_image_token(tmp_path):
    model, processor = build("blip-2", tmp_path)
    edit_json(tmp_path / "config.json", image_token_index=ABSENT)
    edit_json(tmp_path / "processor_config.json", num_query_tokens=ABSENT)
    added = json.loads((tmp_path / "tokenizer.json").read_text())["added_tokens"]
    edit_json(tmp_path / "tokenizer.json", added_tokens=[token for token in added if token["content"] != "<image>"])
    assert_matches("blip-2", tmp_path, model, processor)


def test_blip2_stops_at_the_newline_that_its_text_config_names(tmp_path):
    model, _ = build("blip-2", tmp_path)
    (tmp_path / "generation_config.json").unlink()
    assert load(tmp_path)._runner.card.eos_token_ids == (model.config.text_config.eos_token_id,)


def test_blip2_with_another_language_model_is_refused_by_name(tmp_path):
    build("blip-2", tmp_path)
    edit_json(tmp_path / "config.json", text_config={"model_type": "bart"}, is_encoder_decoder=True)
    with pytest.raises(CheckpointError, match=r"model_type is 'bart'.*one of opt, t5"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "section", "option", "value"),
    [
        ("blip-2", "qformer_config", "use_qformer_text_input", True),
        ("blip-2", "qformer_config", "layer_norm_eps", 0.1),
        ("paligemma", "text_config", "model_type", "gemma3_text"),
        ("paligemma", "text_config", "is_causal", False),
        ("idefics", "vision_config", "num_channels", 1),
        ("idefics3", "vision_config", "patch_size", 25),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, family, section, option, value):
    build(family, tmp_path)
    path = tmp_path / "config.json"
    edit_json(path, **{section: json.loads(path.read_text())[section] | {option: value}})
    with pytest.raises(CheckpointError, match=f"{section}.{option}"):
        load(tmp_path)


@torch.no_grad()
def test_blip2_takes_ready_made_features(tmp_path, backend):
    model, processor = build("blip-2", tmp_path)
    inputs, engine = reference_inputs(processor, "a photo of", [random_image(0)]), load(tmp_path, backend)
    features = model.get_image_features(inputs["pixel_values"]).pooler_output[0].numpy()
    (logits,) = engine.logits(Prompt(text="a photo of", images=[features]))
    assert relative_error(logits, reference_image_logits(model, inputs)) < TOLERANCE
    assert engine.info.tiles_encoded == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_or_unknown_tensor_of_the_tower_is_refused_by_name(tmp_path, family):
    build(family, tmp_path)
    edit_tensors(tmp_path, lambda state: state | {"stray.weight": torch.ones(3)})
    with pytest.raises(CheckpointError, match=r"stray\.weight"):
        load(tmp_path)
    edit_tensors(tmp_path, lambda state: {key: state[key] for key in state if "1.layer_norm2.bias" not in key})
    with pytest.raises(CheckpointError, match=r"1\.layer_norm2\.bias"):
        load(tmp_path)


@pytest.mark.parametrize("family", ["paligemma", "paligemma2"])
def test_paligemmas_last_prompt_token_affects_the_first_image_position(tmp_path, family, backend):
    model, processor = build(family, tmp_path)
    images, texts = [random_image(0)], ["is it a cat or B", "is it a cat or C"]
    first, second = (
        each[0] for each in load(tmp_path, backend).logits([Prompt(text, images=images) for text in texts])
    )
    assert relative_error(first, second) > 100 * TOLERANCE
    for actual, text in zip((first, second), texts, strict=True):
        expected = reference_image_logits(model, reference_inputs(processor, text, images))[0]
        assert relative_error(actual, expected) < TOLERANCE


def test_an_idefics_image_cannot_affect_the_text_before_it(tmp_path, backend):
    _, processor = build("idefics", tmp_path)
    engine, text = load(tmp_path, backend), "Before any<image>between the two<image>and after"
    cat, dog, owl = map(random_image, range(3))
    ids = reference_inputs(processor, text, [cat, dog])["input_ids"][0].numpy()
    (original,) = engine.logits(Prompt(text, images=[cat, dog]))
    for start, images in zip(np.flatnonzero(ids == processor.image_token_id), ([owl, dog], [cat, owl]), strict=True):
        (changed,) = engine.logits(Prompt(text, images=images))
        np.testing.assert_array_equal(changed[:start], original[:start])
        assert (np.abs(changed - original)[start:].max(-1) > 1e-3).all()


def test_in_idefics_the_end_of_a_document_hides_its_image(tmp_path):
    model, processor = build("idefics", tmp_path)
    prompts = [Prompt("<image>One</s>Two<image>Three</s>Four", images=[random_image(0), random_image(1)])]
    assert_matches_transformers([load(tmp_path)], model, processor, prompts)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_an_images_embedding_is_the_mean_of_the_towers_tokens(tmp_path, family, backend):
    model, processor = build(family, tmp_path)
    tower = next(module for name, module in model.named_modules() if name.endswith(("vision_model", "vision_tower")))
    images = [random_image(0), random_image(1, 20, 70)]
    tiles = [reference_inputs(processor, "A", [image])["pixel_values"].reshape(-1, 3, 24, 24) for image in images]
    expected = np.stack([tower(each).last_hidden_state.mean((0, 1)).numpy() for each in tiles])
    actual = load(tmp_path, backend).embed_images(images)
    assert actual.dtype == np.float32
    assert relative_error(actual, expected) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_smaller_weight_formats_stay_near_float32(tmp_path, family, backend):
    model, processor = build(family, tmp_path)
    prompt = mixed_prompts(family, tmp_path)[0]
    expected = reference_image_logits(model, reference_inputs(processor, prompt.text, prompt.images))
    # Each bound is some ten times the rounding of one weight, but int4's: unrelated logits would give 1.4.
    for weights, bound in {"float16": 5e-3, "bfloat16": 4e-2, "int8": 8e-2, "int4": 0.7}.items():
        (logits,) = Engine.from_pretrained(tmp_path, weights, backend, threads=1).logits(prompt)
        assert TOLERANCE < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < bound, weights
