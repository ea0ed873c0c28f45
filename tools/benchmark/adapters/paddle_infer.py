"""This project's engine, on a checkpoint or an exported folder."""

from dataclasses import asdict
from typing import Any

import numpy as np

import paddle_infer

from . import BaseAdapter, BaseEmbedder, BaseReader, Tokens


class Adapter(BaseAdapter, BaseEmbedder, BaseReader):
    def __init__(self, path: str, threads: int, **options: Any) -> None:
        self._engine = paddle_infer.Engine.from_pretrained(path, threads=threads, device="cpu", **options)

    def generate(self, prompts: list[Tokens], new_tokens: int) -> list[Tokens]:
        params = paddle_infer.SamplingParams(max_new_tokens=new_tokens, ignore_eos=True)
        return [result.token_ids for result in self._engine.generate(prompts, params)]

    def embed(self, texts: list[str]) -> np.ndarray:
        return self._engine.embed(texts)

    def read(self, image: str, new_tokens: int) -> tuple[int, Tokens]:
        engine, encoded = self._engine, self._engine.info.tiles_encoded
        params = paddle_infer.SamplingParams(max_new_tokens=new_tokens, ignore_eos=True)
        [result] = engine.generate([engine.caption_prompt(image, task="ocr")], params)
        if engine.info.tiles_encoded == encoded:
            raise RuntimeError("the engine remembered the image, so the tower was not timed")
        return result.prompt_tokens, result.token_ids

    def logits(self, tokens: Tokens) -> np.ndarray:
        return self._engine.logits([tokens])[0]

    def describe(self) -> dict[str, Any]:
        return {"version": getattr(paddle_infer, "__version__", "unreleased"), **asdict(self._engine.info)}
