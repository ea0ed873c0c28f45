"""Presents a PaddleNLP checkpoint as a Transformers one, so that each family needs only one table of keys."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from paddle_infer.batch import Array
from paddle_infer.checkpoint.contents import Checkpoint
from paddle_infer.checkpoint.paddlenlp_config import family_name, is_paddlenlp_config, translate_config
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.stored import Window
from paddle_infer.checkpoint.tensors import ArrayTensors, Tensors
from paddle_infer.errors import RequestError, TensorError

_OWN_KEYS = re.compile(r"llama\.|(language_model\.)?(opt\.|embeddings\.word_embeddings\.)")
_OPT_NAMES = {
    r"^(language_model\.)?(opt\.)?embeddings\.": r"\1model.decoder.",
    r"^(language_model\.)?(opt\.)?decoder\.": r"\1model.decoder.",
    r"\.word_embeddings\.": ".embed_tokens.",
    r"\.position_embeddings\.": ".embed_positions.",
    r"\.linear([12])\.": r".fc\1.",
    r"\.norm1\.": ".self_attn_layer_norm.",
    r"\.norm2\.": ".final_layer_norm.",
    r"lm_head\.decoder_weight$": "lm_head.weight",
}
_ENCODER_KEYS = re.compile(r"((bert|ernie)\.)?encoder\.layers\.")
_ENCODER_NAMES = {
    r"embeddings\.layer_norm\.": "embeddings.LayerNorm.",
    r"encoder\.layers\.": "encoder.layer.",
    r"\.self_attn\.q_proj\.": ".attention.self.query.",
    r"\.self_attn\.k_proj\.": ".attention.self.key.",
    r"\.self_attn\.v_proj\.": ".attention.self.value.",
    r"\.self_attn\.out_proj\.": ".attention.output.dense.",
    r"\.norm1\.": ".attention.output.LayerNorm.",
    r"\.linear1\.": ".intermediate.dense.",
    r"\.linear2\.": ".output.dense.",
    r"\.norm2\.": ".output.LayerNorm.",
}
_NAMES = {
    "bert": _ENCODER_NAMES,
    "ernie": _ENCODER_NAMES,
    "opt": _OPT_NAMES,
    "blip-2": _OPT_NAMES,
    "llama": {r"^(llama\.|(?=(embed_tokens|layers|norm)\.))": "model."},
    "ernie4_5": {r"^ernie\.": "model.", r"\.up_gate_proj\.": ".gate_up_fused_proj."},  # The gate comes first.
}
_FROM_WIDTH = re.compile(r".*\.(q|k|v|qkv|gate|up|up_gate)_proj\.weight")  # Matrices that read the residual stream.
# All other matrices are stored as [inputs, outputs].
_TABLES = ("embeddings.weight", "embed_tokens.weight", "decoder_weight")
_HEAD = "lm_head.weight"


def in_transformers_spelling(checkpoint: Checkpoint) -> Checkpoint:
    """The config and the keys are judged apart, as a state dict of one kind may be given with a config of the other."""
    config, tensors = checkpoint.config, checkpoint.tensors
    is_ernie = config.values.get("model_type") == "ernie4_5"
    own_keys = _has_paddles_shapes(config, tensors) if is_ernie else any(map(_OWN_KEYS.match, tensors.entries))
    if _NAMES.get(family_name(config)) is _ENCODER_NAMES:
        own_keys = any(map(_ENCODER_KEYS.match, tensors.entries))
    own_config = is_paddlenlp_config(config) or (is_ernie and own_keys)
    if own_config or (own_keys and "transformers_version" not in config.values and "ffn_dim" not in config.values):
        config = translate_config(config)
    family = str(config.values.get("model_type"))
    # Without its head, a Llama has the same keys in both libraries.
    own_keys |= family == "llama" and "embed_tokens.weight" in tensors and (own_config or tensors.from_paddle)
    if own_keys and family in _NAMES:
        tensors = _TranslatedTensors(tensors, _NAMES[family], config)
    return replace(checkpoint, config=config, tensors=tensors)


def translated_tensors(tensors: Tensors, config: Settings) -> Tensors:
    """For tensors that are known to be PaddleNLP's, such as an adapter's. `config` is in Transformers' spelling."""
    if (family := str(config.values.get("model_type"))) not in _NAMES:
        raise TensorError(
            f"PaddleNLP's tensors are read only for the families {', '.join(_NAMES)}, not for '{family}'. "
            "Give the model that they were trained on."
        )
    return _TranslatedTensors(tensors, _NAMES[family], config)


def _has_paddles_shapes(config: Settings, tensors: Tensors) -> bool:
    """ERNIE has the same keys and config in both layouts, so only a matrix that is not square can tell."""
    width = config.size("hidden_size", 1024)
    for key, entry in tensors.entries.items():
        if _FROM_WIDTH.fullmatch(key) and len(entry.shape) == 2 and entry.shape.count(width) == 1:
            return entry.shape[0] == width
    return tensors.from_paddle or any(key.startswith("ernie.") for key in tensors.entries)


def _head_is_a_table(config: Settings, tensors: Tensors) -> bool:
    """ERNIE stores a tied head as it does its embedding."""
    if config.values.get("model_type") != "ernie4_5" or _HEAD not in tensors:
        return False
    is_width = [size == config.size("hidden_size", 1024) for size in tensors.entries[_HEAD].shape]
    return config.flag("tie_word_embeddings", True) if all(is_width) else is_width[-1]


def live_checkpoint(model: Any) -> Checkpoint:
    """A view of a PaddleNLP model, whose parameters are copied one at a time as they are read."""
    if is_paddlenlp_object(model, "LoRAModel") or is_paddlenlp_object(model, "PrefixModelForCausalLM"):
        raise RequestError(f"A {type(model).__name__} is not supported. Give a model with all of its weights merged.")
    if not is_paddlenlp_object(model, "PretrainedModel"):
        raise RequestError(
            f"The model must be a PaddleNLP model such as OPTForCausalLM, not {type(model).__name__}. "
            "Give a name or a folder to from_pretrained."
        )
    generation = getattr(model, "generation_config", None)
    return Checkpoint(
        Settings(model.config.to_diff_dict(), "The model's config: "),
        ArrayTensors(model.state_dict()),
        Settings({"eos_token_id": getattr(generation, "eos_token_id", None)}, "The model's generation_config: "),
    )


def is_paddlenlp_object(value: object, base_class: str) -> bool:
    """Without importing PaddleNLP, which takes seconds and may not be installed."""
    return any(kind.__name__ == base_class and kind.__module__.startswith("paddlenlp.") for kind in type(value).__mro__)


@dataclass(frozen=True)
class _FusedPart:
    """A fused tensor's outputs are `groups` runs of `units` equal units. A part has the same units of each run."""

    first: int = 0
    count: int = 1
    units: int = 1
    groups: int = 1

    def of(self, fused: Array) -> Array:
        leading = fused.shape[:-1]
        runs = fused.reshape(*leading, self.groups, self.units, -1)
        return runs[..., self.first : self.first + self.count, :].reshape(*leading, -1)


def _parts(name: str, config: Settings) -> Iterator[tuple[str, _FusedPart]]:
    if ".qkv_proj." in name:
        decoder = config.section("text_config") if "text_config" in config.values else config
        heads = decoder.size("num_attention_heads", 32)
        groups = decoder.size("num_key_value_heads", heads)
        queries = decoder.quotient("num_key_value_heads", heads, groups)
        if config.values.get("model_type") == "ernie4_5" and queries > 1:
            # ERNIEKit stores all queries, then all keys, then all values. The option asks for another order.
            config.forbid("fuse_attention_qkv")
            groups = 1
        for part, first, count in (("q", 0, queries), ("k", queries, 1), ("v", queries + 1, 1)):
            yield name.replace("qkv_proj", f"{part}_proj"), _FusedPart(first, count, queries + 2, groups)
    elif ".gate_up_fused_proj." in name:
        for first, part in enumerate(("gate", "up")):
            yield name.replace("gate_up_fused", part), _FusedPart(first, units=2)


class _TranslatedTensors(Tensors):
    """Renames, splits and transposes tensors as they are read."""

    def __init__(self, source: Tensors, names: dict[str, str], config: Settings) -> None:
        self._source = source
        self._origins: dict[str, tuple[str, _FusedPart | None, bool]] = {}  # By stored key, which outlasts renaming.
        self._tables = (*_TABLES, _HEAD) if _head_is_a_table(config, source) else _TABLES
        self.entries = {}
        for key, entry in source.entries.items():
            name = key
            for pattern, replacement in names.items():
                name = re.sub(pattern, replacement, name)
            parts = dict(_parts(name, config))
            if not parts:
                self._add(name, key, entry.stored_key, entry.shape, None)
            for part, share in parts.items():
                if not entry.shape or not entry.shape[-1] or entry.shape[-1] % (share.units * share.groups):
                    raise TensorError(
                        f"The fused tensor {key} has shape {list(entry.shape)}, which does not split as the config "
                        "implies. Check that the weights and config.json are of the same model."
                    )
                shape = (*entry.shape[:-1], entry.shape[-1] // share.units * share.count)
                self._add(part, key, f"{entry.stored_key} (its {part.split('.')[-2]})", shape, share)

    def _add(self, name: str, key: str, label: str, shape: tuple[int, ...], share: _FusedPart | None) -> None:
        if name in self.entries:
            raise TensorError(
                f"The tensors {self.entries[name].stored_key} and {label} are two spellings of one. "
                "Save the checkpoint again into an empty folder."
            )
        transposed = len(shape) == 2 and not key.endswith(self._tables)
        self._origins[label] = (key, share, transposed)
        self.entries[name] = replace(
            self._source.entries[key], stored_key=label, shape=shape[::-1] if transposed else shape
        )

    def read(self, key: str, window: Window | None = None) -> Array:
        origin, share, transposed = self._origins[self.entries[key].stored_key]
        window = window[::-1] if window and transposed else window
        values = share.of(self._source.read(origin))[window or ...] if share else self._source.read(origin, window)
        return values.T if transposed else values
