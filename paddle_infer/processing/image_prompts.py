"""Puts images into prompts, as the model's Transformers processor does."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.card import ModelCard, VisionCard
from paddle_infer.checkpoint.folder import is_export
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.errors import CheckpointError, ImageError, RequestError
from paddle_infer.files import PROCESSOR_FILES, parse_json, read_bytes
from paddle_infer.preprocessing import IMAGE
from paddle_infer.processing.images import as_array, load_image
from paddle_infer.processing.patching import Patcher, PatchImage, read_patcher
from paddle_infer.processing.prompt_formats import PromptFormat
from paddle_infer.processing.template_sources import find_template
from paddle_infer.processing.tiling import Tiler, Tiles, read_tiler
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.validation import check_integer

T = TypeVar("T")

SLOT = -1  # In expanded ids, the place of one row of features.


class ImageProcessor:
    def __init__(
        self,
        files: Mapping[str, bytes],
        vision: VisionCard,
        tokenizer: Tokenizer | None,
        max_tiles: int | None,
        exported: bool = False,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
    ) -> None:
        self.files = files
        self.vision = vision
        self.format = PromptFormat(vision.preprocessing)
        self._tokenizer = tokenizer
        settings = _image_settings(files)
        self._tiler: Tiler | None = None
        self._patcher: Patcher | None = None
        spec = vision.preprocessing
        if settings and vision.patches:
            self._patcher = read_patcher(settings, spec.pixels, spec.patching, vision.patches, min_pixels, max_pixels)
        elif settings:
            self._tiler = read_tiler(settings, spec, vision.image_size, max_tiles, exported)
        if tokenizer:
            self.format.add_tokens(tokenizer)
            tokenizer.chat_template = find_template({**tokenizer.files, **files}, of_processor=True)
        known = (tokenizer.added_id(spec.prompt.token) if tokenizer else None, vision.image_token_id)
        self.marker = next((token for token in known if token is not None), SLOT)  # The id that stands for an image.

    def tiles(self, image: object) -> Tiles:
        return _configured(self._tiler)(load_image(image))

    def patch_images(
        self, images: Sequence[object], min_pixels: object = None, max_pixels: object = None
    ) -> Iterator[PatchImage]:
        """One at a time, so that the caller can stop once they are too many tokens."""
        if not images and min_pixels is None and max_pixels is None:
            return
        patcher = _configured(self._patcher).within(min_pixels, max_pixels)
        for index, image in enumerate(images):
            label = f"Image {index}: " if len(images) > 1 else ""
            try:
                yield patcher(image, label)
            except RequestError as error:
                raise ImageError(f"{label}{error}") from None

    def prepare(self, images: Sequence[object]) -> list[Tiles]:
        """Ready-made features count as one tile."""
        prepared: list[Tiles] = []
        try:
            for image in images:
                features = self._features(image)
                prepared.append(self.tiles(image) if features is None else Tiles(features))
        except RequestError as error:
            raise ImageError(f"Image {len(prepared)}: {error}" if len(images) > 1 else str(error)) from None
        return prepared

    def encode_text(self, tokenizer: Tokenizer, text: str, images: int) -> list[int]:
        if not self.format.count_images(text):
            text = IMAGE * images + text
        check_markers(self.format.count_images(text), images)
        return self.format.encode(tokenizer, text, self.marker)

    def with_markers(self, ids: list[int], images: int) -> list[int]:
        if not images or self.marker in ids:
            return ids
        return self.format.with_images_first(self._tokenizer, ids, [self.marker] * images)

    def with_slots(self, ids: list[int], images: Sequence[Tiles | PatchImage]) -> list[int]:
        """`ids` have a marker for each image, or are a processor's and have one for each row of features."""
        markers, rows = ids.count(self.marker), self.vision.feature_rows
        slots = sum(
            image.tokens if isinstance(image, PatchImage) else (image.rows * image.columns + 1) * rows
            for image in images
        )
        if markers == len(images):
            layouts = map(self._layout, images)
            return [each for token in ids for each in (next(layouts) if token == self.marker else [token])]
        if markers != slots:
            raise RequestError(
                f"The prompt has the image token {self.marker} {markers} times, but {len(images)} images, which fill "
                f"{slots} positions. Give the token once for each image, or once for each position."
            )
        return [SLOT if token == self.marker else token for token in ids]

    def views(self, ids: list[int], images: Sequence[Tiles]) -> dict[int, Array]:
        """With cross-attention: each position at which the image that tokens see changes, and that image.

        A token sees the latest image at or before it, unless an EOS lies between them: then it sees one of no rows.
        """
        check_markers(ids.count(self.marker), len(images))
        eos = self._tokenizer and self._tokenizer.added_id(self._tokenizer.special_tokens.get("eos_token", ""))
        views, coming, seeing = {}, iter(images), False
        for position, token in enumerate(ids):
            if token == self.marker:
                views[position], seeing = next(coming).values, True
            elif seeing and ids[position - 1] == eos:
                views[position], seeing = np.empty((0, self.vision.feature_width), np.float32), False
        return views

    def _layout(self, image: Tiles | PatchImage) -> list[int]:
        if isinstance(image, PatchImage):
            return [SLOT] * image.tokens
        slots = [SLOT] * self.vision.feature_rows
        text = self.format.layout(image.rows, image.columns)
        if text == IMAGE:
            return slots
        if self._tokenizer is None:
            raise RequestError(
                "This model has no tokenizer, which laying out an image needs. Put tokenizer.json into its folder, "
                "or give the ids that its processor makes."
            )
        # The text starts and ends with special tokens, so it splits as it would within the prompt.
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return [each for token in ids for each in (slots if token == self.marker else [token])]

    def _features(self, image: object) -> Array | None:
        if self.vision.cross_attention or not hasattr(image, "__array__"):
            return None
        values, shape = as_array(image), (self.vision.feature_rows, self.vision.feature_width)
        if values.dtype.kind != "f":
            return None
        if values.shape not in (shape, (1, *shape)):
            if values.ndim == 2 and (values < -0.5).any():  # No grey image is so.
                raise RequestError(f"Image features must have shape {list(shape)}, not {list(values.shape)}.")
            return None
        features = values.astype(np.float32).reshape(shape)
        if not np.isfinite(features).all():
            raise RequestError("The image features have non-finite values (NaN or infinity). Check what computed them.")
        return features


def _configured(preparer: T | None) -> T:
    if preparer is None:
        raise CheckpointError(
            "The model's folder has no preprocessor_config.json, which says how to prepare an image. "
            "Copy it from the original, or save the model's processor into the folder."
        )
    return preparer


def check_pixel_limits(card: ModelCard, min_pixels: object, max_pixels: object) -> None:
    """Refuses them for a model that they would not change."""
    if (min_pixels is None and max_pixels is None) or (card.vision and card.vision.patches):
        return
    cause = "takes images as tiles of a fixed size" if card.vision else "takes no images"
    raise RequestError(f"A {card.family} model {cause}. Leave out min_pixels and max_pixels.")


def check_markers(markers: int, images: int) -> None:
    if markers != images:
        raise RequestError(
            f"The prompt has {markers} {IMAGE} markers but {images} images. Give one marker for each image, "
            "or none to put the images first."
        )


def _image_settings(files: Mapping[str, bytes]) -> Settings | None:
    """Transformers 5 keeps them inside processor_config.json, and looks there first."""
    found = {name: Settings(parse_json(content, name), f"{name}: ") for name, content in files.items()}
    if "processor_config.json" in found and "image_processor" in found["processor_config.json"].values:
        return found["processor_config.json"].section("image_processor")
    return found.get("preprocessor_config.json")


def load_image_processor(
    folder: Path,
    card: ModelCard,
    tokenizer: Tokenizer | None,
    max_tiles: int | None = None,
    min_pixels: int | None = None,
    max_pixels: int | None = None,
) -> ImageProcessor | None:
    """None for a text model."""
    if max_tiles is not None:
        max_tiles = check_integer("max_tiles", max_tiles, 1)
    check_pixel_limits(card, min_pixels, max_pixels)
    if card.vision is None:
        if max_tiles is not None:
            raise RequestError(f"A {card.family} model takes no images. Leave out max_tiles.")
        return None
    if card.vision.patches and max_tiles is not None:
        raise RequestError(f"A {card.family} model cuts no tiles. Set max_pixels in place of max_tiles.")
    files = {name: read_bytes(folder / name) for name in PROCESSOR_FILES if (folder / name).exists()}
    return ImageProcessor(files, card.vision, tokenizer, max_tiles, is_export(folder), min_pixels, max_pixels)
