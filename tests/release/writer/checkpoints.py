"""The random checkpoints that a set is made from. No size fills a tile, and together they use the ops' options."""

import json
import string
from typing import NamedTuple

import torch
import transformers

from tests.support.encoder_models import save_embedder, save_reranker
from tests.support.oracle import random_model
from tests.support.paddleocr import save_paddleocr
from tests.support.t5 import FLAN, save_t5
from tests.support.vision import build

_TEMPLATE = (
    "{% for message in messages %}{{ bos_token }}{{ message['role'] }} {{ message['content'] }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ bos_token }}assistant{% endif %}"
)
_SHARED = {"hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 96}
_GROUPED = _SHARED | {"intermediate_size": 45, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 24}
_CAPS = {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}
_TEXT = {
    "llama": _GROUPED | {"attention_bias": True, "mlp_bias": True, "rope_parameters": _YARN},
    "gemma2": _GROUPED | _CAPS | {"sliding_window": 7, "query_pre_attn_scalar": 13},
    "phi": _SHARED | {"hidden_size": 40, "intermediate_size": 45, "qk_layernorm": True},
    "opt": _SHARED | {"ffn_dim": 45, "do_layer_norm_before": False, "word_embed_proj_dim": 23},
    "gpt2": _SHARED | {"n_inner": 45, "scale_attn_by_inverse_layer_idx": True},
}

_NARROW = {"hidden_size": 20, "intermediate_size": 27, "num_attention_heads": 2}
_TOWER = _NARROW | {"image_size": 12, "patch_size": 3}
_DECODER = _NARROW | {"hidden_size": 28}
_VISION = {
    "blip-2": {"vision_config": _TOWER, "qformer_config": _NARROW, "text_config": _DECODER | {"ffn_dim": 27}},
    "idefics": _DECODER | {"vision_config": _TOWER | {"embed_dim": 20, "hidden_act": "quick_gelu"}},
    "idefics3": {"vision_config": _TOWER, "text_config": _DECODER | {"num_key_value_heads": 1}},
    "paligemma": {"vision_config": _TOWER, "text_config": _DECODER | {"num_key_value_heads": 1}},
}
_T5 = FLAN | {"d_model": 18, "d_kv": 6, "num_heads": 2, "d_ff": 21, "num_layers": 1, "num_decoder_layers": 2}
_OCR_TEXT = _NARROW | {"hidden_size": 18, "num_hidden_layers": 1, "num_key_value_heads": 1}
_OCR_TOWER = {"hidden_size": 8, "intermediate_size": 11, "num_hidden_layers": 1, "num_attention_heads": 1}


class Checkpoint(NamedTuple):
    model: transformers.PreTrainedModel
    tokenizer: transformers.PreTrainedTokenizerBase
    processor: transformers.ProcessorMixin | None = None  # If the model takes images.


def save_checkpoint(family, folder, weights="float32"):
    """Returns None for an embedder or a reranker, whose oracle reads the folder."""
    if family == "embedder":
        save_embedder(folder, include_prompt=False, prompts={"query": "ask: "}, default_prompt_name="query")
        return None
    if family == "reranker":
        save_reranker(folder, **_NARROW)
        return None
    if family == "t5":
        checkpoint = Checkpoint(*save_t5(folder, **_T5))
    elif family == "paddleocr":
        model, processor = save_paddleocr(folder, _OCR_TEXT, _OCR_TOWER)
        checkpoint = Checkpoint(model, processor.tokenizer, processor)
    elif family in _VISION:
        model, processor = build(family, folder, **_VISION[family])
        checkpoint = Checkpoint(model, processor.tokenizer, processor)
        file = folder / "tokenizer.json"  # PaliGemma's has a thousand added tokens, and is half indentation.
        file.write_text(json.dumps(json.loads(file.read_bytes()), separators=(",", ":")))
    else:
        tokenizer = _tokenizer()
        tokenizer.save_pretrained(folder)
        tokens = {"vocab_size": len(tokenizer) + 3, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
        model = random_model(family, **_TEXT[family], **tokens, tie_word_embeddings=family == "gpt2")
        checkpoint = Checkpoint(model, tokenizer)
    with torch.no_grad():
        _favour_letters(checkpoint)
        if weights == "uint4":  # Sharp attention would magnify each processor's own rounding past the tolerance.
            for layer in model.model.layers:
                layer.self_attn.q_proj.weight /= 8
        if family == "llama":
            _round_to_four_bits(model, with_offsets=weights == "uint4")
    checkpoint.model.save_pretrained(folder)
    return checkpoint


def _tokenizer():
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("o", "n"), ("a", "t")]
    tokens = ["<s>", "</s>", "<pad>", "Ġ", *string.ascii_lowercase, *map("".join, merges)]
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<pad>"}
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.GPT2Tokenizer(vocabulary, merges, **specials, add_bos_token=True, chat_template=_TEMPLATE)


def _favour_letters(checkpoint):
    """Makes the answers plain text, which does not depend on how stray bytes and special tokens are decoded."""
    for name, head in checkpoint.model.get_output_embeddings().named_parameters():
        if name == "weight":
            tokens = checkpoint.tokenizer.convert_ids_to_tokens(range(min(len(head), len(checkpoint.tokenizer))))
            letters = [index for index, token in enumerate(tokens) if token.isascii() and token.isalpha()]
            head[letters] *= 4
        head /= 4


def _round_to_four_bits(model, with_offsets):
    """Makes four bits lose little, so that Transformers can vouch for those exports too. Each group has its scale."""
    for matrix in model.parameters():
        for group in matrix.split(32, 1) if matrix.ndim == 2 else ():
            if with_offsets:  # Zero is a level, as the quantiser pads a short group with zeros.
                lowest, highest = group.amin(1, keepdim=True).clamp(max=0), group.amax(1, keepdim=True).clamp(min=0)
                scales = (highest - lowest) / 15
                group.copy_((group / scales).round() * scales)
            else:
                scales = group.gather(1, group.abs().argmax(1, keepdim=True)) / -8
                group.copy_((group / scales).round().clamp(-8, 7) * scales)
