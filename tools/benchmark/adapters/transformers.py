"""Hugging Face Transformers on PyTorch."""

from typing import Any

import numpy as np
import torch
import transformers

from . import BaseAdapter, Tokens


class Adapter(BaseAdapter):
    def __init__(self, path: str, threads: int, dtype: str, group_size: int = 8) -> None:
        torch.set_num_threads(threads)
        self._group_size = group_size
        self._has_encoder = transformers.AutoConfig.from_pretrained(path).is_encoder_decoder
        loader = transformers.AutoModelForSeq2SeqLM if self._has_encoder else transformers.AutoModelForCausalLM
        self._model = loader.from_pretrained(path, dtype=getattr(torch, dtype))
        start = self._model.generation_config.decoder_start_token_id
        # With no EOS.
        self._model.generation_config = transformers.GenerationConfig(pad_token_id=0, decoder_start_token_id=start)

    def generate(self, prompts: list[Tokens], new_tokens: int) -> list[Tokens]:
        # Groups of similar length: one padded batch would spend most of its time on the padding.
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        outputs: dict[int, Tokens] = {}
        for start in range(0, len(order), self._group_size):
            group = order[start : start + self._group_size]
            generated = self._generate_padded([prompts[index] for index in group], new_tokens)
            outputs.update(zip(group, generated, strict=True))
        return [outputs[index] for index in range(len(prompts))]

    @torch.inference_mode()
    def _generate_padded(self, prompts: list[Tokens], new_tokens: int) -> list[Tokens]:
        width = max(map(len, prompts))
        padded = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
        output = self._model.generate(
            padded.clamp(min=0), attention_mask=(padded >= 0).long(), max_new_tokens=new_tokens
        )
        return output[:, 1 if self._has_encoder else width :].tolist()

    @torch.inference_mode()
    def logits(self, tokens: Tokens) -> np.ndarray:
        return self._model(torch.tensor([tokens])).logits[0].float().numpy()

    def describe(self) -> dict[str, Any]:
        return {"version": transformers.__version__, "torch": torch.__version__}
