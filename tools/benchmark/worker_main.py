"""The program that holds one engine: a JSON request a line on stdin, a JSON reply a line on stdout."""

import importlib
import json
import os
import sys
import time
from typing import Any

import numpy as np

from .adapters import Tokens
from .processes import memory_bytes


class Handlers:
    _adapter: Any  # one of the kinds in `adapters`

    def load(self, adapter: str, path: str, threads: int, options: dict[str, Any], checkout: str) -> None:
        sys.path.insert(0, checkout)  # For `paddle_infer` only: the benchmark's own package is already imported.
        module = importlib.import_module(f"{__package__}.adapters.{adapter}")
        self._adapter = module.Adapter(path, threads, **options)

    def time_generation(self, prompts: list[Tokens], new_tokens: int) -> float:
        return self.time_and_keep_generation(prompts, new_tokens)[0]

    def time_and_keep_generation(self, prompts: list[Tokens], new_tokens: int) -> tuple[float, list[Tokens]]:
        self._adapter.reserve(prompts, new_tokens)
        start = time.perf_counter()
        outputs = self._adapter.generate(prompts, new_tokens)
        seconds = time.perf_counter() - start
        lengths = [len(output) for output in outputs]
        if lengths != [new_tokens] * len(prompts):
            raise RuntimeError(f"asked for {len(prompts)} x {new_tokens} tokens, got {lengths}")
        return seconds, outputs

    def time_embedding(self, texts: list[str]) -> tuple[float, list[list[float]]]:
        start = time.perf_counter()
        vectors = self._adapter.embed(texts)
        return time.perf_counter() - start, vectors.tolist()

    def time_reading(self, image: str, new_tokens: int) -> tuple[float, int, Tokens]:
        start = time.perf_counter()
        prompt_tokens, output = self._adapter.read(image, new_tokens)
        return time.perf_counter() - start, prompt_tokens, output

    def save_logits(self, tokens: Tokens, path: str) -> None:
        np.save(path, self._adapter.logits(tokens))

    def idle(self, seconds: float) -> float:
        """Sleeps straight after a short generation, and returns the processor time that the process used."""
        self._adapter.generate([[1000]], 2)
        start = time.process_time()
        time.sleep(seconds)
        return time.process_time() - start

    def peak_memory(self) -> int:
        # Not getrusage, whose figure starts from the parent's.
        return memory_bytes("self", "VmHWM")

    def describe(self) -> dict[str, Any]:
        return self._adapter.describe()


def main() -> None:
    # Native libraries print to stdout, so replies take a private copy of it and the rest goes to stderr.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    handlers = Handlers()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(handlers, method)(**arguments), default=str), file=replies, flush=True)


if __name__ == "__main__":
    main()
