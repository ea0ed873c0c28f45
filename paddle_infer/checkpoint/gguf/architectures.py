"""How llama.cpp's converter names and rearranges the tensors of each family."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Architecture:
    model_type: str
    modules: Mapping[str, str]  # From GGUF's name to Transformers'. `{}` is the layer's number.
    options: Mapping[str, str] = field(default_factory=dict)  # Metadata that only it has, and the config's names.
    neighbour_pairs: bool = False  # The rows of each head of Q and K were reordered, for rotary on neighbours.
    whole_gains: bool = False  # 1 was added to every norm's weight.
    transposed: bool = False  # Transformers stores the layers' matrices as [inputs, outputs].


def _layer(prefix: str, **modules: str) -> dict[str, str]:
    return {f"blk.{{}}.{stored}": f"{prefix}.{{}}.{name}" for stored, name in modules.items()}


_LLAMA = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"} | _layer(
    "model.layers",
    attn_norm="input_layernorm",
    attn_q="self_attn.q_proj",
    attn_k="self_attn.k_proj",
    attn_v="self_attn.v_proj",
    attn_q_norm="self_attn.q_norm",
    attn_k_norm="self_attn.k_norm",
    attn_output="self_attn.o_proj",
    ffn_norm="post_attention_layernorm",
    ffn_gate="mlp.gate_proj",
    ffn_up="mlp.up_proj",
    ffn_down="mlp.down_proj",
)
_GEMMA2 = _LLAMA | _layer(
    "model.layers",
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_PHI2 = (
    _LLAMA
    | {"output_norm": "model.final_layernorm"}
    | _layer("model.layers", attn_output="self_attn.dense", ffn_up="mlp.fc1", ffn_down="mlp.fc2")
)
_PHI3 = _LLAMA | _layer("model.layers", attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
_GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
} | _layer(
    "transformer.h",
    attn_norm="ln_1",
    attn_qkv="attn.c_attn",
    attn_output="attn.c_proj",
    ffn_norm="ln_2",
    ffn_up="mlp.c_fc",
    ffn_down="mlp.c_proj",
)

_WINDOW = {"attention.sliding_window": "sliding_window"}
_GEMMA2_OPTIONS = _WINDOW | {
    "attention.sliding_window_pattern": "layer_types",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_GEMMA3_OPTIONS = _GEMMA2_OPTIONS | {"rope.freq_base_swa": "rope_local_base_freq"}

ARCHITECTURES = {
    "llama": Architecture("llama", _LLAMA, _WINDOW, neighbour_pairs=True),
    "gpt2": Architecture("gpt2", _GPT2, transposed=True),
    "phi2": Architecture("phi", _PHI2),
    "phi3": Architecture("phi3", _PHI3, _WINDOW),
    "gemma": Architecture("gemma", _LLAMA, whole_gains=True),
    "gemma2": Architecture("gemma2", _GEMMA2, _GEMMA2_OPTIONS, whole_gains=True),
    "gemma3": Architecture("gemma3_text", _GEMMA2, _GEMMA3_OPTIONS, whole_gains=True),
    "qwen2": Architecture("qwen2", _LLAMA),
    "qwen3": Architecture("qwen3", _LLAMA),
    "ernie4_5": Architecture("ernie4_5", _LLAMA),  # Its own rotary is on neighbours, so nothing was reordered.
}
