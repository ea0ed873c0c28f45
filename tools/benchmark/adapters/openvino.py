"""OpenVINO GenAI's continuous-batching pipeline."""

from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai

from . import BaseAdapter, Tokens


class Adapter(BaseAdapter):
    def __init__(self, path: str, threads: int, step_tokens: int = 512, **properties: str) -> None:
        self._path = path
        self._properties = {"INFERENCE_NUM_THREADS": threads, **properties}
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = step_tokens
        scheduler.enable_prefix_caching = False  # no prompt repeats
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(path, scheduler, "CPU", self._properties)

    def generate(self, prompts: list[Tokens], new_tokens: int) -> list[Tokens]:
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        inputs = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
        results = self._pipeline.generate(inputs, [config] * len(prompts))
        return [result.m_generation_ids[0] for result in results]

    def logits(self, tokens: Tokens) -> np.ndarray:
        # The pipeline gives no logits, so these come from the same file and properties without paging.
        model = openvino.Core().compile_model(Path(self._path, "openvino_model.xml"), "CPU", self._properties)
        inputs = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, len(tokens)), dtype=np.int64),
            "position_ids": np.arange(len(tokens))[None],
            "beam_idx": np.zeros(1, dtype=np.int32),
        }
        return model.create_infer_request().infer(inputs)["logits"][0]

    def describe(self) -> dict[str, Any]:
        return {"version": openvino_genai.__version__.split("-")[0]}
