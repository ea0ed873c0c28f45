"""PaddleOCR-VL in llama.cpp, through libmtmd, as its server runs it."""

import ctypes
from pathlib import Path

import llama_cpp
from llama_cpp import mtmd_cpp as mtmd

from . import BaseReader, Tokens, llamacpp

CONTEXT = 2048


class Adapter(llamacpp.Adapter, BaseReader):
    def __init__(self, path: str, threads: int) -> None:
        super().__init__(str(Path(path, "decoder.gguf")), threads)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.warmup, params.n_threads = False, False, threads
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._tower = mtmd.mtmd_init_from_file(bytes(Path(path, "tower.gguf")), self._model, params)
        if not self._tower:
            raise RuntimeError("llama.cpp could not load the tower")

    def read(self, image: str, new_tokens: int) -> tuple[int, Tokens]:
        self.reserve([[]], CONTEXT)
        length, position = self._prefill(image)
        output = [int(self._logits_of(-1).argmax())]
        for step in range(new_tokens - 1):
            [row] = self._decode([llamacpp.Entry(output[-1], position + step, 0, True)])
            output.append(int(row.argmax()))
        return length, output

    def _prefill(self, image: str) -> tuple[int, int]:
        """Returns the prompt's length, and the rotary position that follows it."""
        prompt = b"<|begin_of_sentence|>User: " + mtmd.mtmd_default_marker() + b"OCR:\nAssistant: "
        text = mtmd.mtmd_input_text(text=prompt, text_len=len(prompt), add_special=False, parse_special=True)
        bitmap = mtmd.mtmd_helper_bitmap_init_from_file(self._tower, image.encode(), False)
        chunks, position = mtmd.mtmd_input_chunks_init(), llama_cpp.llama_pos()
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        if mtmd.mtmd_tokenize(self._tower, chunks, ctypes.byref(text), bitmaps, 1) or mtmd.mtmd_helper_eval_chunks(
            self._tower, self._context, chunks, 0, 0, llamacpp.MAX_BATCH, True, ctypes.byref(position)
        ):
            raise RuntimeError("llama.cpp could not read the image")
        length = mtmd.mtmd_helper_get_n_tokens(chunks)
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        return length, position.value
