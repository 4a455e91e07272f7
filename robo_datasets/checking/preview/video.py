"""Encodes a stream of RGB pictures as MP4 or GIF, holding one at a time."""

from collections.abc import Iterable
from fractions import Fraction
from typing import BinaryIO

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

GIF_MAX_HZ = 50  # Browsers slow a GIF with shorter frames down to 10 Hz.

_BT709, _SRGB = 1, 13  # H.273's codes for primaries and for the transfer curve.


def write_mp4(
    stream: BinaryIO, pictures: Iterable[np.ndarray], *, rate_hz: float, bits_per_s: int | None = None
) -> None:
    """Writes H.264 as browsers play it. That needs even sides, so an odd one gets its edge repeated."""
    rate = Fraction(rate_hz).limit_denominator(max(1001, round(100 / rate_hz)))
    options = {"crf": "18", "preset": "veryfast", "g": "30"}
    if bits_per_s:
        options |= {"crf": "24", "maxrate": str(bits_per_s), "bufsize": str(2 * bits_per_s)}
    with av.open(stream, "w", format="mp4") as container:
        video = container.add_stream("libx264", rate=rate, options=options)
        codec = video.codec_context
        # A player guesses the colours of an untagged video from its size. BT.601 also suits those that ignore tags.
        codec.colorspace, codec.color_range = Colorspace.ITU601, ColorRange.MPEG
        codec.color_primaries, codec.color_trc, codec.pix_fmt = _BT709, _SRGB, "yuv420p"
        for number, picture in enumerate(pictures):
            even = np.pad(picture, [(0, picture.shape[0] % 2), (0, picture.shape[1] % 2), (0, 0)], mode="edge")
            if number == 0:
                video.height, video.width = even.shape[:2]
            frame = av.VideoFrame.from_ndarray(even, format="rgb24").reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU601, dst_color_range=ColorRange.MPEG
            )
            frame.pts, frame.time_base = number, 1 / rate
            container.mux(video.encode(frame))
        container.mux(video.encode())


def write_gif(stream: BinaryIO, pictures: Iterable[np.ndarray], *, rate_hz: float) -> None:
    """Writes a looping GIF. It counts in hundredths of a second, so each frame's start is rounded, not its length."""
    with av.open(stream, "w", format="gif", options={"final_delay": str(round(100 / rate_hz))}) as container:
        video = container.add_stream("gif", rate=100, options={"global_palette": "0"})
        video.pix_fmt = "pal8"
        for number, picture in enumerate(pictures):
            if number == 0:
                video.height, video.width = picture.shape[:2]
            indexed = Image.fromarray(picture).quantize(method=Image.Quantize.FASTOCTREE)
            colours = np.reshape(indexed.getpalette() or [], (-1, 3))
            palette = np.full((256, 4), 255, np.uint8)  # Alpha, red, green, blue.
            palette[: len(colours), 1:] = colours
            frame = av.VideoFrame.from_ndarray((np.asarray(indexed), palette), format="pal8")  # type: ignore[arg-type]
            frame.pts, frame.time_base = round(number * 100 / rate_hz), Fraction(1, 100)
            container.mux(video.encode(frame))
        container.mux(video.encode())
