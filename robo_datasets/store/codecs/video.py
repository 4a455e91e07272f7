"""Cameras stored as compressed video."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from robo_datasets.store import wire
from robo_datasets.store.codecs import ffmpeg, packets
from robo_datasets.store.codecs.codec import Run
from robo_datasets.store.codecs.frames import CameraCodec
from robo_datasets.store.wire import Buffer, Malformed


class Video(CameraCodec):
    """Uint8 RGB frames. A record's first step brings its own keyframe, so that each record decodes alone."""

    FORMAT_VERSION = 2

    def feature(self, doc: str | None) -> Any:
        from robo_datasets.store.codecs.video_feature import VideoFrame

        return VideoFrame(shape=self.shape, doc=doc)

    def steps_before(self, run: Run) -> int:
        try:
            return packets.parse(wire.byte_strings(run.data[: run.sizes[0]])[0]).back
        except Malformed:
            return 0  # Decoding finds the same fault, where it can name the episode.

    def decode_into(self, runs: Sequence[Run], out: np.ndarray, rows: np.ndarray) -> None:
        stored = (packets.parse(item) for run in runs for item in wire.byte_strings(run.data))
        counts = (int(number >= run.start) for run in runs for number in range(run.stop))
        ffmpeg.decode_into(packets.pick(stored, counts), self.shape, out, rows.tolist())

    def check(self, data: Buffer) -> None:
        for frame in ffmpeg.decode(packets.parse_record(wire.byte_strings(data))):
            ffmpeg.of_shape(frame, self.shape)
