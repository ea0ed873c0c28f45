"""PaddleNLP's configs, respelt as the Transformers configs of the same arithmetic."""

import re
from collections.abc import Callable

from paddle_infer.checkpoint.settings import Settings
from paddle_infer.errors import CheckpointError

_OWN_OPTIONS = ("paddlenlp_version", "fuse_attention_qkv", "normalize_before", "init_class")
# PaddleNLP keeps options that it never reads, such as those of a converted config, so only these are passed on.
_SHARED = ("vocab_size", "max_position_embeddings", "tie_word_embeddings", "eos_token_id", "bos_token_id")
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads")
_OPT_DEFAULTS = {"hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 32, "word_embed_proj_dim": 2048}
_OPT_ACTIVATIONS = {"relu": "relu", "gelu": "gelu_pytorch_tanh", "silu": "silu", "swish": "silu"}
_OPT_ACTIVATIONS |= {"gelu_python": "gelu", "quick_gelu": "quick_gelu"}
_LLAMA_ALIASES = {
    "n_positions": "max_position_embeddings",
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
}
_CLASS_PREFIXES = {"OPT": "opt", "Llama": "llama", "Blip2": "blip-2"}
_ENCODER_CLASS = re.compile(r"(Bert|Ernie)(Model|For[A-Z]\w+)")


def is_paddlenlp_config(config: Settings) -> bool:
    return any(key in config.values or config.is_null(key) for key in _OWN_OPTIONS)


def translate_config(config: Settings) -> Settings:
    config = _flattened(config)
    family = family_name(config)
    if family not in _FAMILIES:
        raise CheckpointError(
            f"This is a PaddleNLP checkpoint of the family '{family}', which is not supported. "
            f"Of PaddleNLP's, use one of {', '.join(_FAMILIES)}; or use the model's Transformers checkpoint."
        )
    _check_unquantised(config)
    return _FAMILIES[family](config).with_values({}, model_type=family)


def _flattened(config: Settings) -> Settings:
    """Old configs are the arguments of the head's constructor, among which are those of the base model's."""
    arguments = config.values.get("init_args")
    for argument in arguments if isinstance(arguments, list) else []:
        if isinstance(argument, dict):
            config = config.with_values(argument)
    return config


def family_name(config: Settings) -> str:
    if config.values.get("model_type"):
        return str(config.values["model_type"])
    classes = config.values.get("architectures")
    name = str(classes[0] if isinstance(classes, list) and classes else config.values.get("init_class", "unnamed"))
    if encoder := _ENCODER_CLASS.fullmatch(name):
        return encoder[1].lower()
    return next((family for prefix, family in _CLASS_PREFIXES.items() if name.startswith(prefix)), name)


def _check_unquantised(config: Settings) -> None:
    """An unquantised model has this section too."""
    config.section("quantization_config").forbid("weight_quantize_algo", "quant_type", "quant_method")


def _opt(config: Settings) -> Settings:
    return config.only(*_SHARED, *_SIZES, "word_embed_proj_dim").with_values(
        _OPT_DEFAULTS,
        ffn_dim=config.size(config.spelling("ffn_dim", "intermediate_size"), 8192),
        activation_function=config.choice(
            config.spelling("hidden_act", "activation_function"), "relu", _OPT_ACTIVATIONS
        ),
        do_layer_norm_before=config.flag(config.spelling("normalize_before", "do_layer_norm_before"), True),
    )


def _llama(config: Settings) -> Settings:
    # Some releases of PaddleNLP follow rope_scaling and some ignore it, so it has no one right answer.
    config.forbid("alibi", "use_long_sequence_strategies", "rope_scaling")
    config = config.with_values(
        {}, **{new: config.size(old) for old, new in _LLAMA_ALIASES.items() if old in config.values}
    )
    plain = config.only(*_SHARED, *_SIZES, "intermediate_size", "num_key_value_heads", "rms_norm_eps", "rope_theta")
    if "rope_scaling_type" not in config.values:
        return plain
    scaling = config.choice("rope_scaling_type", None, {name: name for name in ("linear", "ntk", "dynamic_ntk")})
    if scaling == "dynamic_ntk":  # It changes nothing within max_position_embeddings.
        return plain
    factor = config.number("rope_scaling_factor", 1.0, highest=2**24)
    longer = plain.with_values({}, max_position_embeddings=int(config.size("max_position_embeddings", 2048) * factor))
    if scaling == "linear":
        return longer.with_values({}, rope_scaling={"rope_type": "linear", "factor": factor})
    head_size = config.size("hidden_size", 4096) // config.size("num_attention_heads", 32)
    stretch = factor ** (head_size / max(head_size - 2, 1))
    return longer.with_values({}, rope_theta=config.number("rope_theta", 10000.0) * stretch)


def _blip2(config: Settings) -> Settings:
    text = config.section("text_config")
    _check_unquantised(text)
    return config.only("num_query_tokens", "qformer_config").with_values(
        {},
        vision_config={"layer_norm_eps": 1e-5} | config.section("vision_config").values,
        text_config=_opt(text).as_dict() if text.values.get("model_type", "opt") == "opt" else text.values,
    )


def _ernie(config: Settings) -> Settings:
    """Both libraries spell its options alike."""
    return config.with_values({}, quantization_config=None)


def _bert(config: Settings) -> Settings:
    config.choice("pool_act", "tanh", {"tanh": None})
    sizes = ("vocab_size", "max_position_embeddings", "intermediate_size", "type_vocab_size", *_SIZES)
    classes = config.values.get("architectures") or [config.values.get("init_class")] * ("init_class" in config.values)
    kept = config.only(*sizes, "hidden_act", "layer_norm_eps")
    return kept.with_values({"type_vocab_size": 16}, architectures=classes)


def _ernie_encoder(config: Settings) -> Settings:
    if config.values.get("task_id", 0) != 0:
        config.refuse("task_id", "0")
    tasks = config.only("use_task_id", "task_type_vocab_size").values
    return _bert(config).with_values({}, **tasks, layer_norm_eps=1e-12)


_FAMILIES: dict[str, Callable[[Settings], Settings]] = {
    "opt": _opt,
    "llama": _llama,
    "blip-2": _blip2,
    "ernie4_5": _ernie,
    "bert": _bert,
    "ernie": _ernie_encoder,
}
