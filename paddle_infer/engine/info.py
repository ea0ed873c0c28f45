"""What an engine reports about itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineInfo:
    family: str
    exported: bool
    backend: str
    instruction_set: str | None
    threads: int
    weights: str
    vocab_size: int
    context_length: int
    weight_bytes: int
    streamed_bytes: int  # The weights that one step reads.
    cache_bytes: int  # The budget.
    cache_bytes_used: int  # The most that has been written to so far.
    cache_blocks_held: int  # By unfinished requests.
    steps: int
    tokens_computed: int
    preemptions: int
    takes_images: bool
    tiles_encoded: int
    device: str = "cpu"  # Or "gpu:N". With several ranks, the first one's.
    tensor_parallel: int = 1  # Threads and bytes are totals over these ranks.
    products: str = "float32"  # The type in which the layers' matrices are multiplied.
    calibration: str | None = None  # What the weights were calibrated on: "auto", or "text" and its checksum.
    other_formats: tuple[str, ...] = ()  # Those that some matrices have in place of what `weights` would give them.
    quantization: str | None = None  # The types of a quantised checkpoint, and the formats that hold them.
    jobs: tuple[str, ...] = ()  # What the model can do: generate, score, classify, caption, embed or rerank.
    dimensions: int | None = None  # Of an embedder's vectors.
