"""The models that are measured, and their Transformers checkpoints."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

from paddle_infer.checkpoint.source import find_folder

from .environments import CURRENT
from .storage import CACHE, build_once

PRECISIONS = ("16-bit", "int8", "int4")


@cache
def download(hub_name: str) -> Path:
    return find_folder(hub_name)


class HasCheckpoint(Protocol):
    @property
    def name(self) -> str: ...

    def checkpoint(self) -> Path: ...


@dataclass(frozen=True)
class Shape:
    """The sizes that decide how much arithmetic and memory traffic a model needs."""

    layers: int
    hidden: int
    key_width: int  # KV heads times head size
    feed_forward: int
    vocabulary: int
    gated: bool = False


@dataclass(frozen=True)
class Model:
    name: str
    title: str
    shape: Shape
    hub_name: str | None  # None: seeded random weights, which take the same time as trained ones
    precisions: tuple[str, ...] = PRECISIONS
    workloads: tuple[str, ...] = ("prefill", "decode", "batch")
    is_large: bool = False  # a prompt takes seconds, so it needs less warm-up and fewer turns

    @property
    def is_trained(self) -> bool:
        return self.hub_name is not None

    def checkpoint(self) -> Path:
        """The checkpoint's folder, downloaded or generated on first use."""
        if self.hub_name is not None:
            return download(self.hub_name)
        return build_once(
            CACHE / "models" / self.name / "checkpoint-float16",
            lambda draft: CURRENT.convert("random_checkpoint", self.name, MODELS["gpt2"].checkpoint(), draft),
        )


MODELS = {
    model.name: model
    for model in (
        Model(
            "smollm2",
            "SmolLM2-135M",
            Shape(30, 576, 192, 1536, 49152, gated=True),
            "HuggingFaceTB/SmolLM2-135M-Instruct",
        ),
        Model("opt-125m", "OPT-125M shape", Shape(12, 768, 768, 3072, 50272), None, precisions=("16-bit", "int8")),
        Model(
            "phi-1.5",
            "Phi-1.5",
            Shape(24, 2048, 2048, 8192, 51200),
            "microsoft/phi-1_5",
            workloads=("prefill", "decode"),
            is_large=True,
        ),
        Model(
            "gpt2", "GPT-2", Shape(12, 768, 768, 3072, 50257), "openai-community/gpt2", ("int8", "int4"), workloads=()
        ),
    )
}
