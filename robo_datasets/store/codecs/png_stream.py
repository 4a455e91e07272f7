"""A fast path for writing many small PNGs: the same bytes as `png.encode`, made a run of frames at a time.

A small frame deflates in about the time that one thread takes to wake another. So threads that go frame by frame
spend much of theirs trading the interpreter's lock, and here each stage is done for the whole run at once.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import imagecodecs
import numpy as np

from robo_datasets.store.codecs import png

_RUN_BYTES = 4 << 20
_RUN_FRAMES = 64  # A build can stop only between runs, and a source may be slow.


def encode(frames: Iterator[np.ndarray], shape: tuple[int, ...]) -> Iterator[bytes]:
    """Encodes uint8 frames of one shape, unfiltered. Each is copied as it comes, so the source may reuse its memory."""
    line = np.dtype((np.void, math.prod(shape[1:])))
    count = 1  # Planning takes only the first frame.
    # NumPy would hand over the lock for this copy, which costs more than copying a small frame.
    rows = (b"\0".join([b"", *np.frombuffer(np.ascontiguousarray(frame).data, line).tolist()]) for frame in frames)
    while run := list(itertools.islice(rows, count)):
        yield from _files(run, shape)
        count = _most_frames(shape)


def encode_run(frames: np.ndarray) -> Iterator[bytes]:
    """As `encode`, for frames that lie in one array, [frames, H, W, C]."""
    height, width, channels = shape = frames.shape[1:]
    for start in range(0, len(frames), most := _most_frames(shape)):
        run = frames[start : start + most]
        rows = np.zeros((len(run), height, 1 + width * channels), np.uint8)
        rows[..., 1:] = run.reshape(len(run), height, -1)
        yield from _files(rows.reshape(len(run), -1), shape)


def _most_frames(shape: tuple[int, ...]) -> int:
    return min(_RUN_FRAMES, max(1, _RUN_BYTES // math.prod(shape)))


def _files(rows: Iterable[Any], shape: tuple[int, ...]) -> list[bytes]:
    streams = [imagecodecs.zlibng_encode(each, level=png.LEVEL) for each in rows]
    return [png.wrap(bytes(stream), shape) for stream in streams]
