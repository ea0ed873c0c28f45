"""llama.cpp through its C batch API, which the high-level Python class does not expose."""

import math
from typing import Any, NamedTuple

import llama_cpp
import numpy as np

from . import BaseAdapter, Tokens

MAX_BATCH = 4096  # tokens in one call; llama.cpp cuts them into steps of 512 itself


class Entry(NamedTuple):
    token: int
    position: int
    sequence: int
    wants_logits: bool


class Adapter(BaseAdapter):
    def __init__(self, path: str, threads: int) -> None:
        llama_cpp.llama_backend_init()
        loading = llama_cpp.llama_model_default_params()
        loading.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # Mapped weights may be evicted while others take turns.
        self._model = llama_cpp.llama_model_load_from_file(path.encode(), loading)
        if not self._model:
            raise RuntimeError("llama.cpp could not load the model")
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._batch = llama_cpp.llama_batch_init(MAX_BATCH, 0, 1)
        self._params = llama_cpp.llama_context_default_params()
        self._params.n_threads = self._params.n_threads_batch = threads
        self._params.n_batch = MAX_BATCH
        self._params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context: Any = None

    def reserve(self, prompts: list[Tokens], new_tokens: int) -> None:
        """Sizes the context for the workload, rounding up so that the warm-up's context is kept."""
        longest = max(map(len, prompts)) + new_tokens
        cells = math.ceil(longest / 512) * 512 * len(prompts)
        if self._context and (self._params.n_ctx, self._params.n_seq_max) == (cells, len(prompts)):
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
            return
        if self._context:
            llama_cpp.llama_free(self._context)
        self._params.n_ctx, self._params.n_seq_max = cells, len(prompts)
        self._context = llama_cpp.llama_init_from_model(self._model, self._params)
        if not self._context:
            raise RuntimeError("llama.cpp could not create a context")

    def generate(self, prompts: list[Tokens], new_tokens: int) -> list[Tokens]:
        outputs: list[Tokens] = [[] for _ in prompts]
        entries = [
            Entry(token, position, sequence, position == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        for step in range(new_tokens):
            for output, row in zip(outputs, self._decode(entries), strict=True):
                output.append(int(row.argmax()))
            entries = [
                Entry(output[-1], len(prompts[sequence]) + step, sequence, True)
                for sequence, output in enumerate(outputs)
            ]
        return outputs

    def logits(self, tokens: Tokens) -> np.ndarray:
        self.reserve([tokens], 0)
        entries = [Entry(token, position, 0, True) for position, token in enumerate(tokens)]
        return np.stack(self._decode(entries))

    def describe(self) -> dict[str, Any]:
        return {"version": llama_cpp.__version__, "build": llama_cpp.llama_print_system_info().decode()}

    def _decode(self, entries: list[Entry]) -> list[np.ndarray]:
        """Runs the entries and returns views of the wanted logits, valid until the next call."""
        if len(entries) > MAX_BATCH:
            raise ValueError(f"{len(entries)} tokens do not fit a batch of {MAX_BATCH}")
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, entry in enumerate(entries):
            batch.token[index] = entry.token
            batch.pos[index] = entry.position
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = entry.sequence
            batch.logits[index] = entry.wants_logits
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return [self._logits_of(index) for index, entry in enumerate(entries) if entry.wants_logits]

    def _logits_of(self, entry: int) -> np.ndarray:
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, entry), (self._vocabulary,))
