"""Saves an OPT with seeded random weights, in float16 as published. Arguments: MODEL TOKENIZER_FOLDER OUTPUT."""

import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, OPTConfig

from ..models import MODELS


def main(name: str, tokenizer_folder: str, output: str) -> None:
    shape = MODELS[name].shape
    sizes = {"num_hidden_layers": shape.layers, "hidden_size": shape.hidden, "vocab_size": shape.vocabulary}
    config = OPTConfig(ffn_dim=shape.feed_forward, num_attention_heads=12, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).half().save_pretrained(output)
    # Some peers insist on a tokenizer. The published model uses a variant of GPT-2's.
    for file in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copyfile(Path(tokenizer_folder, file), Path(output, file))


if __name__ == "__main__":
    main(*sys.argv[1:])
