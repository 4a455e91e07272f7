"""Decodes the image files that TFDS cannot open, and that are therefore stored anew."""

import io
import re
from collections.abc import Collection

import numpy as np

from robo_datasets import limits
from robo_datasets.errors import Error

_PGM_HEADER = re.compile(rb"P[25](?:(?:\s|#[^\n]*\n)+(\d+)\b){3}")  # The width, the height and the greatest level.


def pixels(data: bytes, *, kept_modes: Collection[str] = ()) -> np.ndarray:
    """Returns [H, W, C]: grey and depth in their own levels, and else RGB, unless Pillow's mode is in `kept_modes`."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=("BMP", "TIFF", "WEBP", "PPM")) as image:
            limits.check_frame("an image", image.size)
            is_kept = image.mode in ("L", "F", *kept_modes) or image.mode.startswith("I")
            found = np.atleast_3d(np.asarray(image if is_kept else image.convert("RGB")))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        if isinstance(error, Error):
            raise
        raise Error(f"it is no whole JPEG, PNG, BMP, TIFF, WebP or PPM image (it starts with {data[:8]!r})") from error
    if image.mode == "I" and image.format == "PPM":  # Pillow stretches the levels, so that the greatest is 65535.
        greatest = int(header[1]) if (header := _PGM_HEADER.match(data)) else 65535
        return np.asarray(np.rint(found * (greatest / 65535)), np.uint16)
    return found
