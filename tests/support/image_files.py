"""Writes image files from known samples, byte by byte, in layouts that Pillow cannot save."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def packed_rows(samples, bits, order=">"):
    """Each row's bytes, with the highest bit first."""
    rows = samples.reshape(len(samples), -1)
    if bits in (8, 16, 32, 64):
        kind = rows.dtype.kind if rows.dtype.itemsize * 8 == bits else "u"
        return [row.astype(f"{order}{kind}{bits // 8}").tobytes() for row in rows]
    return [np.packbits(row[:, None].astype(int) >> np.arange(bits)[::-1] & 1).tobytes() for row in rows]


def png(samples, bits, colour_type, before=(), after=()):
    """`before` and `after` are chunks around the pixels, each a type and its data."""
    header = struct.pack(">IIBB3x", samples.shape[1], samples.shape[0], bits, colour_type)
    pixels = zlib.compress(b"".join(b"\0" + row for row in packed_rows(samples, bits)))
    chunks = [(b"IHDR", header), *before, (b"IDAT", pixels), *after, (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)) for kind, data in chunks
    )


def bmp(samples, bits, palette=(), masks=()):
    """With a version 4 header. `masks` are those of red, green, blue and alpha."""
    rows = b"".join(row + bytes(-len(row) % 4) for row in packed_rows(samples[::-1], bits, "<"))
    colours = b"".join(bytes([blue, green, red, 0]) for red, green, blue in palette)
    height, width = samples.shape
    header = struct.pack("<IiiHHII8xI4x", 108, width, height, 1, bits, 3 if masks else 0, len(rows), len(palette))
    header = (header + struct.pack(f"<{len(masks)}I", *masks)).ljust(108, b"\0") + colours
    return b"BM" + struct.pack("<I4xI", 14 + len(header) + len(rows), 14 + len(header)) + header + rows


def jpeg2000(samples, bits, palette=None):
    """A lossless codestream, joined from one that Pillow writes for each component. With a palette, a JP2 file."""
    height, width, count = np.atleast_3d(samples).shape
    planes = np.atleast_3d(samples).transpose(2, 0, 1).astype(int) - 2 ** (bits - 1) + 2**15  # Coded around the middle.
    streams = [saved(plane.astype(np.uint16), "JPEG2000", no_jp2=True, num_resolutions=1) for plane in planes]
    tile = streams[0].index(b"\xff\x90\0\x0a")
    packets = b"".join(stream[tile + 14 : -2] for stream in streams)
    size = struct.pack(">H34sH", 38 + 3 * count, streams[0][6:40], count) + bytes([bits - 1, 1, 1]) * count
    stream = b"\xff\x4f\xff\x51" + size + streams[0][45 : tile + 6] + struct.pack(">I", 14 + len(packets))
    stream += b"\0\1\xff\x93" + packets + b"\xff\xd9"
    if palette is None:
        return stream
    header = _box(b"ihdr", struct.pack(">IIHBB2x", height, width, 1, bits - 1, 7)) + _box(b"colr", b"\1\0\0\0\0\0\x10")
    header += _box(b"pclr", struct.pack(">H4B", len(palette), 3, 7, 7, 7) + palette.tobytes())
    header += _box(b"cmap", b"\0\0\1\0\0\0\1\1\0\0\1\2")
    start = _box(b"jP  ", b"\r\n\x87\n") + _box(b"ftyp", b"jp2 \0\0\0\0jp2 ")
    return start + _box(b"jp2h", header) + _box(b"jp2c", stream)


def _box(kind, data):
    return struct.pack(">I", 8 + len(data)) + kind + data


def tiff(samples, bits, photometric, tags=None, **layout):
    return tiff_pages([(samples, bits, photometric, tags or {})], **layout)


def tiff_pages(pages, order="<", deflate=False, planar=False, tiled=False, nested=False, mark=b""):
    """A page is samples, bits, photometric and tags. With `nested`, the second page is a SubIFD of the first."""
    body, link = bytearray(8) + mark, 0
    for index, (samples, bits, photometric, own_tags) in reversed(list(enumerate(pages))):
        samples = np.atleast_3d(samples)
        height, width, count = samples.shape
        blocks = np.split(samples, count, axis=2) if planar else [samples]
        if tiled:
            blocks = [np.pad(block, [(0, 16 - height), (0, 16 - width), (0, 0)]) for block in blocks]
        blocks = [b"".join(packed_rows(block, bits, order)) for block in blocks]
        blocks = [zlib.compress(block) for block in blocks] if deflate else blocks
        offsets, sizes = [_append(body, block) for block in blocks], [len(block) for block in blocks]
        tags = {256: width, 257: height, 258: [bits] * count, 259: 8 if deflate else 1, 262: photometric, 277: count}
        tags |= {322: 16, 323: 16, 324: offsets, 325: sizes} if tiled else {273: offsets, 278: height, 279: sizes}
        tags |= {284: 2 if planar else 1, 339: [{"u": 1, "i": 2, "f": 3}[samples.dtype.kind]] * count}
        if nested and not index:
            tags[330], link = link, 0
        entries = [_entry(body, order, *item) for item in sorted((tags | own_tags).items())]
        link = _append(body, struct.pack(f"{order}H{12 * len(entries)}sI", len(entries), b"".join(entries), link))
    body[:8] = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, link)
    return bytes(body)


def _append(body, data):
    body += bytes(len(body) % 2) + data
    return len(body) - len(data)


def _entry(body, order, tag, value):
    if isinstance(value, str):
        kind, count, data = 2, len(value) + 1, value.encode() + b"\0"
    else:
        kind, dtype = (4, "u4") if tag in (254, 273, 279, 324, 325, 330) else (3, "u2")
        count, data = np.size(value), np.asarray(value, order + dtype).tobytes()
    field = data if len(data) <= 4 else struct.pack(f"{order}I", _append(body, data))
    return struct.pack(f"{order}HHI4s", tag, kind, count, field)
