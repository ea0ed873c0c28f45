"""Saves a published shape with seeded random weights. Arguments: MODEL TOKENIZER_FOLDER OUTPUT."""

import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, OPTConfig, PhiConfig

from ..models import MODELS


def main(name: str, tokenizer_folder: str, output: str) -> None:
    shape = MODELS[name].shape
    sizes = {"num_hidden_layers": shape.layers, "hidden_size": shape.hidden, "vocab_size": shape.vocabulary}
    config = {
        "opt-125m": lambda: OPTConfig(ffn_dim=shape.feed_forward, num_attention_heads=12, **sizes),
        "phi-1.5": lambda: PhiConfig(intermediate_size=shape.feed_forward, num_attention_heads=32, **sizes),
    }[name]()
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(output)
    # Some peers insist on a tokenizer. The published models use variants of GPT-2's.
    for file in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copyfile(Path(tokenizer_folder, file), Path(output, file))


if __name__ == "__main__":
    main(*sys.argv[1:])
