"""Writes one camera's episodes as MP4 files."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from robo_datasets.store import roles
from robo_datasets.store.dataset import Dataset
from robo_datasets.store.fields import Field

_SMALL_PIXELS = 128 * 128  # Such a frame has no detail to spare, and is cheap to keep whole.
# One quantiser for every frame. With x264's own choice, a slow scene's frame can come out nearer its neighbour.
_LOSSY = {"qp": "16", "x264-params": "ipratio=1:psy=0"}
_KEYFRAME_INTERVAL = 2  # LeRobot's own: it decodes from the last keyframe for every sample.


def is_exact(camera: Field) -> bool:
    """Tells a camera whose pixels the MP4 keeps exactly."""
    return camera.encoding != "jpeg" or camera.shape[0] * camera.shape[1] <= _SMALL_PIXELS


class VideoFile:
    """An MP4 that holds whole episodes, with frame n at exactly n / rate seconds."""

    def __init__(self, file: Path, camera: Field, rate: Fraction) -> None:
        self._camera, self._rate = camera, rate
        self.frames = self.bytes = 0
        self._container = av.open(str(file), "w", format="mp4")
        self.is_exact = is_exact(camera)
        options = {"preset": "veryfast", "bf": "0", "g": str(_KEYFRAME_INTERVAL)}
        options |= {"qp": "0"} if self.is_exact else _LOSSY
        self._stream: Any = self._container.add_stream(
            "libx264rgb" if self.is_exact else "libx264", rate=rate, options=options
        )
        height, width = self._stream.height, self._stream.width = camera.shape[:2]
        self._stream.pix_fmt = "rgb24" if self.is_exact else "yuv444p" if height % 2 or width % 2 else "yuv420p"
        if not self.is_exact:
            codec = self._stream.codec_context
            codec.colorspace, codec.color_range = Colorspace.ITU601, ColorRange.MPEG

    def add(self, dataset: Dataset, episode: int) -> None:
        for step, picture in enumerate(self._pictures(dataset, episode)):
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame.pts, frame.time_base = self.frames, 1 / self._rate
            if step == 0:
                frame.pict_type = av.video.frame.PictureType.I
            self._mux(frame)
            self.frames += 1

    def close(self) -> None:
        with self._container:
            self._mux(None)

    def _pictures(self, dataset: Dataset, episode: int) -> Iterator[np.ndarray]:
        for start, stop in roles.pieces(dataset, episode, self._camera):
            for frame in dataset.read(episode, self._camera.name, start, stop):
                yield np.ascontiguousarray(np.broadcast_to(np.atleast_3d(frame), (*frame.shape[:2], 3)))

    def _mux(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = 1
            self.bytes += packet.size
            self._container.mux(packet)


def describe(file: Path, rate_hz: float) -> dict[str, Any]:
    """Returns a camera's `info` in info.json."""
    with av.open(str(file)) as container:
        codec = container.streams.video[0].codec_context
        found = {"height": codec.height, "width": codec.width, "codec": codec.codec.canonical_name}
        found |= {"fps": rate_hz, "channels": 3}
        if codec.pix_fmt != "gbrp":  # LeRobot's editing tools encode in the format named here, and lack this one.
            found["pix_fmt"] = codec.pix_fmt
    return {f"video.{name}": value for name, value in found.items()} | {"has_audio": False, "is_depth_map": False}
