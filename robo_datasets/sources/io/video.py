"""Reads a video's frames by position, decoding each once when they are asked for in order."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, BinaryIO

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from robo_datasets import limits
from robo_datasets.errors import Error


class Video:
    """One open MP4 or Matroska file, for one thread. It closes `file` when it is dropped.

    Opening reads the packets without decoding them. That gives the true count and order of the frames, whatever
    the header claims, and each decoded frame is then checked against its place in that order.

    Attributes:
      times: Seconds from the first frame to each frame, and last to the end of the final one.
      is_cut_short: Whether the header promises more than the file holds.
      bits: Bits in one sample of the first channel.
      is_gray: Whether that is the only channel.
    """

    def __init__(self, file: BinaryIO, *, where: str) -> None:
        weakref.finalize(self, file.close)
        self.where = where
        try:
            # Other formats, such as playlists, would make FFmpeg open further files or URLs.
            options = {"format_whitelist": "mov,matroska", "max_pixels": str(limits.FRAME_PIXELS), "threads": "1"}
            self._container = av.open(file, "r", options=options, metadata_errors="replace")
            if not self._container.streams.video:
                raise self._damaged("it has no video stream")
            self._stream = self._container.streams.video[0]
            self._set_up_decoder()
            self._list_frames()
        except (av.FFmpegError, OSError) as error:
            raise self._damaged(error.strerror or str(error)) from error
        self._reformatter = VideoReformatter()
        self._decoded: Iterator[av.VideoFrame] = iter(())
        self._next: int | None = None  # The position that `_decoded` gives next.

    def __len__(self) -> int:
        return len(self._stamps)

    def rgb(self, position: int) -> np.ndarray:
        """Returns uint8 [H, W, 3], converted by the colour matrix and range that the frame declares."""
        return self._reformatter.reformat(self._frame(position), format="rgb24", threads=1).to_ndarray()

    def levels(self, position: int) -> np.ndarray:
        """Returns the first channel of a video of over 8 bits as uint16 [H, W, 1], with no scaling."""
        frame = self._frame(position)
        plane: Any = frame.planes[0]
        samples = np.frombuffer(plane, ">u2" if frame.format.is_big_endian else "<u2")
        return samples.reshape(-1, plane.line_size // 2, 1)[: frame.height, : frame.width].astype(np.uint16)

    def _set_up_decoder(self) -> None:
        decoder = self._stream.codec_context
        if decoder is None or decoder.format is None:
            raise self._damaged("its codec is unknown or its first frame is unreadable")
        limits.check_frame(self.where, (decoder.height, decoder.width))
        self.bits = decoder.format.components[0].bits
        self.is_gray = len(decoder.format.components) == 1
        decoder.thread_count = 1  # The build has a worker on each core already.
        decoder.options = {"max_pixels": str(limits.FRAME_PIXELS)}
        # By default a decoder paints over damage with parts of other frames. That of H.264 marks such frames, and
        # would take a sound seek into an open group of pictures for damage.
        if decoder.name != "h264":
            decoder.options["err_detect"] = "explode"

    def _list_frames(self) -> None:
        stamps, keys, end, packets = [], [], 0, 0
        for packet in self._container.demux(self._stream):
            if not packet.size or packet.is_corrupt:
                continue
            if packet.pts is None:
                raise self._damaged("a frame has no time")
            packets += 1
            if packet.is_keyframe:
                keys.append((packet.pts, packet.pts if packet.dts is None else packet.dts))
            if not packet.is_discard:  # A video trimmed without re-encoding hides frames that others depend on.
                stamps.append(packet.pts)
                end = max(end, packet.pts + (packet.duration or 1))
        if not stamps or not keys:
            raise self._damaged("it holds no frames")
        self._stamps = np.sort(stamps)  # Packets come in decoding order, which B-frames take out of showing order.
        self._keys = np.array(sorted(keys))
        self.times = (np.append(self._stamps, end) - self._stamps[0]) * float(self._stream.time_base or 0)
        self.is_cut_short = packets < self._stream.frames

    def _frame(self, position: int) -> av.VideoFrame:
        stamp = self._stamps[position]
        key_stamp, key_decoding_stamp = self._keys[max(np.searchsorted(self._keys[:, 0], stamp, "right") - 1, 0)]
        start, self._next = self._next, None
        try:
            if start is None or start > position or self._stamps[start] < key_stamp:
                self._container.seek(int(key_decoding_stamp), stream=self._stream)
                self._decoded = _decode_from(self._container.demux(self._stream), key_stamp)
                start = int(np.searchsorted(self._stamps, key_stamp))
            frame = next(itertools.islice(self._decoded, position - start, None), None)
        except av.FFmpegError as error:
            raise self._damaged(f"frame {position} does not decode: {error.strerror}") from error
        if frame is None or frame.pts != stamp:
            raise self._damaged(f"frame {position} does not decode")
        self._next = position + 1
        return frame

    def _damaged(self, cause: str) -> Error:
        return Error(f"{self.where} is not a whole, readable video ({cause}). Copy or encode it again.")


def _decode_from(packets: Iterator[Any], key_stamp: int) -> Iterator[av.VideoFrame]:
    """Decodes from one keyframe on. A seek may land before it, and frames shown before it may follow it."""
    for packet in itertools.dropwhile(lambda packet: packet.pts != key_stamp, packets):
        for frame in packet.decode():
            if frame.pts is None or frame.pts >= key_stamp:
                if frame.is_corrupt:
                    return  # The frames that follow are built on it.
                yield frame
