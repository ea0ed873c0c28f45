"""PaddleOCR-VL in Transformers, with its default attention."""

from typing import Any

import torch
import transformers
from PIL import Image

from . import BaseReader, Tokens

MESSAGES = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "OCR:"}]}]


class Adapter(BaseReader):
    def __init__(self, path: str, threads: int, dtype: str) -> None:
        torch.set_num_threads(threads)
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(path, dtype=getattr(torch, dtype))
        self._model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # With no EOS.
        self._processor = transformers.AutoProcessor.from_pretrained(path)
        self._text = self._processor.apply_chat_template(MESSAGES, add_generation_prompt=True)

    @torch.inference_mode()
    def read(self, image: str, new_tokens: int) -> tuple[int, Tokens]:
        inputs = self._processor(text=[self._text], images=[Image.open(image)], return_tensors="pt")
        output = self._model.generate(**inputs.to(self._model.dtype), max_new_tokens=new_tokens)
        length = inputs["input_ids"].shape[1]
        return length, output[0, length:].tolist()

    def describe(self) -> dict[str, Any]:
        return {"version": transformers.__version__, "torch": torch.__version__}
