"""What the engine knows of a model, be it loaded or exported. An export's manifest stores it."""

from dataclasses import dataclass

from paddle_infer.errors import RequestError
from paddle_infer.preprocessing import Preprocessing

POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
ONE_ROW_POOLINGS = (("cls",), ("lasttoken",))


@dataclass(frozen=True)
class CacheSpec:
    """A backend's layout of the KV cache, which is one tensor: [layers, blocks, *block_shape]."""

    layers: int
    block_shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class PatchCard:
    """A tower that takes images of any size as grids of patches, and runs a few layers at a time."""

    patch_size: int  # A patch's side, in pixels.
    merge: int  # A square of so many patches a side becomes one row of features.
    layers: int
    width: int
    layer_weights: int  # The values in one layer's matrices.
    position_side: int = 0  # Of its square table of learned positions, if it has one.
    window: int = 0  # If set, patches attend within squares of so many a side, a multiple of `merge`.
    full_layers: tuple[int, ...] = ()  # Those that attend to the whole image all the same.

    def __post_init__(self) -> None:
        if min(self.patch_size, self.merge, self.layers, self.width, self.layer_weights) < 1:
            raise ValueError("a size is not a positive integer")
        if self.position_side < 0 or self.window < 0 or self.window % self.merge:
            raise ValueError("position_side must not be negative, and window must be a multiple of merge")

    def layer_work(self, patches: int) -> int:
        """The most multiply-adds that one layer takes for an image of so many patches."""
        return patches * (self.layer_weights + 2 * patches * self.width)


@dataclass(frozen=True)
class VisionCard:
    """How a model takes images. Its image encoder turns one square tile into a block of features.

    With `patches` it takes whole images instead, and the tile is the square that makes one row of features.
    """

    image_size: int  # A tile's side, in pixels.
    feature_rows: int
    feature_width: int
    image_token_id: int | None  # None if the config names none.
    cross_attention: bool = False  # The features are keys and values to attend to, not embeddings of tokens.
    preprocessing: Preprocessing = Preprocessing()
    patches: PatchCard | None = None


@dataclass(frozen=True)
class EncoderCard:
    """The encoder of an encoder-decoder. The prompt goes to it, and the decoder attends to its output."""

    context_length: int
    decoder_start_token_id: int


@dataclass(frozen=True)
class NamedPrompt:
    name: str
    text: str  # It goes before a text, with nothing between them.


@dataclass(frozen=True)
class EmbeddingCard:
    """A model whose step gives one vector a text, pooled and normalised already, in place of logits."""

    width: int
    pooling: tuple[str, ...]  # Of POOLING_MODES. Their results lie side by side.
    normalized: bool
    prompts: tuple[NamedPrompt, ...] = ()
    default_prompt: str | None = None  # The name of one of `prompts`.
    include_prompt: bool = True  # If not, pooling starts at the text's `ModelInputs.pooling_start`.
    lower_case: bool = False  # A text is put in lower case before it is tokenised.


@dataclass(frozen=True)
class RerankerCard:
    """A cross-encoder, whose step gives one score for a query and a document, in place of logits."""

    sigmoid: bool  # The step applies it.
    lower_case: bool = False
    token_types: bool = False  # The step takes them, to tell the document from the query.


@dataclass(frozen=True)
class ModelCard:
    """All that the engine needs to know of a model, be it loaded or exported."""

    family: str
    backend: str
    weights: str
    vocab_size: int
    context_length: int
    embedding_width: int
    eos_token_ids: tuple[int, ...]
    cache: CacheSpec
    weight_bytes: int
    streamed_bytes: int
    vision: VisionCard | None = None
    other_formats: tuple[str, ...] = ()  # Those that some matrices have in place of what `weights` would give them.
    calibration: str | None = None  # "auto", or "text" and its checksum.
    rotary_switch: int | None = None  # A sequence of more tokens takes the long rotary table, at all its positions.
    quantization: str | None = None  # The types of a quantised checkpoint, and the formats that hold them.
    encoder: EncoderCard | None = None
    embedding: EmbeddingCard | None = None
    reranker: RerankerCard | None = None
    # Of an encoder alone, such as BERT. A text is whole in one step, and the cache is scratch that cannot be reused.
    bidirectional: bool = False
    rotary_axes: int | None = None  # If set, a token has so many rotary positions, apart from its place in the cache.

    @property
    def jobs(self) -> tuple[str, ...]:
        """What the model can do."""
        if self.embedding or self.reranker:
            return ("embed",) if self.embedding else ("rerank",)
        return ("generate", "score", "classify", *["caption"] * bool(self.vision))

    def check_job(self, job: str) -> None:
        if job not in self.jobs:
            *others, last = self.jobs
            able = f"{', '.join(others)} and {last}" if others else f"only {last}"
            raise RequestError(f"This {self.family} model cannot {job}: it can {able}. Load a model made to {job}.")

    @property
    def patches(self) -> PatchCard | None:
        """The tower, if the model takes images of any size."""
        return self.vision.patches if self.vision else None

    @property
    def output_width(self) -> int:
        """Of a row that the step gives."""
        return self.embedding.width if self.embedding else 1 if self.reranker else self.vocab_size

    @property
    def short_context(self) -> int:
        """The most tokens that a sequence can have without the long rotary table."""
        return min(self.context_length, self.rotary_switch or self.context_length)
