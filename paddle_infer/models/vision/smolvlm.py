"""SmolVLM and Idefics3: SigLIP, a pixel shuffle, one projection, and Llama."""

from dataclasses import replace

import paddle
from paddle import Tensor

from paddle_infer.card import VisionCard
from paddle_infer.checkpoint.remap import module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.models.family import CAPTION_REQUEST, Blueprint, VisionBlueprint, image_token_id
from paddle_infer.models.text.llama import llama
from paddle_infer.models.vision.encoder import ImageEncoder
from paddle_infer.models.vision.tower import ROOT, SIGLIP_DEFAULTS, clip_style_rules, read_tower
from paddle_infer.preprocessing import IMAGE, CaptionSpec, PixelSpec, Preprocessing, PromptSpec, TilingSpec
from paddle_infer.specs import LinearSpec

_FENCE = "<fake_token_around_image>"
PREPROCESSING = Preprocessing(
    PromptSpec(image=f"{_FENCE}<global-img>{IMAGE}{_FENCE}", special_tokens=(_FENCE, IMAGE, "<end_of_utterance>")),
    CaptionSpec(default_question="This image shows", chat_question=CAPTION_REQUEST),
    PixelSpec(("Idefics3", "SmolVLM"), resample="lanczos"),
    TilingSpec(364, 4 * 364, tile=_FENCE + "<row_{row}_col_{column}>" + IMAGE, row_end="\n", grid_end="\n"),
)
_SPELLINGS = {r"model\.text_model\.": "model.", r"model\.vision_model\.": ROOT}
_TOWER_DEFAULTS = SIGLIP_DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


class _PixelShuffle(paddle.nn.Layer):
    """Makes one token of each square block of tokens, as (row, column, channel)."""

    def __init__(self, blocks_a_side: int, factor: int) -> None:
        super().__init__()
        self._shape = [blocks_a_side, factor, blocks_a_side, -1]

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.reshape(self._shape).transpose([0, 2, 1, 3]).reshape([self._shape[0] ** 2, -1])


def smolvlm(config: Settings, tensors: Tensors) -> Blueprint:
    tensors.rename(_SPELLINGS)
    text = config.section("text_config")
    if "text_config" not in config.values:
        text = text.with_values({"rms_norm_eps": 1e-5})
    decoder = text.choice("model_type", "llama", {"llama": llama})(text, tensors)
    tower = read_tower(config.section("vision_config").with_values(_TOWER_DEFAULTS), tensors)
    factor = config.size("scale_factor", 2)
    side = config.quotient("scale_factor", tower.grid, factor)
    projection = LinearSpec(tower.width * factor**2, decoder.spec.embedding_width)
    projection_rules = module("projections.0.matrix", "model.connector.modality_projection.proj", bias=False)
    marker = image_token_id(config, 128257)
    encoder = VisionBlueprint(
        VisionCard(tower.image_size, side**2, projection.outputs, marker, preprocessing=PREPROCESSING),
        lambda *storage: ImageEncoder(tower, _PixelShuffle(side, factor), [projection], *storage),
        [*clip_style_rules(tower), *projection_rules],
    )
    return replace(decoder, vision=encoder, text_config=text, tied=config.flag("tie_word_embeddings", False))
