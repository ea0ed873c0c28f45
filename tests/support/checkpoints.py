"""Small checkpoints of every family, and ways to edit them."""

import json
from unittest.mock import sentinel

from safetensors.torch import load_file, save_file

from tests.support.oracle import TINY_LLAMA, random_model

_SHARED = {"vocab_size": 211, "num_hidden_layers": 2, "max_position_embeddings": 96, "eos_token_id": 2}
_GEMMA3 = {"num_hidden_layers": 3, "sliding_window": 7, "sliding_window_pattern": 2, "query_pre_attn_scalar": 13}
TINY = {
    "llama": TINY_LLAMA,
    "mistral": TINY_LLAMA | {"sliding_window": 7},
    "gpt2": _SHARED | {"hidden_size": 42, "num_attention_heads": 3, "bos_token_id": 2},
    "opt": _SHARED | {"hidden_size": 42, "num_attention_heads": 3, "ffn_dim": 67},
    "phi": _SHARED | {"hidden_size": 60, "num_attention_heads": 3, "intermediate_size": 67},
    "qwen2": TINY_LLAMA,
    "qwen3": TINY_LLAMA,
    "ernie4_5": TINY_LLAMA,
    "gemma3_text": TINY_LLAMA | _GEMMA3,
}
OPT_350M = {"do_layer_norm_before": False, "word_embed_proj_dim": 23}
ABSENT = sentinel.ABSENT  # It prints alike in every process, as the ids of tests must.


def save_tiny(folder, family, **options):
    """Returns the Transformers model that it saved."""
    model = random_model(family, **json.loads(json.dumps(TINY[family] | options)))
    model.save_pretrained(folder)
    return model


def edit_json(path, **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ABSENT}))


def edit_tensors(folder, edit):
    """`edit` takes the state dict, and returns the one to store."""
    path = folder / "model.safetensors"
    edited = {key: value.clone().contiguous() for key, value in edit(load_file(path)).items()}
    path.unlink()
    save_file(edited, path, metadata={"format": "pt"})
