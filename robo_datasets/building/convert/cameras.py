"""A camera's frames on their way to storage, one at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from robo_datasets import limits
from robo_datasets.building.convert.notes import Remarks
from robo_datasets.building.options import BuildOptions
from robo_datasets.errors import Error
from robo_datasets.sources.episode import Column, Runs
from robo_datasets.store.codecs import images, png, png_stream
from robo_datasets.store.fields import Encoding, Field
from robo_datasets.store.wire import Malformed

_PNG_UP_TO_PIXELS = 128 * 128  # For frames that were lossy already. Above this, PNG takes four times the room.
_BLACK_UP_TO = 3  # Codecs leave a little noise in black.


class Camera:
    """Reads the first frame to learn the field, then converts and encodes the frames as they come."""

    def __init__(self, name: str, column: Column, options: BuildOptions, remarks: Remarks) -> None:
        self._name, self._column, self._remarks = name, column, remarks
        self.length = len(column.values) if isinstance(column.values, Sized) else None
        if len(claimed := getattr(column.values, "shape", ())) >= 3:
            limits.check_frame(repr(name), claimed[1:])
        self._runs: Iterator[np.ndarray] | None = None
        if isinstance(column.values, Runs):  # The runs and the frames are one stream, to be read either way.
            self._runs, run = peek(column.values.arrays)
            self._source, first = iter(Runs(self._runs)), None if run is None else run[0]
        else:
            self._source, first = peek(column.values)
        if first is None:
            raise Error(f"{name!r} has no frames. Remove the episode, or leave the camera out with --fields.")
        self._taken, self._is_black = 0, True
        self._first = self._pixels(first, 0)
        self._copied_format = images.format_of(bytes(first)) if column.kind == "encoded" else None
        self._size = options.resize if options.resize != self._first.shape[:2] else None
        self._swap = any(camera in (name, name.rpartition("/")[2]) for camera in options.bgr or ())
        if self._swap and self._first.shape[2] < 3:
            raise Error(f"--bgr names {name!r}, which has one channel. Name only colour cameras.")
        self._first_stored = self._transformed(self._first)
        encoding = self._choose_encoding(options.image_format)
        self.field = Field(name, self._first.dtype.name, self._first_stored.shape, encoding)
        self._keeps_bytes = self._copied_format is not None and not (self._size or self._swap)
        self._any_format = options.image_format == "auto"

    def _choose_encoding(self, asked: str) -> Encoding:
        height, width, channels = self._first_stored.shape
        if self._first.dtype != np.uint8 or channels == 4 or asked == "png":
            return "png"
        if asked == "jpeg" or (self._copied_format == "jpeg" and not (self._size or self._swap)):
            return "jpeg"
        was_lossy = self._column.kind == "video" or self._copied_format == "jpeg"
        return "jpeg" if was_lossy and height * width > _PNG_UP_TO_PIXELS else "png"

    def frames(self) -> Iterator[tuple[np.ndarray, bytes | None]]:
        """Yields the pixels to store, and the source's own bytes for them where those can be copied."""
        for step, item in enumerate(self._source):
            self._taken += 1
            frame = self._pixels(item, step) if step else self._first
            if (frame.shape, frame.dtype) != (self._first.shape, self._first.dtype):
                raise Error(
                    f"frame {step} of {self._name!r} is {frame.dtype} {list(frame.shape)} but its first is "
                    f"{self._first.dtype} {list(self._first.shape)}. Record each camera at one size."
                )
            self._look_for_light(frame)
            copy = bytes(item) if self._keeps_bytes else None
            if copy and not (self._any_format or images.format_of(copy) == self.field.encoding):
                copy = None
            yield self._transformed(frame) if step else self._first_stored, copy
        self._report_black()

    def encoded(self) -> Iterator[bytes]:
        is_plain = self.field.encoding == "png" and self._first.dtype == np.uint8 and not (self._size or self._swap)
        if self._runs and is_plain and not png.wants_filter(self._first):
            return itertools.chain.from_iterable(map(png_stream.encode_run, self._checked(self._runs)))
        return self._encoded_frames()

    def _checked(self, runs: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """As `frames`, a run at a time, for frames that are stored as they are."""
        self._report_encoding(copied=False)
        for run in runs:
            if run.dtype != np.uint8:
                run = np.stack([self._pixels(frame, step) for step, frame in enumerate(run, self._taken)])
            self._taken += len(run)
            self._look_for_light(run)
            yield run
        self._report_black()

    def _look_for_light(self, pixels: np.ndarray) -> None:
        self._is_black = self._is_black and bool(pixels.max() <= (_BLACK_UP_TO if pixels.shape[-1] > 1 else 0))

    def _report_black(self) -> None:
        if self._is_black:
            self._remarks.add("warning", self._name, "black throughout; its pixels are kept")

    def _encoded_frames(self) -> Iterator[bytes]:
        for copied, run in itertools.groupby(self.frames(), key=lambda pair: pair[1] is not None):
            self._report_encoding(copied=copied)
            if copied:
                yield from (copy for _, copy in run if copy)
            else:
                yield from self._encode(frame for frame, _ in run)

    def _encode(self, frames: Iterator[np.ndarray]) -> Iterator[bytes]:
        if self.field.encoding == "jpeg":
            return map(images.encode_jpeg, frames)
        if self._first.dtype != np.uint8:
            return map(images.encode_png, frames)
        frames, first = peek(frames)
        if png.wants_filter(first):
            return (png.encode(frame, filtered=True) for frame in frames)
        return png_stream.encode(frames, first.shape)

    def count(self) -> int:
        """Counts all the frames by reading the rest, for an error message."""
        return self._taken + sum(1 for _ in itertools.islice(self._source, limits.EPISODE_STEPS))

    def _report_encoding(self, *, copied: bool) -> None:
        origin = {"video": "video frames", "encoded": "decoded images"}.get(self._column.kind, "raw pixels")
        if copied:
            self._remarks.add("conversion", self._name, "encoded images copied byte for byte")
        elif self.field.encoding == "jpeg":
            self._remarks.lossy_cameras.add(self._name)
            self._remarks.add("lossy", self._name, f"{origin} stored as JPEG, quality {images.JPEG_QUALITY}")
        else:
            self._remarks.add("conversion", self._name, f"{origin} stored as PNG")
        if self._swap:
            self._remarks.add("conversion", self._name, "red and blue swapped (--bgr)")
        if self._size:
            change = "resized from {}x{} to {}x{}".format(*self._first.shape[:2], *self._size)
            self._remarks.add("lossy", self._name, change)

    def _transformed(self, frame: np.ndarray) -> np.ndarray:
        if self._swap:
            frame = frame[..., [2, 1, 0, 3][: frame.shape[2]]]
        return images.resize(frame, self._size) if self._size else frame

    def _pixels(self, item: Any, step: int) -> np.ndarray:
        """Returns a frame as uint8, uint16 or float32 [H, W, C]."""
        what = f"frame {step} of {self._name!r}"
        if self._column.kind == "encoded":
            try:
                frame = images.decode(bytes(item))
            except Malformed as error:
                raise Error(f"{what}: {error}. Record the episode again, or leave the camera out.") from error
            if frame.shape[2] == 4 and images.format_of(bytes(item)) == "jpeg":
                raise Error(f"{what} is a CMYK JPEG. Convert the frames to RGB.")
            frame = frame.view("<f4") if self._column.frame_dtype == "float32" else frame
        else:
            frame = np.asarray(item)
            frame = frame[..., None] if frame.ndim == 2 else frame
        if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or not frame.size:
            raise Error(f"{what} has shape {list(frame.shape)}. Give [height, width, 1, 3 or 4 channels].")
        if frame.dtype.kind == "u" and frame.dtype.itemsize == 2:
            return frame.astype(np.uint16, copy=False)
        if frame.dtype == np.uint8 or self._column.kind == "encoded":
            return frame
        with np.errstate(invalid="ignore"):
            pixels = frame.astype(np.uint8)
        if not (pixels == frame).all():
            raise Error(
                f"{what} holds {frame[pixels != frame][0]}, which is out of range: pixels are whole numbers from 0 to "
                f"255 (this frame spans {frame.min()} to {frame.max()}). Scale the frames, or store depth as uint16."
            )
        if not step:
            self._remarks.add("conversion", self._name, f"{frame.dtype.name} pixels stored as uint8, unchanged")
        return pixels


def peek(values: Iterable[Any]) -> tuple[Iterator[Any], Any]:
    """Returns an iterator over all the values, and the first of them or None."""
    iterator = iter(values)
    head = list(itertools.islice(iterator, 1))
    return itertools.chain(head, iterator), head[0] if head else None
