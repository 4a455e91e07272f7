"""What a builder or reader hands to the build: references to episodes, and each episode's columns."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np


@dataclasses.dataclass(frozen=True, slots=True)
class EpisodeRef:
    """Where to find one episode. A million of these must be cheap, so keep `location` to strings and tuples.

    Attributes:
      id: Text that names the episode on any machine. It becomes `episode_id`, and decides the hashed split.
      location: Whatever `read_episode` needs: a file's path, or a tuple that starts with one.
      split: The episode's side, where the source or the dataset's authors fix it.
      steps: Its length, where that is known without reading it. The build checks it.
      fingerprint: Text that changes when the episode does. By default, that of the file at `location`.
      index: Its `episode_index`, where that is not its position in the listing. Indices must rise.
      error: Why it cannot be read, where listing already shows that. It then counts as a bad episode.
    """

    id: str
    location: str | tuple[Any, ...] = ""
    split: str | None = None
    steps: int | None = None
    fingerprint: str | None = None
    index: int | None = None
    error: str | None = None

    @property
    def file(self) -> str:
        """The file that `location` names, or ""."""
        first = self.location[0] if isinstance(self.location, tuple) and self.location else self.location
        return first if isinstance(first, str) else ""


@dataclasses.dataclass(frozen=True)
class Column:
    """A time-major column, with what the build cannot tell from its values.

    Attributes:
      values: An array, anything with `shape`, `dtype` and slicing, or for a camera any iterable of frames. A
        function of no arguments that returns one of these is called only if the field is built.
      kind: "frames" for raw pixels [H, W, C] of any number type, "video" for frames decoded from lossy video,
        "encoded" for PNG or JPEG files as bytes, "tensor" for numbers or text. "auto" looks at the values.
      source_name: What the recording calls this column.
      names: The name of each dimension of a vector.
      conversions: What the reader did to the values, a phrase each, for the build's report.
      lossy: Conversions that lose information.
      warnings: What is odd about this episode's column, for the report.
      frame_dtype: "float32" for encoded frames that are TFDS's float PNGs.
    """

    values: Any
    _: dataclasses.KW_ONLY
    kind: Literal["auto", "frames", "video", "encoded", "tensor"] = "auto"
    source_name: str | None = None
    names: Sequence[str] | None = None
    conversions: Sequence[str] = ()
    lossy: Sequence[str] = ()
    warnings: Sequence[str] = ()
    frame_dtype: str | None = None

    def __post_init__(self) -> None:
        for phrases in ("conversions", "lossy", "warnings"):
            if isinstance(phrase := getattr(self, phrases), str):
                object.__setattr__(self, phrases, [phrase])


@dataclasses.dataclass(frozen=True)
class Runs:
    """A camera's raw frames, all of one shape, from a reader that has several in each array. That builds sooner."""

    arrays: Iterator[np.ndarray]

    def __iter__(self) -> Iterator[np.ndarray]:
        return itertools.chain.from_iterable(self.arrays)


@dataclasses.dataclass(frozen=True)
class LeftOut:
    """Stands, under its name in the source, for a field that is not stored, so that the report can name it."""

    reason: str


# Keys are step fields such as "observation/image", or "episode_metadata/NAME" for one scalar about the episode.
# A value is a Column, its bare values, a LeftOut, or one string that holds for every step.
Episode = Mapping[str, Any]
