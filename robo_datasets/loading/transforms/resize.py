"""The transform that resizes camera frames."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from robo_datasets import limits
from robo_datasets.errors import SetupError
from robo_datasets.loading.layout import whole_number
from robo_datasets.loading.transforms.chain import check_sample, to_array
from robo_datasets.selection import choose_fields
from robo_datasets.store.codecs import images
from robo_datasets.store.fields import Field


@dataclasses.dataclass(frozen=True)
class Resize:
    """Resizes frames, [..., H, W, C], to `size`: (height, width). The aspect ratio is not kept.

    uint8 frames get an antialiased bilinear filter. Other types are taken for depth, and get the nearest pixel.
    As the first transform of windows it runs inside the decoder: a JPEG is decoded at reduced scale, which differs
    from resizing the full frame by a few levels, and caches hold the small frames.

    `fields` names fields or groups. By default it is every camera, and every uint8 or uint16 array of up to four
    channels that a transform added.
    """

    size: tuple[int, int]
    fields: Sequence[str] | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if np.shape(self.size) != (2,):
            raise SetupError(f"Resize takes a size as (height, width), not {self.size!r}.")
        object.__setattr__(self, "size", tuple(whole_number("size", side, least=1) for side in self.size))
        limits.check_frame("Resize's size", self.size)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        return BoundResize(self, {})(sample)


@dataclasses.dataclass(frozen=True)
class BoundResize:
    """A `Resize` on windows, whose stored fields say which arrays are cameras."""

    resize: Resize
    stored: Mapping[str, Field]

    def named(self, available: Collection[str], *, where: str) -> list[str] | None:
        fields = self.resize.fields
        return None if fields is None else choose_fields(fields, available, where=where)

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        check_sample(sample, where="Resize")
        shaped = {name: to_array(value) for name, value in sample.items() if np.ndim(value) >= 3}
        names = self.named(shaped, where="the sample's frames")
        if names is None:
            names = [name for name in shaped if self._is_camera(name, shaped[name])]
        if not names and shaped:
            name, value = next(iter(shaped.items()))
            raise SetupError(
                f"Resize knows no field of the sample for a camera; {name!r} is {value.dtype} {list(value.shape)}. "
                "Resize before other transforms, or name the frames in `fields`."
            )
        return {**sample, **{name: self._resized(name, shaped[name]) for name in names}}

    def _is_camera(self, name: str, value: np.ndarray) -> bool:
        if name in self.stored:
            return self.stored[name].is_camera
        return value.dtype in (np.uint8, np.uint16) and value.shape[-1] <= 4

    def _resized(self, name: str, value: np.ndarray) -> np.ndarray:
        if value.shape[-1] > 4:
            raise SetupError(
                f"Resize needs {name!r} as [..., H, W, C], and found {list(value.shape)}. Resize it first."
            )
        out = np.empty((*value.shape[:-3], *self.resize.size, value.shape[-1]), value.dtype)
        for index in np.ndindex(value.shape[:-3]):
            out[index] = images.resize(value[index], self.resize.size)
        return out
