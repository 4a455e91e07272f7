"""Turns stored frames of any kind into RGB pictures to look at."""

from collections.abc import Iterator, Sequence

import numpy as np

from robo_datasets.store import roles
from robo_datasets.store.codecs import images
from robo_datasets.store.dataset import Dataset
from robo_datasets.store.fields import Field

_RANGE_FRAMES = 5


def widths(cameras: Sequence[Field], height: int) -> list[int]:
    """Returns each camera's width when scaled to `height`."""
    return [max(1, round(camera.shape[1] * height / camera.shape[0])) for camera in cameras]


def fit(cameras: Sequence[Field], *, height: int, width: int) -> int:
    """Returns the greatest height, up to `height`, at which the cameras side by side are no wider than `width`."""
    return max(1, min(height, height * width // sum(widths(cameras, height))))


def tallest(cameras: Sequence[Field]) -> int:
    return max(camera.shape[0] for camera in cameras)


def side_by_side(dataset: Dataset, episode: int, steps: Sequence[int], height: int) -> Iterator[np.ndarray]:
    """Yields a picture of every camera at each step, uint8 [height, the sum of `widths`, 3]."""
    views = [of_camera(dataset, episode, camera, steps, height) for camera in roles.cameras(dataset)]
    return map(np.hstack, zip(*views, strict=True))


def of_camera(dataset: Dataset, episode: int, camera: Field, steps: Sequence[int], height: int) -> Iterator[np.ndarray]:
    """Yields uint8 RGB. Depth is grey on one scale for the episode, lighter with distance, and black where unknown."""
    [width] = widths([camera], height)
    scale = None if camera.dtype == "uint8" else _range(dataset, episode, camera)
    for frame in roles.frames(dataset, episode, camera, steps):
        if scale:
            frame = np.interp(np.nan_to_num(frame, nan=scale[0], posinf=scale[0]), scale, (0, 255)).astype(np.uint8)
        rgb = frame[..., :3] if frame.shape[2] >= 3 else frame[..., :1].repeat(3, axis=2)
        yield images.resize(rgb, (height, width))


def _range(dataset: Dataset, episode: int, camera: Field) -> tuple[float, float]:
    """Returns the values to show as black and white, which a few stray pixels do not move."""
    steps = roles.spread(int(dataset.lengths[episode]), _RANGE_FRAMES)
    values = np.concatenate([frame[np.isfinite(frame)] for frame in roles.frames(dataset, episode, camera, steps)])
    low, high = np.quantile(values.astype(np.float32), [0.01, 0.99]).tolist() if len(values) else (0, 0)
    return low, high if high > low else low + 1
