"""The regions, and who competes on them."""

import io
import uuid
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from PIL import Image, ImageDraw

from ..adapters import Tokens
from ..contenders import DYNAMIC, LLAMACPP, TRANSFORMERS, Contender
from ..environments import CURRENT, EngineError
from ..storage import CACHE, build_once, scratch_folder
from ..worker import Worker

MODEL = "paddleocr-vl"
PATCH, MERGE = 14, 2
TEXT_TOKENS = 25  # around the image, at a token for each character

_TRANSFORMERS = replace(TRANSFORMERS, adapter="transformers_reader")
_LLAMACPP = replace(LLAMACPP, adapter="llamacpp_reader", converter="to_gguf_reader")


def _ours(weights: str) -> Contender:
    options = {"weights": weights, "backend": "cpu", "prefix_caching": False}
    return Contender(f"paddle-infer {weights}", DYNAMIC, weights, options)


# By precision class, from the widest.
READERS = {
    "float32": [Contender("Transformers float32", _TRANSFORMERS, "float32", {"dtype": "float32"})],
    "16-bit": [
        Contender("Transformers bfloat16", _TRANSFORMERS, "bfloat16", {"dtype": "bfloat16"}),
        Contender("llama.cpp F16", _LLAMACPP, "F16"),
        Contender("llama.cpp BF16", _LLAMACPP, "BF16"),
        _ours("bfloat16"),
    ],
    "int8": [Contender("llama.cpp Q8_0", _LLAMACPP, "Q8_0"), _ours("int8")],
}


def random_checkpoint() -> Path:
    folder = CACHE / "models" / MODEL / "checkpoint-bfloat16"
    return build_once(folder, lambda draft: CURRENT.convert("random_paddleocr", draft))


@cache
def _page(width: int, height: int) -> Image.Image:
    image = Image.new("RGB", (width, height), "white")
    lines = (" ".join(str(7919 * row * column % 100_003) for column in range(1, 30)) for row in range(1, 50))
    ImageDraw.Draw(image).multiline_text((8, 8), "\n".join(lines), "black", font_size=18)
    return image


@dataclass(frozen=True)
class Region:
    """Its sides are multiples of 28, within the pixel limits, so no engine resizes it."""

    width: int
    height: int
    new_tokens: int
    name = MODEL
    inputs = 1

    @property
    def patches(self) -> int:
        return self.width * self.height // PATCH**2

    @property
    def prompt_tokens(self) -> int:
        return self.patches // MERGE**2 + TEXT_TOKENS

    def checkpoint(self) -> Path:
        return random_checkpoint()

    def jpeg(self) -> bytes:
        """The same pixels each time, in a file of its own, as our engine remembers the features of recent files."""
        file = io.BytesIO()
        _page(self.width, self.height).save(file, "JPEG", comment=uuid.uuid4().hex)
        return file.getvalue()

    def warm_up(self, worker: Worker) -> None:
        replace(SMALL, new_tokens=2).run(worker)

    def run(self, worker: Worker) -> tuple[float, Tokens]:
        with scratch_folder() as scratch:
            (image := Path(scratch, "region.jpg")).write_bytes(self.jpeg())
            seconds, prompt_tokens, output = worker.call("time_reading", image=str(image), new_tokens=self.new_tokens)
        work, expected = (prompt_tokens, len(output)), (self.prompt_tokens, self.new_tokens)
        if work != expected:
            raise EngineError(f"the prompt tokens and new tokens are {work}, but should be {expected}")
        return seconds, output


# The least and the most pixels that PaddleOCR's pipeline asks for.
SMALL, LARGE = Region(672, 168, new_tokens=32), Region(1120, 896, new_tokens=128)
REGIONS = {"small": SMALL, "large": LARGE}
