"""What a family provides, and the pieces that families share."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import paddle

from paddle_infer.card import VisionCard
from paddle_infer.checkpoint.remap import SAME_MODEL, Rule
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.errors import CheckpointError, TensorError, some_of
from paddle_infer.ops.backend import Backend
from paddle_infer.specs import Activation, DecoderSpec, Shard, TransformerSpec, WeightFormat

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
CAPTION_REQUEST = "Write a short caption for this image."  # For a model that follows instructions.
# A decoder's keys within a model that takes images, as Transformers 4 and 5 spell them.
LANGUAGE_MODEL_SPELLINGS = {
    r"(model\.)?language_model\.lm_head\.": "lm_head.",
    r"(model\.)?language_model\.(model\.)?": "model.",
}
_LAYER_TYPES = ("sliding_attention", "full_attention")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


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
    text_config: Settings | None = None  # The decoder's section, if that is not the top level.
    top_level_eos: bool = True  # Whether an EOS at the top level overrides that section's.
    encoder: TransformerSpec | None = None  # Of an encoder-decoder. Rules then also fill `encoder` and `memories`.


Family = Callable[[Settings, Tensors], Blueprint]


def optional_prefix(prefix: str, tensors: Tensors) -> str:
    """A model that was saved without its head lacks the prefix of its keys."""
    return prefix if any(key.startswith(prefix) for key in tensors.entries) else ""


def read_layers(config: Settings, key: str, default: int | None, tensors: Tensors, layer: str, first: int = 0) -> int:
    """A number of layers, all of which are stored. Their keys start with `layer`, where `{}` counts from `first`.

    Much is built for each layer before the tensors' shapes are checked, so a false count could take all memory.
    """
    count = config.size(key, default)
    pattern = re.compile("([0-9]+)".join(map(re.escape, layer.split("{}"))))
    stored = {match[1] for match in map(pattern.match, tensors.entries) if match}
    absent = next((index for index in range(first, first + count) if str(index) not in stored), None)
    if absent is not None:
        keys = [entry.stored_key for entry in tensors.entries.values()]
        found = "" if stored else f" It has {some_of(keys) or 'no tensors'}."
        raise TensorError(
            f"{config.label(key)} is {count}, but the checkpoint is missing the tensors {layer.format(absent)}*."
            f"{found} {SAME_MODEL}"
        )
    return count


def read_heads(config: Settings, default_width: int, tensors: Tensors) -> tuple[int, int, int, int]:
    """The width, the heads, the KV heads and a head's size, as Llama's config spells them."""
    width, heads = config.size("hidden_size", default_width), config.size("num_attention_heads", 32)
    kv_heads = config.size("num_key_value_heads", heads)
    config.quotient("num_key_value_heads", heads, kv_heads)
    if "head_dim" not in config.values and heads > width:
        config.refuse("num_attention_heads", f"at most hidden_size, {width}")
    head_size = config.size("head_dim", width // heads)
    # Rotary frequencies are computed for a head before the tensors' shapes are checked.
    if head_size > max((max(it.shape) for it in tensors.entries.values() if it.shape and all(it.shape)), default=0):
        key = config.spelling("head_dim", "hidden_size")
        raise TensorError(
            f"{config.label(key)} makes heads of size {head_size}, but no tensor is so large. {SAME_MODEL}"
        )
    return width, heads, kv_heads, head_size


def read_epsilon(config: Settings, default: float) -> float:
    return config.number("layer_norm_eps", default, highest=1e-3)  # Paddle's own layer norm takes no more.


def read_windows(config: Settings, stack: TransformerSpec, slides: Callable[[int], bool]) -> TransformerSpec:
    """Gives `sliding_window` to the layers that `layer_types` names, or without it to those for which `slides`."""
    kinds = config.values.get("layer_types", [_LAYER_TYPES[not slides(layer)] for layer in range(stack.layers)])
    if not isinstance(kinds, list) or len(kinds) != stack.layers or any(kind not in _LAYER_TYPES for kind in kinds):
        config.refuse("layer_types", f"a list of {stack.layers}, each {' or '.join(_LAYER_TYPES)}")
    windows = (config.size("sliding_window", 4096) * (kind == "sliding_attention") for kind in kinds)
    layer_specs = tuple(replace(each, window=window) for each, window in zip(stack.layer_specs, windows, strict=True))
    return replace(stack, layer_specs=layer_specs)


def head_norm_rules(tensors: Tensors) -> list[Rule]:
    """For RMS norms over each head of Q and K, in a model with Llama's keys."""
    attention = optional_prefix("model.", tensors) + "layers.{}.self_attn."
    return [Rule(f"stack.{name}_norm.weight", (f"{attention}{name[0]}_norm.weight",)) for name in ("query", "key")]


def forbid_experts(config: Settings) -> None:
    for section in (config, config.section("text_config")):
        for key in _EXPERT_COUNTS:
            if section.values.get(key):
                raise CheckpointError(
                    f"{section.label(key)} is {section.values[key]!r}: this {config.values.get('model_type')} model "
                    "is a mixture of experts, which is not supported. Use a dense model."
                )


def image_token_id(config: Settings, default: int | None) -> int | None:
    key = config.spelling("image_token_id", "image_token_index")
    token = config.values.get(key, default)
    if token is not None and (type(token) is not int or not 0 <= token < 2**31):
        config.refuse(key, "a token id")
    return token
