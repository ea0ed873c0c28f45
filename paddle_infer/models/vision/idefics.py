"""Idefics: CLIP, an optional perceiver resampler, and Llama with gated cross-attention between its layers."""

from dataclasses import replace

from paddle_infer.card import VisionCard
from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import CAPTION_REQUEST, AddedVocabulary, Blueprint, VisionBlueprint, read_layers
from paddle_infer.models.gated_cross_attention import gated_cross_attention_rules
from paddle_infer.models.text.llama import llama
from paddle_infer.models.vision.encoder import ImageEncoder
from paddle_infer.models.vision.perceiver import Perceiver, PerceiverSpec, perceiver_rules
from paddle_infer.models.vision.tower import ROOT, clip_style_rules, read_tower
from paddle_infer.preprocessing import CLIP_MEAN, CLIP_STD, CaptionSpec, PixelSpec, Preprocessing, PromptSpec
from paddle_infer.specs import CrossAttentionSpec, LinearSpec

PREPROCESSING = Preprocessing(
    PromptSpec(bos="start", fence="<fake_token_around_image>", strip_spaces=True),
    CaptionSpec(
        "User:<image>{question}<end_of_utterance>\nAssistant:",
        default_question=CAPTION_REQUEST,
        optional_tokens=("<end_of_utterance>",),  # Only the instructed models have it.
        opens_turn=True,
    ),
    PixelSpec(("Idefics",), CLIP_MEAN, CLIP_STD, size_keys=("image_size", "size")),
)
_CROSS_LAYER = "model.gated_cross_attn_layers.{}"
_PERCEIVER = "model.perceiver_resampler."
_TOWER_DEFAULTS = {
    "intermediate_size": 5120,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "patch_size": 14,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
}
# The features skip the tower's last norm.
_UNUSED = r"vision_model\.(post_layernorm\..*|embeddings\.position_ids)"


def idefics(config: Settings, tensors: Tensors) -> Blueprint:
    tensors.rename({r"model\.vision_model\.": ROOT})
    decoder = llama(config, tensors)
    stack = decoder.spec.transformer
    interval = config.size("cross_layer_interval", 1)
    cross_layers = config.quotient("cross_layer_interval", stack.layers, interval)
    gate_shape = config.choice("alpha_type", "float", {"float": (1,), "vector": (1, 1, stack.width)})
    qk_norm = config.flag("qk_layer_norms", False)
    rules = list(decoder.rules)
    for index in range(cross_layers):
        rules += gated_cross_attention_rules(f"cross.{index}", _CROSS_LAYER.format(index), gate_shape, qk_norm)

    added = config.size("additional_vocab_size") if config.values.get("additional_vocab_size") else 0
    added_keys = ("model.embed_tokens.additional_embedding.weight", "lm_head.additional_fc.weight")
    return replace(
        decoder,
        spec=replace(decoder.spec, vocab_size=decoder.spec.vocab_size + added, cross_attention_interval=interval),
        rules=rules,
        added_vocabulary=AddedVocabulary(added, *added_keys) if added else None,
        vision=_image_encoder(config, tensors, stack.heads * stack.head_size, cross_layers),
        ignored=f"{decoder.ignored}|{_UNUSED}",
    )


def _image_encoder(config: Settings, tensors: Tensors, inner_width: int, cross_layers: int) -> VisionBlueprint:
    """Its features are the keys and values of all cross layers, so they are computed once for each image."""
    vision = config.section("vision_config")
    width = vision.size(vision.spelling("hidden_size", "embed_dim"), 768)
    tower = read_tower(
        vision.with_values(_TOWER_DEFAULTS, hidden_size=width), tensors, class_token=True, norm_first=True
    )
    rules = [
        *clip_style_rules(tower, patch_bias=False),
        Rule("tower.constants.class_token", (ROOT + "embeddings.class_embedding",)),
    ]
    for index in range(cross_layers):
        sources = (f"{_CROSS_LAYER.format(index)}.cross_attn.{x}_proj" for x in "kv")
        rules += module(f"projections.{index}.matrix", *sources, bias=False, parts=(inner_width,) * 2)
    perceiver = None
    if config.flag("use_resampler", False):
        perceiver = _read_perceiver(config.section("perceiver_config"), tensors, width)
        rules += perceiver_rules(perceiver, "resampler.", _PERCEIVER)
    projections = [LinearSpec(width, 2 * inner_width)] * cross_layers
    rows = perceiver.latents if perceiver else tower.tokens
    feature_width = 2 * inner_width * cross_layers
    return VisionBlueprint(
        VisionCard(tower.image_size, rows, feature_width, None, cross_attention=True, preprocessing=PREPROCESSING),
        lambda *storage: ImageEncoder(
            tower, Perceiver(perceiver, *storage) if perceiver else None, projections, *storage
        ),
        rules,
    )


def _read_perceiver(options: Settings, tensors: Tensors, width: int) -> PerceiverSpec:
    return PerceiverSpec(
        width=width,
        depth=read_layers(options, "resampler_depth", 6, tensors, _PERCEIVER + "blocks.{}."),
        heads=CrossAttentionSpec(options.size("resampler_n_heads", 16), options.size("resampler_head_dim", 96)),
        latents=options.size("resampler_n_latents", 64),
        qk_norm=options.flag("qk_layer_norms_perceiver", False),
    )
