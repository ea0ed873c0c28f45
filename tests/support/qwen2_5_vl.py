"""Qwen2.5-VL's network as one file on the parts that PaddleOCR-VL uses. It is a test of those parts, not a family."""

from dataclasses import replace

from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.models.family import image_token_id
from paddle_infer.models.rotary import axial_rotary, with_rotary_sections
from paddle_infer.models.text.qwen import qwen2
from paddle_infer.models.vision.paddleocr import PREPROCESSING
from paddle_infer.models.vision.patch_tower import PatchTowerSpec, patch_blueprint
from paddle_infer.specs import LayerSpec, NormSpec, TransformerSpec


def qwen2_5_vl(config, tensors):
    text, vision = config.section("text_config"), config.section("vision_config")
    decoder = qwen2(text, tensors)
    width, heads, patch = vision.size("hidden_size"), vision.size("num_heads"), vision.size("patch_size")
    norm, head_size = NormSpec("rms", 1e-6), width // heads
    layer = LayerSpec(vision.size("intermediate_size"), "silu", gated=True, rotary=axial_rotary(head_size, 10000.0))
    tower = PatchTowerSpec(
        TransformerSpec((layer,) * vision.size("depth"), width, heads, heads, head_size, norm, keeps_cache=False),
        patch,
        vision.size("spatial_merge_size"),
        decoder.spec.embedding_width,
        projector_norm=norm,
        window=vision.size("window_size") // patch,
        full_layers=tuple(vision.values["fullatt_block_indexes"]),
    )
    block, kernel = "visual.blocks.{}.", (width, 3, vision.size("temporal_patch_size"), patch, patch)
    rules = [
        # An image is the same in every frame of a patch.
        Rule("patches.matrix.weight", ("visual.patch_embed.proj.weight",), stored_shape=kernel, transform=_over_frames),
        *module("tower.attention.norm", block + "norm1", bias=False),
        *module("tower.attention.input", block + "attn.qkv"),
        *module("tower.attention.output", block + "attn.proj"),
        *module("tower.feed_forward.norm", block + "norm2", bias=False),
        *module("tower.feed_forward.input", block + "mlp.gate_proj", block + "mlp.up_proj"),
        *module("tower.feed_forward.output", block + "mlp.down_proj"),
        *module("projector_norm", "visual.merger.ln_q", bias=False),
        *module("merged.matrix", "visual.merger.mlp.0"),
        *module("features.matrix", "visual.merger.mlp.2"),
    ]
    return replace(
        decoder,
        spec=with_rotary_sections(decoder.spec, text, (16, 24, 24)),
        vision=patch_blueprint(tower, rules, image_token_id(config, 151655), PREPROCESSING),
        text_config=text,
    )


def _over_frames(kernel):
    return kernel.sum(2)
