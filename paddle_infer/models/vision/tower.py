"""The vision transformer that every image family begins with."""

from dataclasses import dataclass

import paddle
from paddle import Tensor

from paddle_infer.batch import Step, blocks_for
from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.layers.constants import Constants
from paddle_infer.layers.linear import FusedLinear
from paddle_infer.layers.norms import LayerNorm
from paddle_infer.layers.sharding import if_shared
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.models.family import ACTIVATIONS, read_epsilon, read_layers
from paddle_infer.ops.backend import Backend
from paddle_infer.specs import LayerSpec, LinearSpec, NormSpec, Shard, TransformerSpec, WeightFormat

ROOT = "vision_model."
_LAYER = ROOT + "encoder.layers.{}."
SIGLIP_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
}


@dataclass(frozen=True)
class TowerSpec:
    transformer: TransformerSpec
    image_size: int
    patch_size: int
    class_token: bool = False
    norm_first: bool = False  # The one norm outside the layers comes before them, not after.

    @property
    def width(self) -> int:
        return self.transformer.width

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size

    @property
    def tokens(self) -> int:
        return self.grid**2 + self.class_token


def read_tower(config: Settings, tensors: Tensors, class_token: bool = False, norm_first: bool = False) -> TowerSpec:
    """`config` has the family's defaults filled in."""
    if config.size("num_channels", 3) != 3:
        config.refuse("num_channels", "3")
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    layers = read_layers(config, "num_hidden_layers", None, tensors, _LAYER)
    layer_spec = LayerSpec(
        intermediate=config.size("intermediate_size"),
        activation=config.choice("hidden_act", None, ACTIVATIONS),
    )
    head_size = config.quotient("num_attention_heads", width, heads)
    norm = NormSpec("layer", read_epsilon(config, 1e-6))
    transformer = TransformerSpec((layer_spec,) * layers, width, heads, heads, head_size, norm, keeps_cache=False)
    spec = TowerSpec(transformer, config.size("image_size", 224), config.size("patch_size"), class_token, norm_first)
    if spec.grid == 0:
        config.refuse("patch_size", "at most image_size")
    return spec


def patch_rules(target: str, width: int, patch_size: int, bias: bool = True) -> list[Rule]:
    """The convolution that embeds patches, as one matrix."""
    source, kernel = ROOT + "embeddings.patch_embedding", (width, 3, patch_size, patch_size)
    weight = Rule(f"{target}.matrix.weight", (f"{source}.weight",), stored_shape=kernel)
    return [weight, Rule(f"{target}.matrix.bias", (f"{source}.bias",))] if bias else [weight]


def layer_rules(stack: str) -> list[Rule]:
    """The layers' norms and feed-forward, which all towers spell alike."""
    return [
        *module(f"{stack}.attention.norm", _LAYER + "layer_norm1"),
        *module(f"{stack}.feed_forward.norm", _LAYER + "layer_norm2"),
        *module(f"{stack}.feed_forward.input", _LAYER + "mlp.fc1"),
        *module(f"{stack}.feed_forward.output", _LAYER + "mlp.fc2"),
    ]


def attention_rules(stack: str) -> list[Rule]:
    """The layers' attention, as CLIP and SigLIP spell it."""
    return [
        *module(f"{stack}.attention.input", *(f"{_LAYER}self_attn.{x}_proj" for x in "qkv")),
        *module(f"{stack}.attention.output", _LAYER + "self_attn.out_proj"),
    ]


def tower_rules(spec: TowerSpec, patch_bias: bool = True) -> list[Rule]:
    """What all towers of tiles spell alike."""
    return [
        *patch_rules("tower.patches", spec.width, spec.patch_size, patch_bias),
        *module("tower.norm", ROOT + ("pre_layrnorm" if spec.norm_first else "post_layernorm")),
        *layer_rules("tower.stack"),
    ]


def clip_style_rules(spec: TowerSpec, patch_bias: bool = True) -> list[Rule]:
    """All rules of a SigLIP tower, and all but the class token's of a CLIP one."""
    positions = ROOT + "embeddings.position_embedding.weight"
    return [
        *tower_rules(spec, patch_bias),
        Rule("tower.constants.positions", (positions,), stored_shape=(spec.tokens, spec.width)),
        *attention_rules("tower.stack"),
    ]


class Tower(paddle.nn.Layer):
    """One tile's pixels [3, size, size] in, its tokens out. A tile has rows enough to keep the kernels busy."""

    def __init__(self, spec: TowerSpec, backend: Backend, weight_format: WeightFormat, shard: Shard) -> None:
        super().__init__()
        self.spec = spec
        self.patches = FusedLinear(LinearSpec(3 * spec.patch_size**2, spec.width), backend, "float32")
        self.constants = Constants(backend, {"positions": (spec.tokens, spec.width), "class_token": (1, spec.width)})
        self.norm = LayerNorm(backend, spec.width, spec.transformer.norm.epsilon)
        shard = if_shared(shard, spec.transformer.heads, spec.transformer.kind.intermediate)
        self.stack = FusedMultiTransformer(spec.transformer, backend, weight_format, shard)

    def forward(self, pixels: Tensor) -> Tensor:
        spec, grid, patch = self.spec, self.spec.grid, self.spec.patch_size
        if spec.image_size % patch:
            pixels = pixels[:, : grid * patch, : grid * patch]
        patches = pixels.reshape([3, grid, patch, grid, patch]).transpose([1, 3, 0, 2, 4])
        hidden = self.patches(patches.reshape([grid * grid, 3 * patch * patch]))
        if spec.class_token:
            hidden = paddle.concat([self.constants.class_token, hidden])
        hidden = hidden + self.constants.positions
        return self._attend(self.norm(hidden)) if spec.norm_first else self.norm(self._attend(hidden))

    def _attend(self, hidden: Tensor) -> Tensor:
        """Runs the stack on one sequence that is all bidirectional prefix."""
        tokens, layout = self.spec.tokens, self.stack.cache_spec()
        rows = paddle.arange(tokens, dtype="int32")
        step = Step(
            token_ids=None,
            embeds=None,
            positions=rows,
            offsets=paddle.arange(0, tokens + 1, tokens, dtype="int32"),
            past_lengths=paddle.zeros([1], "int32"),
            prefix_lengths=paddle.full([1], tokens, "int32"),
            block_tables=paddle.arange(blocks_for(tokens), dtype="int32").reshape([1, blocks_for(tokens)]),
            wanted_rows=rows,
        )
        cache = paddle.zeros([layout.layers, blocks_for(tokens), *layout.block_shape], layout.dtype)
        return self.stack(hidden, step, cache).reshape([tokens, self.spec.width])
