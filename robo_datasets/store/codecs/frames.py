"""Cameras whose every step is a PNG or JPEG file, decoded by the quickest path that each one allows."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from robo_datasets.store.codecs import images, jpeg, png
from robo_datasets.store.codecs.codec import Codec, Run
from robo_datasets.store.wire import Packed


class CameraCodec(Codec):
    """A codec of frames. Its `decode_into` resizes them if `out` has another height or width than the field."""

    IS_CAMERA = True

    def decode_runs(self, runs: Sequence[Run]) -> np.ndarray:
        out = np.empty((sum(run.stop - run.start for run in runs), *self.shape), self.dtype)
        self.decode_into(runs, out, np.arange(len(out)))
        return out


class ImageFiles(CameraCodec):
    """A source's own files are copied, so a field of either format may hold some files of the other."""

    FORMAT: ClassVar[images.ImageFormat]

    def feature(self, doc: str | None) -> Any:
        import tensorflow_datasets as tfds

        return tfds.features.Image(shape=self.shape, dtype=self.dtype.type, encoding_format=self.FORMAT, doc=doc)

    def decode_step(self, item: bytes) -> np.ndarray:
        frame = np.empty(self.shape, self.dtype)
        images.decode_into(item, frame)
        return frame

    def decode_into(self, runs: Sequence[Run], out: np.ndarray, rows: np.ndarray) -> None:
        data, sizes = b"".join([run.data for run in runs]), [size for run in runs for size in run.sizes]
        decode_into(self, Packed.of_blocks(data, sizes), out, rows)


class Png(ImageFiles):
    FORMAT = "png"


class Jpeg(ImageFiles):
    FORMAT = "jpeg"


def decode_into(codec: ImageFiles, files: Packed, out: np.ndarray, rows: np.ndarray) -> None:
    resized = out.shape[1:] != codec.shape
    colour = codec.dtype == np.uint8 and codec.shape[2] == 3
    for number in png.decode_into(files, out, rows) if codec.FORMAT == "png" and not resized else range(len(files)):
        data, target = files[number], out[rows[number]]
        if not resized:
            if not (colour and jpeg.decode_into(data, target)):
                images.decode_into(data, target)
        elif not (colour and jpeg.shrink_into(data, codec.shape[:2], target)):
            target[...] = images.resize(codec.decode_step(data), target.shape[:2])
