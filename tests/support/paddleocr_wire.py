"""The requests of PaddleOCR's pipeline to its `vllm-server` backend, as PaddleX 3.7.2 sends them."""

import numpy as np
import torch
from PIL import Image

from tests.support.paddleocr import LOCATION_TOKENS, TABLE_TOKENS, save_paddleocr
from tests.support.server import data_url, user

NAMES = ("PaddleOCR-VL-0.9B", "PaddleOCR-VL-1.5-0.9B", "PaddleOCR-VL-1.6-0.9B")
TASKS = ("OCR:", "Table Recognition:", "Formula Recognition:", "Chart Recognition:", "Seal Recognition:", "Spotting:")
HEADERS = {"Authorization": "Bearer null", "Content-Type": "application/json"}


def region(seed, width, height):
    """Blots of colour."""
    blots = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), np.uint8)
    return Image.fromarray(blots).resize((width, height), Image.Resampling.NEAREST)


def region_request(image, task="OCR:", model=NAMES[-1]):
    spotting = task == "Spotting:"
    parts = [{"type": "image_url", "image_url": {"url": data_url(image, "JPEG")}}, {"type": "text", "text": task}]
    return {
        "messages": user(parts),
        "model": model,
        "max_completion_tokens": 4096,
        "temperature": 0,
        "skip_special_tokens": not spotting,
        "mm_processor_kwargs": {"min_pixels": 112_896, "max_pixels": 1_605_632 if spotting else 1_003_520},
    }


@torch.no_grad()
def save_brief_reader(folder):
    """A random model that writes a table token, a letter, a location token and another letter, and then ends.

    Each kind of token has a dimension that calls for the next kind. The image and the task decide within a kind.
    """
    model, processor = save_paddleocr(folder)
    tokenizer = processor.tokenizer
    kinds = (TABLE_TOKENS, "bdfgjkmqvwxyz", LOCATION_TOKENS, "acehilnoprstu", [tokenizer.eos_token])
    ids = [tokenizer.encode("Assistant: ")[-1:], *(tokenizer.convert_tokens_to_ids(list(kind)) for kind in kinds)]
    embeddings, head, decoder = model.get_input_embeddings().weight, model.lm_head.weight, model.model.language_model
    reserved = slice(len(kinds))
    embeddings[:, reserved], head[:, reserved], decoder.norm.weight[reserved] = 0, 0, 1
    for layer in decoder.layers:
        layer.self_attn.o_proj.weight[reserved] = layer.mlp.down_proj.weight[reserved] = 0
    for dimension in range(len(kinds)):
        embeddings[ids[dimension], dimension], head[ids[dimension + 1], dimension] = 1, 100
    model.save_pretrained(folder)
    return model, processor
