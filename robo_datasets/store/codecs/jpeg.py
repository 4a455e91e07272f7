"""Fast paths for colour JPEGs: decoding in place, and decoding at a reduced scale on the way to a smaller size.

Each returns False for a frame that is anything but whole and of the expected shape, leaving it to the plain decoder.
"""

import io

import imagecodecs
import numpy as np

from robo_datasets.store.codecs import images


def _is_whole(data: bytes, size: tuple[int, ...]) -> bool:
    return images.format_of(data) == "jpeg" and data.endswith(b"\xff\xd9") and images.claimed_size(data) == size


def decode_into(data: bytes, out: np.ndarray) -> bool:
    if not _is_whole(data, out.shape[:2]):
        return False
    try:
        imagecodecs.jpeg8_decode(data, out=out)
    except (RuntimeError, ValueError):
        return False
    return True


def shrink_into(data: bytes, size: tuple[int, ...], out: np.ndarray) -> bool:
    """Decodes a frame of `size` at the least of 1/8, 1/4 and 1/2 scale that still covers `out`, then resizes it."""
    from PIL import JpegImagePlugin
    from PIL.Image import Resampling

    target = out.shape[1], out.shape[0]
    if size[0] < 2 * out.shape[0] or size[1] < 2 * out.shape[1] or not _is_whole(data, size):
        return False
    try:
        picture = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        draft = picture.draft("RGB", target)
        if draft is None or picture.mode != "RGB":
            return False
        picture.decodermaxblock = len(data)  # One call to the decoder, and one release of the GIL.
        out[...] = picture.resize(target, Resampling.BILINEAR, box=draft[1])
    except (OSError, SyntaxError):
        return False
    return True
