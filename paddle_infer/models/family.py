"""What a family provides, and the pieces that families share."""

from collections.abc import Callable
from dataclasses import dataclass

import paddle

from paddle_infer.checkpoint.remap import Rule
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.config import Activation, DecoderSpec, Shard, VisionCard, WeightFormat
from paddle_infer.ops.backend import Backend

ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class VisionBlueprint:
    """How to build a model's image encoder. The rules name its layers."""

    card: VisionCard
    build: Callable[[Backend, WeightFormat, Shard], paddle.nn.Layer]
    rules: list[Rule]


@dataclass(frozen=True)
class AddedVocabulary:
    """The last rows of the two vocabulary matrices, where they are stored apart."""

    size: int
    embedding_key: str
    head_key: str


@dataclass(frozen=True)
class Blueprint:
    """How to build a model from one checkpoint.

    Rules fill the layers `stack` and `head`, and where the spec has them, `positions`, `project_in` and
    `project_out`. The two vocabulary matrices are named apart, since they may be one.
    """

    spec: DecoderSpec
    rules: list[Rule]
    embedding_key: str
    head_key: str
    tied: bool
    default_eos: tuple[int, ...]
    ignored: str = r".*\.rotary_emb\.inv_freq"  # Keys of buffers that old checkpoints carry.
    added_vocabulary: AddedVocabulary | None = None
    vision: VisionBlueprint | None = None
    text_config: Settings | None = None  # The section that names EOS, if that is not the top level.


Family = Callable[[Settings, Tensors], Blueprint]


def optional_prefix(prefix: str, tensors: Tensors) -> str:
    """A model that was saved without its head lacks the prefix of its keys."""
    return prefix if any(key.startswith(prefix) for key in tensors.entries) else ""


def read_heads(config: Settings, default_width: int) -> tuple[int, int, int, int]:
    """The width, the heads, the KV heads and a head's size, as Llama's config spells them."""
    width, heads = config.size("hidden_size", default_width), config.size("num_attention_heads", 32)
    kv_heads = config.size("num_key_value_heads", heads)
    config.quotient("num_key_value_heads", heads, kv_heads)
    return width, heads, kv_heads, config.size("head_dim", width // heads)


def image_token_id(config: Settings, default: int | None) -> int | None:
    key = config.spelling("image_token_id", "image_token_index")
    token = config.values.get(key, default)
    if token is not None and (type(token) is not int or token < 0):
        config.refuse(key, "a token id")
    return token
