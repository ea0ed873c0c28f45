"""TIFF: previews, camera raw files, planes, byte orders, depths and polarity."""

import io
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Directory
from PIL.TiffImagePlugin import TiffImageFile

from paddle_infer.errors import RequestError
from paddle_infer.processing.image_formats.levels import to_8_bits

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _INKS, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_COLOURS = {0: "white-is-zero grey", 1: "grey", 2: "RGB", 3: "palette", 5: "inks", 6: "YCbCr", 8: "Lab"}
_SENSOR_DATA = (32803, 34892)  # A colour filter array, and linear raw.
_RAW_MARKS = (b"CR\x02\0", b"IIIICwaR", b"IIII\x01waR")  # They follow the header in Canon's and Phase One's files.
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_UNCOMPRESSED, _ZSTD, _WEBP = 1, 50000, 50001
_MOST_PREVIEWS = 32
_MASK = 4  # A bit of NewSubfileType.
# libtiff returns samples in this machine's byte order, but Pillow unpacks these in the file's.
_NATIVE_RAW_MODES = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


def open_page(file: IO[bytes], name: str, page: int = 0) -> ImageFile.ImageFile:
    """Opens a page, or for 0 the first one that is no preview. The caller holds the lock on Pillow's settings."""
    header = _header(file)
    if header.startswith(b"MM\0+"):
        raise RequestError(f"{name} is a big-endian BigTIFF, which is not supported. Save it as PNG.")
    if file.read(8).startswith(_RAW_MARKS):
        raise _camera_raw(name)
    page, tags = (page, next(islice(_pages(file, header), page, None))) if page else _main_page(file, header, name)
    if Tag.ImageWidth not in tags:
        raise EOFError("the page's directory is missing")
    _check_layout(tags, name)
    usual = TiffImagePlugin.READ_LIBTIFF
    TiffImagePlugin.READ_LIBTIFF = usual or _needs_libtiff(tags)
    try:
        image = Image.open(file, formats=["TIFF"])
        image.seek(page)
    except (UnidentifiedImageError, SyntaxError, KeyError):
        raise _unsupported(tags, name) from None
    finally:
        TiffImagePlugin.READ_LIBTIFF = usual
    tile = image.tile[0]
    if tile.codec_name == "libtiff" and isinstance(tile.args, tuple) and tile.args[0] in _NATIVE_RAW_MODES:
        image.tile = [tile._replace(args=(_NATIVE_RAW_MODES[tile.args[0]], *tile.args[1:]))]
    if isinstance(image.info.get("xmp"), str):  # Pillow fails on XMP that is stored as text.
        image.info["xmp"] = image.info["xmp"].encode()
    return image


def page_indices(file: IO[bytes], name: str) -> Iterator[int]:
    """What `open_page` takes for each page. Previews and masks are no pages; a damaged directory is the last."""
    header = _header(file)
    index = main = _main_page(file, header, name)[0]
    yield main
    try:
        for index, tags in islice(enumerate(_pages(file, header)), main + 1, None):
            if not _is_preview(tags) and not tags.get(Tag.NewSubfileType, 0) & _MASK:
                yield index
    except (OSError, ValueError, OverflowError, TypeError):
        yield index + 1


def mapped_file(image: TiffImageFile) -> IO[bytes] | None:
    """The file of a loaded image that Pillow has scrambled, unless the image was edited since."""
    return io.BytesIO(image.map) if _is_scrambled(image) and image.map and image.readonly else None


def check_loaded(image: TiffImageFile, name: str) -> None:
    """Refuses an image whose pixels were read without `open_page`, and are wrong for that."""
    tags = image.tag_v2
    if _is_raw(tags):
        raise _camera_raw(name)
    _check_layout(tags, name)
    if not image.tell() and _is_preview(tags) and (image.is_animated or Tag.SubIFDs in tags):
        raise RequestError(f"{name} is only the preview in a TIFF or camera raw file. Give the file's path or bytes.")
    if image.use_load_libtiff:
        misread = tags.prefix == b"MM" and image.mode in ("I", "F")
    elif image.mode == "YCbCr":
        misread = tags.get(Tag.YCbCrSubSampling) != (1, 1)
    else:
        misread = _needs_libtiff(tags) or _is_scrambled(image)
    if misread:
        raise RequestError(f"{name} is a TIFF that Pillow has misread in loading it. Give the file's path or bytes.")


def decode(image: TiffImageFile, name: str) -> Image.Image:
    """Applies the depth, sign, polarity and palette that Pillow leaves to the caller."""
    tags = image.tag_v2
    try:
        image.load()
    except OSError:
        # Whether these can be read depends on Pillow's release and build.
        if tags.get(Tag.Compression) in (_ZSTD, _WEBP) or (_is_planar(tags) and _all(tags, Tag.ExtraSamples) == (0,)):
            raise _unsupported(tags, name) from None
        raise
    bits, number = _first(tags, Tag.BitsPerSample, 1), _first(tags, Tag.SampleFormat, _UNSIGNED)
    if image.mode in ("P", "PA") and max(tags[Tag.ColorMap]) < 256 and not any(image.getpalette() or ()):
        picture = image.copy()  # The palette should have 16 bits, but some programs write 8.
        picture.putpalette(np.reshape(tags[Tag.ColorMap], (3, -1)).T.ravel().tolist())
        return picture
    if not image.mode.startswith(("I", "F")) and (image.mode, number) != ("L", _SIGNED):
        return image
    values = np.asarray(image)
    if (image.mode, number) in (("L", _SIGNED), ("I", _UNSIGNED)):  # Pillow has only the other sign at these depths.
        values = values.view(np.int8 if image.mode == "L" else np.uint32)
    grey = to_8_bits(values, name, white=4095 if bits == 12 else None)
    return Image.fromarray(255 - grey if tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO else grey)


def _header(file: IO[bytes]) -> bytes:
    file.seek(0)
    header = file.read(8)
    return header + file.read(8) if header.startswith(b"II+") else header  # BigTIFF's is longer.


def _directory(file: IO[bytes], header: bytes, offset: int) -> Directory:
    tags = Directory(header)
    file.seek(offset)
    tags.load(file)
    return tags


def _pages(file: IO[bytes], header: bytes) -> Iterator[Directory]:
    offset, seen = Directory(header).next, set[int]()
    while offset and offset not in seen:  # The links of a damaged file may form a loop.
        seen.add(offset)
        tags = _directory(file, header, offset)
        yield tags
        offset = tags.next


def _main_page(file: IO[bytes], header: bytes, name: str) -> tuple[int, Directory]:
    first = next(_pages(file, header), Directory())
    nested = [_directory(file, header, offset) for offset in _all(first, Tag.SubIFDs)[:_MOST_PREVIEWS]]
    pages = list(islice(_pages(file, header), _MOST_PREVIEWS)) if _is_preview(first) else [first]
    if any(map(_is_raw, pages + nested)):
        raise _camera_raw(name)
    if Tag.ImageWidth not in first:
        raise UnidentifiedImageError
    if _is_preview(first):
        for index, tags in enumerate(pages + nested):
            if not _is_preview(tags) and _pixel_count(tags) > _pixel_count(first):
                if index >= len(pages):
                    raise RequestError(
                        f"{name} has only a preview as its page, as camera raw files do. Export it as PNG."
                    )
                return index, tags
    return 0, first


def _pixel_count(tags: Directory) -> int:
    return tags.get(Tag.ImageWidth, 0) * tags.get(Tag.ImageLength, 0)


def _is_preview(tags: Directory) -> bool:
    return bool(tags.get(Tag.NewSubfileType, 0) & 1) or tags.get(Tag.SubfileType) == 2


def _is_raw(tags: Directory) -> bool:
    return Tag.DNGVersion in tags or tags.get(Tag.PhotometricInterpretation) in _SENSOR_DATA


def _is_planar(tags: Directory) -> bool:
    return tags.get(Tag.PlanarConfiguration) == 2


def _lacks_alpha_tag(tags: Directory) -> bool:
    samples = tags.get(Tag.SamplesPerPixel)
    return (tags.get(Tag.PhotometricInterpretation), samples) == (_RGB, 4) and Tag.ExtraSamples not in tags


def _needs_libtiff(tags: Directory) -> bool:
    """Pillow reads uncompressed data itself, but takes every plane for plain samples, and knows no subsampling."""
    colours, bits = tags.get(Tag.PhotometricInterpretation), _first(tags, Tag.BitsPerSample, 1)
    if colours == _YCBCR and tags.get(Tag.SamplesPerPixel) == 3:
        return True
    if not _is_planar(tags):
        return False
    is_plain = bits == 8 or (colours == _GREY and (bits == 1 or (bits == 32 and tags.prefix == b"II")))
    return (
        not is_plain
        or colours not in (_GREY, _RGB, _PALETTE, _INKS)
        or tags.get(Tag.FillOrder) == 2
        or _all(tags, Tag.ExtraSamples) not in ((), (2,))
        or (_lacks_alpha_tag(tags) and Tag.TileWidth in tags)
    )


def _check_layout(tags: Directory, name: str) -> None:
    """Refuses what Pillow would open and misread, with libtiff too."""
    colours, extra = tags.get(Tag.PhotometricInterpretation), _all(tags, Tag.ExtraSamples)
    uses_libtiff = tags.get(Tag.Compression, _UNCOMPRESSED) != _UNCOMPRESSED or _needs_libtiff(tags)
    has_odd_alpha = (any(extra) and (colours != _RGB or len(extra) > 1)) or (_lacks_alpha_tag(tags) and uses_libtiff)
    has_other_inks = colours == _INKS and tags.get(Tag.InkSet) == 2
    if has_other_inks or (
        _is_planar(tags) and (has_odd_alpha or colours == _LAB or (colours in (_PALETTE, _YCBCR) and extra))
    ):
        raise _unsupported(tags, name)


def _is_scrambled(image: TiffImageFile) -> bool:
    """Pillow maps a file that is stored on its side into memory with its width and height swapped."""
    tags, mapped = image.tag_v2, getattr(image, "map", None)
    if not mapped or (tags[Tag.ImageWidth] - tags[Tag.ImageLength]) * (image.width - image.height) <= 0:
        return False
    stored = _directory(mapped, _header(mapped), tags.offset)  # Loading takes the orientation out of `tag_v2`.
    return stored.get(Tag.Orientation) in (5, 6, 7, 8)


def _all(tags: Directory, tag: int) -> tuple[Any, ...]:
    value = tags.get(tag, ())
    return value if isinstance(value, tuple) else (value,)


def _first(tags: Directory, tag: int, default: int) -> int:
    return (*_all(tags, tag), default)[0]


def _camera_raw(name: str) -> RequestError:
    return RequestError(f"{name} is a camera raw file, which is not supported. Export it as JPEG or PNG.")


def _unsupported(tags: Directory, name: str) -> RequestError:
    colours = tags.get(Tag.PhotometricInterpretation, _WHITE_IS_ZERO)
    number = {_SIGNED: " signed", _FLOAT: " float"}.get(_first(tags, Tag.SampleFormat, _UNSIGNED), "")
    layout = [
        _COLOURS.get(colours, f"colour space {colours}"),
        f"{tags.get(Tag.SamplesPerPixel, 1)} x {_first(tags, Tag.BitsPerSample, 1)}-bit{number} samples"
        + (" in separate planes" if _is_planar(tags) else ""),
        "big-endian" if tags.prefix == b"MM" else "little-endian",
        f"compression {tags.get(Tag.Compression, _UNCOMPRESSED)}",
    ]
    return RequestError(f"{name} is a kind of TIFF that is not supported ({', '.join(layout)}). Save it as PNG.")
