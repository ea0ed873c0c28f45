"""How a family prepares images and the prompts around them, as data. `processing` carries it out.

Exports store these fields by name, and leave out those at their default. So add fields, but change none.
"""

from dataclasses import dataclass
from typing import Literal

IMAGE = "<image>"
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
TASKS = ("ocr", "table", "formula", "chart", "seal", "spotting")  # What a model of documents may have a prompt for.
LARGEST_LEVEL = 1e6  # Of a scale, a mean or a deviation. Within it, the normalised values stay finite.


def _check_images(name: str, text: str, count: int) -> None:
    if text.count(IMAGE) != count:
        raise ValueError(f"{name} must have {IMAGE} once" if count else f"{name} must not have {IMAGE}")


@dataclass(frozen=True)
class PromptSpec:
    """How the family's Transformers processor writes a prompt, which has `<image>` for each image."""

    # Where BOS goes. With "tokenizer", the tokenizer adds whichever special tokens it usually does.
    bos: Literal["tokenizer", "start", "after_leading_images", "after_last_image"] = "tokenizer"
    image: str = IMAGE  # What an image becomes. Its `<image>` stands for the rows of features.
    fence: str = ""  # A token on either side of each image, which neighbouring images share.
    strip_spaces: bool = False  # From both ends of each piece of text between images.
    suffix: str = ""  # Ends a prompt that has images.
    bidirectional: bool = False  # All tokens of a prompt with images attend to each other.
    special_tokens: tuple[str, ...] = ()  # The processor adds these to its tokenizer, and then `plain_tokens`.
    plain_tokens: tuple[str, ...] = ()
    token: str = IMAGE  # The model's own spelling of an image's token, which its chat template writes.
    opening: str = ""  # With another `token`, `<image>` in a text is short for it between these two.
    closing: str = ""
    kept_tokens: tuple[str, ...] = ()  # They stay in an answer's text, even if they are special.

    def __post_init__(self) -> None:
        _check_images("image", self.image, 1)
        _check_images("fence and suffix", self.fence + self.suffix, 0)
        _check_images("opening and closing", self.opening + self.closing, 0)
        if len(self.token) < 2:
            raise ValueError("token is too short")


@dataclass(frozen=True)
class CaptionSpec:
    """The prompt that asks about one image. In a template, `{question}` stands for the user's text."""

    template: str = IMAGE + "{question}"
    question_template: str | None = None  # Replaces `template` if the text ends in a question mark.
    default_question: str = ""
    keeps_empty_question: bool = False  # If not, "" also gives way to `default_question`.
    optional_tokens: tuple[str, ...] = ()  # Dropped from the template if the tokenizer lacks them.
    opens_turn: bool = False  # The template ends by opening the assistant's turn.
    chat_question: str | None = None  # If set, a chat template replaces `template`, and this is its default question.
    tasks: tuple[str, ...] = ()  # The questions for the first so many of TASKS.

    def __post_init__(self) -> None:
        if any(text is not None and "{question}" not in text for text in (self.template, self.question_template)):
            raise ValueError("template and question_template must each have {question}")


@dataclass(frozen=True)
class PixelSpec:
    """The defaults of the family's image processor, for what the checkpoint's own settings omit."""

    processors: tuple[str, ...] = ()  # Its names in Transformers, without "ImageProcessor".
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    resample: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] = "bicubic"
    size_keys: tuple[str, ...] = ("size",)  # The settings that may give the size. The first that is present counts.

    def __post_init__(self) -> None:
        for name, numbers, lowest in (("mean", self.mean, -LARGEST_LEVEL), ("std", self.std, 1 / LARGEST_LEVEL)):
            if len(numbers) != 3 or not all(lowest <= number <= LARGEST_LEVEL for number in numbers):
                raise ValueError(f"{name} must be three numbers from {lowest:g} to {LARGEST_LEVEL:g}")
        if not self.size_keys:
            raise ValueError("size_keys is empty")


@dataclass(frozen=True)
class TilingSpec:
    """A large image is also cut into a grid of tiles, which come before the whole image in the prompt."""

    tile_size: int  # The processor's defaults for a tile's side, and for the longer side of the scaled image.
    longest_edge: int
    tile: str = IMAGE  # What a tile becomes. `{row}` and `{column}` count from 1.
    row_end: str = ""
    grid_end: str = ""

    def __post_init__(self) -> None:
        _check_images("tile", self.tile, 1)
        _check_images("row_end and grid_end", self.row_end + self.grid_end, 0)
        if not (0 < self.tile_size <= 2**24 and 0 < self.longest_edge <= 2**24):
            raise ValueError(f"tile_size and longest_edge must be from 1 to {2**24}")


@dataclass(frozen=True)
class PatchingSpec:
    """An image keeps its shape, and is scaled into a range of pixels. These are the processor's defaults for it."""

    min_pixels: int = 384**2
    max_pixels: int = 1536**2
    frames: int = 1  # The `temporal_patch_size` that the tower is made for. An image's patches always have one frame.


@dataclass(frozen=True)
class Preprocessing:
    prompt: PromptSpec = PromptSpec()
    caption: CaptionSpec = CaptionSpec()
    pixels: PixelSpec = PixelSpec()
    tiling: TilingSpec | None = None  # Without it, an image is resized to one tile.
    patching: PatchingSpec = PatchingSpec()  # For a tower of patches.
