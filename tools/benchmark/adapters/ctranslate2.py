"""CTranslate2, on a model whose tokens are named by their ids."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from . import BaseAdapter, Tokens

# It stops at AVX2 unless told otherwise, and its AVX-512 kernels are faster.
if "avx512bw" in Path("/proc/cpuinfo").read_text():
    os.environ.setdefault("CT2_FORCE_CPU_ISA", "AVX512")
# Only its converters need these. Importing them would count against its peak memory.
sys.modules.update(torch=None, transformers=None)  # type: ignore[call-overload]
ctranslate2 = importlib.import_module("ctranslate2")


class Adapter(BaseAdapter):
    def __init__(self, path: str, threads: int, group_size: int = 8) -> None:
        self._generator = ctranslate2.Generator(path, device="cpu", intra_threads=threads)
        self._group_size = group_size

    def generate(self, prompts: list[Tokens], new_tokens: int) -> list[Tokens]:
        results = self._generator.generate_batch(
            [[str(token) for token in prompt] for prompt in prompts],
            # It prefills only as far as a group's shortest prompt and feeds the rest token by token,
            # so small groups, which it sorts by length, beat one batch.
            max_batch_size=self._group_size,
            include_prompt_in_result=False,  # otherwise the whole prompt goes token by token
            max_length=new_tokens,
            end_token=[],
        )
        return [result.sequences_ids[0] for result in results]

    def logits(self, tokens: Tokens) -> np.ndarray:
        return np.array(self._generator.forward_batch([tokens]))[0]

    def describe(self) -> dict[str, Any]:
        return {"version": ctranslate2.__version__, "compute_type": self._generator.compute_type}
