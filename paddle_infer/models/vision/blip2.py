"""BLIP-2 with OPT or Flan-T5 as its language model."""

from dataclasses import replace

from paddle_infer.card import VisionCard
from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import (
    ACTIVATIONS,
    Blueprint,
    VisionBlueprint,
    image_token_id,
    read_epsilon,
    read_layers,
)
from paddle_infer.models.text.opt import opt
from paddle_infer.models.text.t5 import t5
from paddle_infer.models.vision.encoder import ImageEncoder
from paddle_infer.models.vision.qformer import QFormer, QFormerSpec, qformer_rules
from paddle_infer.models.vision.tower import ROOT, read_tower, tower_rules
from paddle_infer.preprocessing import CLIP_MEAN, CLIP_STD, CaptionSpec, PixelSpec, Preprocessing, PromptSpec
from paddle_infer.specs import CrossAttentionSpec, LinearSpec

PREPROCESSING = Preprocessing(
    PromptSpec(bos="after_leading_images"),
    # The model continues text, and answers a question only in this form.
    CaptionSpec("{question}", question_template="Question: {question} Answer:"),
    PixelSpec(("Blip",), CLIP_MEAN, CLIP_STD),
)
# T5's tokenizer has no BOS, and ends the text with EOS.
_T5_PREPROCESSING = replace(PREPROCESSING, prompt=PromptSpec(bos="tokenizer"))
_TOWER_DEFAULTS = {
    "hidden_size": 1408,
    "intermediate_size": 6144,
    "num_hidden_layers": 39,
    "num_attention_heads": 16,
    "patch_size": 14,
    "hidden_act": "gelu",
}


def blip2(config: Settings, tensors: Tensors) -> Blueprint:
    text, vision = config.section("text_config"), config.section("vision_config")
    tensors.rename({r"language_model\.": ""})
    decoder = text.choice("model_type", "opt", {"opt": opt, "t5": t5})(text, tensors)
    tower = read_tower(vision.with_values(_TOWER_DEFAULTS), tensors, class_token=True)
    qformer = _read_qformer(config, tensors, tower.width)
    projection = LinearSpec(qformer.width, decoder.spec.embedding_width)

    embeddings, attention = ROOT + "embeddings.", ROOT + "encoder.layers.{}.self_attn."
    positions = (1, tower.tokens, tower.width)
    rules = [
        *tower_rules(tower),
        Rule("tower.constants.class_token", (embeddings + "class_embedding",), stored_shape=(1, 1, tower.width)),
        Rule("tower.constants.positions", (embeddings + "position_embedding",), stored_shape=positions),
        *module("tower.stack.attention.input", attention + "qkv", bias=vision.flag("qkv_bias", True)),
        *module("tower.stack.attention.output", attention + "projection"),
        *qformer_rules(qformer),
        *module("projections.0.matrix", "language_projection"),
    ]
    marker = image_token_id(config, None)
    preprocessing = _T5_PREPROCESSING if decoder.encoder else PREPROCESSING
    encoder = VisionBlueprint(
        VisionCard(tower.image_size, qformer.queries, projection.outputs, marker, preprocessing=preprocessing),
        lambda *storage: ImageEncoder(tower, QFormer(qformer, *storage), [projection], *storage),
        rules,
    )
    return replace(decoder, vision=encoder, text_config=text, top_level_eos=False)


def _read_qformer(config: Settings, tensors: Tensors, image_width: int) -> QFormerSpec:
    options = config.section("qformer_config")
    options.forbid("use_qformer_text_input")
    options.choice("position_embedding_type", "absolute", {"absolute": None})
    width, heads = options.size("hidden_size", 768), options.size("num_attention_heads", 12)
    return QFormerSpec(
        queries=config.size("num_query_tokens", 32),
        layers=read_layers(options, "num_hidden_layers", 12, tensors, "qformer.encoder.layer.{}."),
        heads=CrossAttentionSpec(heads, options.quotient("num_attention_heads", width, heads)),
        intermediate=options.size("intermediate_size", 3072),
        activation=options.choice("hidden_act", "gelu", ACTIVATIONS),
        epsilon=read_epsilon(options, 1e-12),
        image_width=image_width,
        cross_attention_frequency=options.size("cross_attention_frequency", 2),
    )
