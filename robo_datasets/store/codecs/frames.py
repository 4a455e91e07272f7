"""Decodes a camera's frames by the quickest path that each one allows."""

import numpy as np

from robo_datasets.store.codecs import images, jpeg, png_batch
from robo_datasets.store.codecs.packed import Packed
from robo_datasets.store.fields import Field


def decode_into(field: Field, frames: Packed, out: np.ndarray, rows: np.ndarray) -> None:
    """Decodes the frames into `out[rows]`, resizing them if `out` has another height or width than the field.

    Other threads may be reading those rows, and must see no value there but the final one.
    """
    resized = out.shape[1:] != field.shape
    colour = field.dtype == "uint8" and field.shape[2] == 3
    batched = field.encoding == "png" and not resized
    for number in png_batch.decode_into(frames, out, rows) if batched else range(len(frames)):
        data, target = frames[number], out[rows[number]]
        if not resized:
            if not (colour and jpeg.decode_into(data, target)):
                images.decode_into(data, target)
        elif not (colour and jpeg.shrink_into(data, field.shape[:2], target)):
            whole = np.empty(field.shape, field.dtype)
            images.decode_into(data, whole)
            target[...] = images.resize(whole, target.shape[:2])
