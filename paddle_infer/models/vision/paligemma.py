"""PaliGemma 1 and 2: SigLIP, one projection, and Gemma."""

from dataclasses import replace

from paddle_infer.card import VisionCard
from paddle_infer.checkpoint.remap import module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import LANGUAGE_MODEL_SPELLINGS, Blueprint, VisionBlueprint, image_token_id
from paddle_infer.models.text.gemma import gemma, gemma2
from paddle_infer.models.vision.encoder import ImageEncoder
from paddle_infer.models.vision.tower import ROOT, SIGLIP_DEFAULTS, clip_style_rules, read_tower
from paddle_infer.preprocessing import IMAGE, CaptionSpec, PixelSpec, Preprocessing, PromptSpec
from paddle_infer.specs import LinearSpec

PREPROCESSING = Preprocessing(
    PromptSpec(
        bos="after_last_image",
        suffix="\n",
        bidirectional=True,
        special_tokens=(IMAGE,),
        plain_tokens=(*(f"<loc{n:04}>" for n in range(1024)), *(f"<seg{n:03}>" for n in range(128))),
    ),
    CaptionSpec(default_question="caption en", keeps_empty_question=True),
    PixelSpec(("Siglip",)),
)
_SPELLINGS = {
    **LANGUAGE_MODEL_SPELLINGS,
    r"(model\.)?vision_tower\.(vision_model\.)?": ROOT,
    r"model\.multi_modal_projector\.": "multi_modal_projector.",
}
# These stand for a section that is absent as a whole.
_DEFAULT_SECTIONS = {
    "text_config": {
        "vocab_size": 257152,
        "hidden_size": 2048,
        "intermediate_size": 16384,
        "num_hidden_layers": 18,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
    },
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 4096,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "patch_size": 14,
    },
}


def paligemma(config: Settings, tensors: Tensors) -> Blueprint:
    tensors.rename(_SPELLINGS)
    config = config.with_values({}, **{key: it for key, it in _DEFAULT_SECTIONS.items() if key not in config.values})
    text, vision = config.section("text_config"), config.section("vision_config")
    if not text.flag("use_bidirectional_attention", True):
        text.refuse("use_bidirectional_attention", "absent or true")
    # Here the option means the prompt's bidirectional prefix, which is the step's business, not the decoder's.
    causal = text.with_values({}, use_bidirectional_attention=None)
    decoder = text.choice("model_type", "gemma", {"gemma": gemma, "gemma2": gemma2})(causal, tensors)
    vision.choice("model_type", "siglip_vision_model", {"siglip_vision_model": None})
    tower = read_tower(vision.with_values(SIGLIP_DEFAULTS), tensors)
    projection = LinearSpec(tower.width, decoder.spec.embedding_width)
    marker = image_token_id(config, 256000)
    encoder = VisionBlueprint(
        VisionCard(tower.image_size, tower.tokens, projection.outputs, marker, preprocessing=PREPROCESSING),
        lambda *storage: ImageEncoder(tower, None, [projection], *storage),
        [*clip_style_rules(tower), *module("projections.0.matrix", "multi_modal_projector.linear")],
    )
    return replace(
        decoder,
        vision=encoder,
        text_config=text,
        tied=config.flag("tie_word_embeddings", True),
        ignored=rf"{decoder.ignored}|vision_model\.head\..*",  # SigLIP's pooling head, which nothing reads.
    )
