"""PaddleOCR-VL: SigLIP for images of any size, a projector, and ERNIE 4.5 with rotary positions on three axes."""

from dataclasses import replace

from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import Blueprint, image_token_id
from paddle_infer.models.rotary import axial_rotary, with_rotary_sections
from paddle_infer.models.text.ernie import ernie_as_llama
from paddle_infer.models.vision.patch_tower import PatchTowerSpec, patch_blueprint
from paddle_infer.models.vision.tower import ROOT, attention_rules, layer_rules, patch_rules, read_tower
from paddle_infer.preprocessing import CLIP_MEAN, CLIP_STD, CaptionSpec, PixelSpec, Preprocessing, PromptSpec
from paddle_infer.specs import NormSpec

PREPROCESSING = Preprocessing(
    PromptSpec(
        token="<|IMAGE_PLACEHOLDER|>",
        opening="<|IMAGE_START|>",
        closing="<|IMAGE_END|>",
        kept_tokens=("<fcel>", "<ecel>", "<lcel>", "<ucel>", "<xcel>", "<nl>"),  # The cells and rows of a table.
    ),
    CaptionSpec(
        "<|begin_of_sentence|>User: <image>{question}\nAssistant: ",
        default_question="OCR:",
        opens_turn=True,
        chat_question="OCR:",
        tasks=(
            "OCR:",
            "Table Recognition:",
            "Formula Recognition:",
            "Chart Recognition:",
            "Seal Recognition:",
            "Spotting:",
        ),
    ),
    PixelSpec(("PaddleOCRVL", "Siglip"), CLIP_MEAN, CLIP_STD),  # PaddleX calls the same processor Siglip.
)
# The published keys, and those of Transformers' own modules.
_SPELLINGS = {
    r"(model\.)?visual\.vision_model\.": ROOT,
    r"model\.projector\.": "mlp_AR.",
    r"model\.language_model\.": "model.",
}
# SigLIP's pooling head and a second table of positions are published, and nothing reads them.
_UNUSED = r"vision_model\.(head\..*|embeddings\.(packing_position_embedding\.weight|position_ids))"
_TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 384,
    "patch_size": 14,
    "hidden_act": "gelu_pytorch_tanh",
}


def paddleocr_vl(config: Settings, tensors: Tensors) -> Blueprint:
    tensors.rename(_SPELLINGS)
    text = config.section("text_config") if "text_config" in config.values else config
    for key in ("use_3d_rope", "rope_is_neox_style"):  # Baidu's own code has these options, and Transformers does not.
        if not text.flag(key, True):
            text.refuse(key, "absent or true")
    decoder = ernie_as_llama(text, tensors)
    spec = with_rotary_sections(decoder.spec, text, (16, 24, 24))
    tower = _read_tower(config.section("vision_config").with_values(_TOWER_DEFAULTS), tensors, spec.embedding_width)
    return replace(
        decoder,
        spec=spec,
        vision=patch_blueprint(tower, _tower_rules(tower), image_token_id(config, 100295), PREPROCESSING),
        text_config=text,
        tied=config.flag("tie_word_embeddings", True) or text.flag("tie_word_embeddings", True),
        ignored=f"{decoder.ignored}|{_UNUSED}",
    )


def _read_tower(config: Settings, tensors: Tensors, feature_width: int) -> PatchTowerSpec:
    siglip, rope = read_tower(config, tensors), config.section("rope_parameters")
    rope.choice("rope_type", "axial", dict.fromkeys(("axial", "default")))
    head_size = siglip.transformer.head_size
    if head_size % 4:
        config.refuse("num_attention_heads", "such that a head's size is a multiple of 4, for rotary on two axes")
    theta = (rope if "rope_theta" in rope.values else config).number("rope_theta", 10000.0, lowest=1e-6)
    return PatchTowerSpec(
        siglip.transformer.with_layers(rotary=axial_rotary(head_size, theta)),
        siglip.patch_size,
        config.size("spatial_merge_size", 2),
        feature_width,
        projector_norm=NormSpec("layer", 1e-5),
        position_side=siglip.grid,
        final_norm=True,
    )


def _tower_rules(spec: PatchTowerSpec) -> list[Rule]:
    return [
        *patch_rules("patches", spec.transformer.width, spec.patch_size),
        Rule("table.matrix.weight", (ROOT + "embeddings.position_embedding.weight",), transposed=True),
        *attention_rules("tower"),
        *layer_rules("tower"),
        *module("norm", ROOT + "post_layernorm"),
        *module("projector_norm", "mlp_AR.pre_norm"),
        *module("merged.matrix", "mlp_AR.linear_1"),
        *module("features.matrix", "mlp_AR.linear_2"),
    ]
