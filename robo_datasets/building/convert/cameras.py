"""A camera's frames on their way to storage, one at a time."""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from robo_datasets.building.convert.notes import Remarks
from robo_datasets.editing.frames import Frames
from robo_datasets.options import Options
from robo_datasets.store.codecs import images, png, png_stream
from robo_datasets.store.fields import Field

_PNG_UP_TO_PIXELS = 128 * 128  # For frames that were lossy already. Above this, PNG takes four times the room.
_BLACK_UP_TO = 3  # Codecs leave a little noise in black.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")  # In a JPEG's coded data, only the one at its end.


class Camera:
    """Reads the first frame to learn the field, then copies or encodes the frames as they come."""

    def __init__(self, name: str, frames: Frames, options: Options, remarks: Remarks) -> None:
        self._name, self._frames, self._remarks = name, frames, remarks
        self._kind, self._asked, self._is_black = frames.reel.kind, options.image_format, True
        self._keeps_bytes = self._kind == "encoded" and not frames.maps
        self._format = images.format_of(bytes(next(frames[:1].items()))) if self._kind == "encoded" else None
        self.field = Field(name, frames.dtype.name, frames.first.shape, self._choose_encoding())

    def _choose_encoding(self) -> str:
        _, height, width, channels = self._frames.shape
        if self._frames.dtype != np.uint8 or channels == 4 or self._asked == "png":
            return "png"
        if self._asked == "jpeg" or (self._format == "jpeg" and self._keeps_bytes):
            return "jpeg"
        was_lossy = self._kind == "video" or self._format == "jpeg"
        return "jpeg" if was_lossy and height * width > _PNG_UP_TO_PIXELS else "png"

    def frames(self) -> Iterator[np.ndarray | bytes]:
        """Yields the source's own file for each frame where that can be copied, and otherwise the pixels."""
        frames, tried = self._frames, b""
        for step, item in enumerate(frames.items()):
            copy = bytes(item) if self._keeps_bytes else None
            if copy and self._asked != "auto" and images.format_of(copy) != self.field.encoding:
                copy = None
            if copy and (copy == tried or (not self._is_black and (frames.reel.is_checked or _is_like(copy, tried)))):
                yield copy
                continue
            frame = frames.decode(item, step) if step else frames.first
            if (frame.shape, frame.dtype) != (frames.first.shape, frames.dtype):
                raise frames.uneven(step, frame)
            self._look_for_light(frame)
            tried = copy or b""
            yield copy or frame
        self._finish()

    def encoded(self) -> Iterator[bytes]:
        frames = self._frames
        is_plain = (
            self.field.encoding == "png" and frames.dtype == np.uint8 and frames.chosen is None and not frames.maps
        )
        if is_plain and (runs := frames.reel.runs()) and not png.wants_filter(frames.first):
            return itertools.chain.from_iterable(map(png_stream.encode_run, self._checked(runs)))
        return self._encoded_frames()

    def _checked(self, runs: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """As `frames`, a run at a time, for frames that are stored as they are."""
        self._report_encoding(copied=False)
        taken = 0
        for run in runs:
            if run.dtype != np.uint8:
                run = np.stack([self._frames.decode(frame, step) for step, frame in enumerate(run, taken)])
            taken += len(run)
            self._look_for_light(run)
            yield run
        self._finish()

    def _look_for_light(self, pixels: np.ndarray) -> None:
        self._is_black = self._is_black and bool(pixels.max() <= (_BLACK_UP_TO if pixels.shape[-1] > 1 else 0))

    def _finish(self) -> None:
        self._frames.reel.confirm()
        if self._is_black:
            self._remarks.add("warning", self._name, "black throughout; its pixels are kept")

    def _encoded_frames(self) -> Iterator[bytes]:
        for copied, run in itertools.groupby(self.frames(), key=lambda frame: isinstance(frame, bytes)):
            self._report_encoding(copied=copied)
            yield from run if copied else self._encode(run)  # type: ignore[misc, arg-type]  # noqa: B031

    def _encode(self, frames: Iterator[np.ndarray]) -> Iterator[bytes]:
        if self.field.encoding == "jpeg":
            return map(images.encode_jpeg, frames)
        if self._frames.dtype != np.uint8:
            return map(images.encode_png, frames)
        first = next(frames)
        frames = itertools.chain([first], frames)
        if png.wants_filter(first):
            return (png.encode(frame, filtered=True) for frame in frames)
        return png_stream.encode(frames, first.shape)

    def _report_encoding(self, *, copied: bool) -> None:
        origin = {"video": "video frames", "encoded": "decoded images"}.get(self._kind, "raw pixels")
        if copied:
            self._remarks.add("conversion", self._name, "encoded images copied byte for byte")
        elif self.field.encoding == "jpeg":
            self._remarks.lossy_cameras.add(self._name)
            self._remarks.add("lossy", self._name, f"{origin} stored as JPEG, quality {images.JPEG_QUALITY}")
        else:
            self._remarks.add("conversion", self._name, f"{origin} stored as PNG")


def _is_like(file: bytes, decoded: bytes) -> bool:
    """Tells a whole JPEG with the very header of one that decoded. A decoder finds no other fault, so none is run."""
    scan = decoded.find(b"\xff\xda") if images.format_of(decoded) == "jpeg" else -1
    end = scan + 2 + int.from_bytes(decoded[scan + 2 : scan + 4], "big")
    marker = _MARKER.search(file, end) if scan > 0 and file[:end] == decoded[:end] else None
    return marker is not None and marker[0] == b"\xff\xd9" and marker.end() == len(file)
