"""A fast PNG writer for 8-bit frames: one filter for every row, and the quickest deflate for that kind of picture.

The result is ordinary PNG. libpng spends up to three times as long on the same frame.
"""

import functools
import struct
import zlib

import imagecodecs
import numpy as np

from robo_datasets.store.codecs.packed import Packed

SIGNATURE = b"\x89PNG\r\n\x1a\n"
COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
# zlib-ng takes half the time at 1, but writes 40% more. ISA-L is as quick and writes only 6% more, but it hashes a
# memory address, so its bytes need not repeat.
LEVEL = 2
_UP = 2
_OPENING = np.dtype([("head", "V33"), ("size", ">u4"), ("kind", "S4")])


def _chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(content, zlib.crc32(kind)))


_END = _chunk(b"IEND", b"")


@functools.lru_cache
def head(height: int, width: int, channels: int) -> bytes:
    """Returns all that precedes the pixel data's chunk."""
    return SIGNATURE + _chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, COLOUR_TYPES[channels], 0, 0, 0))


def only_streams(files: Packed, height: int, width: int, channels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Finds the PNGs that are just a head of this size, one chunk of pixel data and the end.

    Returns their numbers, and the start and size of their zlib streams. The chunk's CRC is not checked: the stream
    carries a checksum of the pixels themselves.
    """
    starts, sizes = files.starts + _OPENING.itemsize, files.stops - files.starts - (_OPENING.itemsize + 4 + len(_END))
    opening = files.peek(files.starts, np.dtype((np.void, _OPENING.itemsize))).view(_OPENING)
    closing = files.peek(files.stops - len(_END), np.dtype((np.void, len(_END))))
    [numbers] = np.nonzero(
        (opening["head"] == np.void(head(height, width, channels)))
        & (opening["size"] == sizes)
        & (opening["kind"] == b"IDAT")
        & (closing == np.void(_END))
    )
    return numbers, starts[numbers], sizes[numbers]


def encode(frame: np.ndarray, *, filtered: bool) -> bytes:
    """Encodes uint8 [H, W, 1|3|4]. Camera frames shrink when `filtered`; rendered ones grow."""
    height, width, channels = frame.shape
    pixels = frame.reshape(height, -1)
    rows = np.empty((height, 1 + width * channels), np.uint8)
    if not filtered:
        rows[:, 0], rows[:, 1:] = 0, pixels
        return wrap(bytes(imagecodecs.zlibng_encode(rows.data, level=LEVEL)), frame.shape)
    rows[:, 0], rows[0, 1:] = _UP, pixels[0]
    np.subtract(pixels[1:], pixels[:-1], out=rows[1:, 1:])
    return wrap(bytes(imagecodecs.deflate_encode(rows.data, level=LEVEL)), frame.shape)


def wrap(stream: bytes, shape: tuple[int, ...]) -> bytes:
    """Returns the file that holds a frame's zlib stream."""
    return head(*shape) + _chunk(b"IDAT", stream) + _END


def wants_filter(frame: np.ndarray) -> bool:
    """Tells whether filtering saves enough on a frame like this one to pay for its slower decoding."""
    return len(encode(frame, filtered=True)) < 0.85 * len(encode(frame, filtered=False))
