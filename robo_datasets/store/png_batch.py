"""A fast path: inflates many unfiltered PNGs in one library call.

A small frame inflates in less time than threads take to hand over the GIL, so frame-by-frame decoding gains nothing
from a second core. A PNG's pixel data is a zlib stream, and so is a strip of a deflated TIFF: with a TIFF directory
that points at the streams, libtiff inflates them all while the GIL is released once.
"""

import struct
import threading
import zlib
from collections.abc import Sequence

import imagecodecs
import numpy as np

from robo_datasets.store import png

_CALL_BYTES = 2 << 20  # Pixels inflated in one call.
_UNWRITTEN = 0xA7  # Any value that few pictures end with.
_threads = threading.local()


def decode_into(frames: Sequence[bytes], out: np.ndarray, rows: np.ndarray) -> list[int]:
    """Decodes into `out[rows]` the frames laid out as `png.encode` does it unfiltered. Returns the others' numbers."""
    height, width, channels = out.shape[1:]
    if out.dtype != np.uint8 or channels not in png.COLOUR_TYPES:
        return list(range(len(frames)))
    head = png.head(height, width, channels)
    streams = [png.only_stream(frame, head) for frame in frames]
    usable = np.flatnonzero([stream is not None for stream in streams])
    done = np.zeros(len(frames), bool)
    scratch = _scratch(height, 1 + width * channels)
    count = len(scratch)
    for start in range(0, len(usable), count):
        chosen = usable[start : start + count]
        inflated = scratch[: len(chosen)]
        if not _inflate([streams[number] or b"" for number in chosen.tolist()], inflated):
            break
        # libtiff gives up on a stream that is too long without a word, and may leave the strip's end unwritten.
        good = ~inflated[:, :, 0].any(axis=1) & (inflated[:, -1, -1] != _UNWRITTEN)
        if not good.all():
            chosen, inflated = chosen[good], inflated[good]
        out[rows[chosen]] = inflated[:, :, 1:].reshape(-1, height, width, channels)
        done[chosen] = True
    return np.flatnonzero(~done).tolist()


def _scratch(height: int, row_bytes: int) -> np.ndarray:
    """Returns room for the frames of one call. A thread keeps its own, since fresh pages cost a fifth of the time."""
    if height * row_bytes > _CALL_BYTES:
        return np.empty((1, height, row_bytes), np.uint8)
    if not hasattr(_threads, "scratch"):
        _threads.scratch = np.empty(_CALL_BYTES, np.uint8)
    return np.ndarray((_CALL_BYTES // (height * row_bytes), height, row_bytes), np.uint8, _threads.scratch)


def _inflate(streams: Sequence[bytes], out: np.ndarray) -> bool:
    """Fills [streams, height, row bytes], unless a stream is broken or the first one starts with a row filter."""
    count, height, row_bytes = out.shape
    sizes = np.array([len(stream) for stream in streams], "<u4")
    starts = (8 + 8 * count + np.cumsum(sizes) - sizes).astype("<u4")
    tags = [
        (256, 1, row_bytes),  # Width.
        (257, 1, height * count),
        (258, 1, 8),  # Bits a sample.
        (259, 1, 8),  # Deflate.
        (262, 1, 1),  # Grey.
        (273, count, 8 if count > 1 else starts[0]),  # A list lies elsewhere in the file, a single value in its tag.
        (278, 1, height),  # Rows a strip.
        (279, count, 8 + 4 * count if count > 1 else sizes[0]),
    ]
    header = struct.pack("<2sHI", b"II", 42, starts[-1] + sizes[-1])
    directory = [struct.pack("<H", len(tags)), *(struct.pack("<HHII", tag, 4, *rest) for tag, *rest in tags), bytes(4)]
    out[:, -1, -1] = _UNWRITTEN
    try:
        if zlib.decompressobj().decompress(streams[0][:1024], 1) != b"\0":
            return False
        file = b"".join([header, starts.tobytes(), sizes.tobytes(), *streams, *directory])
        imagecodecs.tiff_decode(file, out=out.reshape(-1, row_bytes))
    except (zlib.error, RuntimeError):
        return False
    return True
