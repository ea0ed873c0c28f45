"""The settings that all image processors share: which one it is, its filter, and what each level becomes."""

import re

import numpy as np
from PIL import Image

from paddle_infer.batch import Array
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.preprocessing import LARGEST_LEVEL, PixelSpec


def named_processor(settings: Settings, choices: list[PixelSpec]) -> PixelSpec | None:
    """The processor that the settings name, if they name one."""
    kinds = {name: choice for choice in choices for name in choice.processors}
    key = settings.spelling("image_processor_type", "feature_extractor_type")
    if key not in settings.values:
        return None
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(settings.values[key]))
    if kind not in kinds:
        settings.refuse(key, "one of " + ", ".join(f"{each}ImageProcessor" for each in kinds))
    if kind == "CLIP" and "do_center_crop" not in settings.values:
        settings.refuse("do_center_crop", f"false, since {kind}ImageProcessor crops by default")
    return kinds[kind]


def with_defaults(settings: Settings, pixels: PixelSpec) -> Settings:
    resample = Image.Resampling[pixels.resample.upper()]
    defaults = {"image_mean": list(pixels.mean), "image_std": list(pixels.std), "resample": resample}
    settings = settings.with_values(
        {}, **{name: value for name, value in defaults.items() if name not in settings.values}
    )
    settings.forbid("do_center_crop")
    return settings


def read_resample(settings: Settings) -> Image.Resampling:
    try:
        return Image.Resampling(settings.values["resample"])
    except ValueError:
        settings.refuse("resample", "the number of one of Pillow's filters")


def read_levels(settings: Settings) -> Array:
    scale = (
        settings.number("rescale_factor", 1 / 255, highest=LARGEST_LEVEL) if settings.flag("do_rescale", True) else 1.0
    )
    levels = np.tile((np.arange(256) * scale).astype(np.float32), (3, 1))
    if not settings.flag("do_normalize", True):
        return levels
    spread = _per_channel(settings, "image_std")
    if np.abs(spread).min() < 1 / LARGEST_LEVEL:
        settings.refuse("image_std", f"at least {1 / LARGEST_LEVEL:g}")
    return (levels - _per_channel(settings, "image_mean")) / spread


def _per_channel(settings: Settings, key: str) -> Array:
    value = settings.values[key]
    numbers = value if isinstance(value, list) else [value] * 3
    if len(numbers) != 3 or not all(
        type(number) in (int, float) and abs(number) <= LARGEST_LEVEL for number in numbers
    ):
        settings.refuse(key, f"a number up to {LARGEST_LEVEL:g}, or three of them")
    return np.array(numbers, np.float32)[:, None]
