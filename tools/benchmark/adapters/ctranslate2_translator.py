"""CTranslate2, on an encoder-decoder whose tokens are named by their ids."""

from typing import Any

from . import BaseGenerator, Tokens
from .ctranslate2 import ctranslate2


class Adapter(BaseGenerator):
    def __init__(self, path: str, threads: int, group_size: int = 8, streams: int | None = None) -> None:
        streams = streams or threads
        self._translator = ctranslate2.Translator(
            path, device="cpu", inter_threads=streams, intra_threads=threads // streams
        )
        self._group_size = group_size

    def generate(self, prompts: list[Tokens], new_tokens: int) -> list[Tokens]:
        results = self._translator.translate_batch(
            [[str(token) for token in prompt] for prompt in prompts],
            max_batch_size=self._group_size,  # it sorts them by length
            beam_size=1,
            max_decoding_length=new_tokens,
            min_decoding_length=0,
            end_token=[],
        )
        return [list(map(int, result.hypotheses[0])) for result in results]

    def describe(self) -> dict[str, Any]:
        return {"version": ctranslate2.__version__, "products": self._translator.compute_type}
