"""A GGUF file's metadata, respelt as the Transformers config of the same arithmetic."""

from collections.abc import Mapping
from typing import Any

from paddle_infer.checkpoint.gguf.architectures import Architecture
from paddle_infer.checkpoint.gguf.header import TensorInfo
from paddle_infer.checkpoint.gguf.tensors import read_floats
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.errors import CheckpointError, TensorError

_FACTORS, _SHORT, _LONG = ROTARY_TENSORS = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
_YARN = {f"rope.scaling.yarn_{key}": key for key in ("beta_fast", "beta_slow", "truncate")}
# Any other key of the architecture could change the answer.
_KNOWN = {
    *("vocab_size", "context_length", "embedding_length", "feed_forward_length", "block_count", "tensor_data_layout"),
    *(f"attention.{key}" for key in ("head_count", "head_count_kv", "key_length", "value_length", "causal")),
    *(f"attention.{key}" for key in ("layer_norm_epsilon", "layer_norm_rms_epsilon")),
    *(f"rope.{key}" for key in ("dimension_count", "freq_base", "scale_linear")),
    *(f"rope.scaling.{key}" for key in ("type", "factor", "attn_factor", "original_context_length", "finetuned")),
    *_YARN,
}
# The file does not hold the scale of Gemma's scores. llama.cpp knows the 27B models, whose scale differs, by depth.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3_text": 62}
_WINDOW_PERIODS = {"gemma2": 2, "gemma3_text": 6}


def config_values(architecture: Architecture, own: Settings, tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """`own` is the metadata under the architecture's name. As in llama.cpp, the tensors tell what it does not."""
    _refuse_what_is_not_run(architecture, own)
    family, embedding = architecture.model_type, tensors.get("token_embd.weight")
    if embedding is None:
        raise TensorError("The GGUF file has no tensor token_embd.weight. Give a file that holds a whole model.")
    width, heads = own.size("embedding_length"), own.size("attention.head_count")
    head_size = own.size("attention.key_length", width // heads)
    if own.size("attention.value_length", head_size) != head_size:
        own.refuse("attention.value_length", f"{head_size}, as for the keys")
    values: dict[str, Any] = {
        "model_type": family,
        "vocab_size": embedding.shape[0],
        "max_position_embeddings": own.size("context_length"),
        "num_hidden_layers": own.size("block_count", highest=len(tensors)),
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": own.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "n_inner" if family == "gpt2" else "intermediate_size": own.size("feed_forward_length"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "eos_token_id": None,  # The vocabulary's, and never the family's default.
    }
    if family == "gpt2":
        return values | {"layer_norm_epsilon": own.number("attention.layer_norm_epsilon")}
    values |= _rotary(own, tensors, head_size)
    if family == "phi":
        return values | {"layer_norm_eps": own.number("attention.layer_norm_epsilon")}

    values["rms_norm_eps"] = own.number("attention.layer_norm_rms_epsilon")
    values["use_bias" if family == "ernie4_5" else "attention_bias"] = "blk.0.attn_output.bias" in tensors
    values["mlp_bias"] = "blk.0.ffn_down.bias" in tensors
    values |= {name: own.values[key] or None for key, name in architecture.options.items() if key in own.values}
    if family == "llama" and values.get("sliding_window"):
        values["model_type"] = "mistral"
    if family in _LAYERS_OF_27B:
        layers = values["num_hidden_layers"]
        values["query_pre_attn_scalar"] = width // heads if layers == _LAYERS_OF_27B[family] else head_size
        has_windows = family == "gemma2" or values.get("sliding_window")
        windowed = _windowed_layers(own, layers, _WINDOW_PERIODS[family]) if has_windows else [False] * layers
        values["layer_types"] = ["sliding_attention" if each else "full_attention" for each in windowed]
    return values


def _refuse_what_is_not_run(architecture: Architecture, own: Settings) -> None:
    if own.values.get("expert_count"):
        raise CheckpointError(
            f"{own.label('expert_count')} is set, so this model is a mixture of experts, which is not supported. "
            "Use a dense model."
        )
    if not own.flag("attention.causal", True):
        own.refuse("attention.causal", "absent or true")
    own.forbid(*sorted(own.values.keys() - _KNOWN - architecture.options.keys()))


def _windowed_layers(own: Settings, layers: int, default_period: int) -> list[bool]:
    key = "attention.sliding_window_pattern"
    if isinstance(own.values.get(key), list):
        return list(map(bool, own.values[key]))
    period = own.size(key, default_period)
    return [(layer + 1) % period != 0 for layer in range(layers)]


def _rotary(own: Settings, tensors: Mapping[str, TensorInfo], head_size: int) -> dict[str, Any]:
    size, context = own.size("rope.dimension_count", head_size, highest=head_size), own.size("context_length")
    kinds = {name: name for name in ("none", "linear", "yarn", "longrope")}
    kind = own.choice("rope.scaling.type", "linear", kinds)
    factor_key = own.spelling("rope.scaling.factor", "rope.scale_linear")
    factor = own.number(factor_key) if own.values.get(factor_key) and kind != "none" else 1.0
    attention_factor = own.number("rope.scaling.attn_factor", 1.0)
    original = own.size("rope.scaling.original_context_length", context)

    def factors(name: str) -> list[float]:
        if name not in tensors or tensors[name].shape != (size // 2,):
            raise TensorError(
                f"The GGUF file's rotary scaling needs a tensor {name} of {size // 2} values. Convert the model again."
            )
        return (read_floats(tensors[name]) * factor).tolist()

    scaling: dict[str, Any]
    if _FACTORS in tensors or _SHORT in tensors or _LONG in tensors or kind == "longrope":
        if kind == "yarn":
            own.refuse("rope.scaling.type", "other than yarn, in a file with a factor for each frequency")
        # Llama 3's scaling comes as a factor for each frequency, which is longrope with one table.
        short, long, original = (_FACTORS, _FACTORS, context) if _FACTORS in tensors else (_SHORT, _LONG, original)
        scaling = {"rope_type": "longrope", "short_factor": factors(short), "long_factor": factors(long)}
        scaling["attention_factor"] = attention_factor
    elif attention_factor != 1:
        own.refuse("rope.scaling.attn_factor", "1, unless the file has longrope's factors")
    elif kind == "yarn":
        scaling = {"rope_type": "yarn", "factor": factor}
        scaling |= {name: own.values[key] for key, name in _YARN.items() if key in own.values}
    else:
        scaling = {"rope_type": "linear", "factor": factor} if factor != 1 else {"rope_type": "default"}
    return {
        "rope_theta": own.number("rope.freq_base", 10000.0),
        "partial_rotary_factor": size / head_size,
        "original_max_position_embeddings": original,
        "rope_scaling": scaling | {"original_max_position_embeddings": original},
    }
