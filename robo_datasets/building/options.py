"""The options of a build: what to store, and where the work runs."""

import dataclasses
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from robo_datasets import limits
from robo_datasets.errors import SetupError, unknown
from robo_datasets.selection import EpisodeRanges
from robo_datasets.sources.reader import ReadOptions

IMAGE_FORMATS = ("auto", "png", "jpeg")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuildOptions(ReadOptions):
    """Everything but the source that decides a dataset's bytes. Each value has one spelling, so that they compare."""

    episodes: str | None = None
    max_examples_per_split: int | None = None
    num_shards: int | None = None
    image_format: str = "auto"
    resize: tuple[int, int] | None = None
    bgr: tuple[str, ...] | None = None
    eval_fraction: float | None = None
    eval_split_name: str = "eval"
    skip_bad: bool = False

    @classmethod
    def parse(cls, **given: Any) -> "BuildOptions":
        """Takes each option as the command line spells it, or as Python would."""
        parsers: dict[str, Callable[[Any], Any]] = {
            "episodes": lambda choice: str(EpisodeRanges.parse(choice)),
            "fields": _parse_names,
            "bgr": _parse_names,
            "resize": _parse_size,
            "eval_fraction": float,
        }
        given = {key: value.item() if isinstance(value, np.generic) else value for key, value in given.items()}
        return cls(**{key: parsers[key](v) if key in parsers else v for key, v in given.items() if v is not None})

    def __post_init__(self) -> None:
        if self.image_format not in IMAGE_FORMATS:
            raise unknown("image format", self.image_format, IMAGE_FORMATS)
        if self.eval_fraction is not None and not 0 <= self.eval_fraction < 1:
            raise SetupError(f"--eval-fraction is {self.eval_fraction}. Give a share from 0 up to, but not, 1.")
        if self.eval_split_name == "train":
            raise SetupError("--eval-split-name cannot be 'train'. To hold nothing out, give --eval-fraction 0.")
        check_split_name(self.eval_split_name)
        for name in ("num_shards", "max_examples_per_split"):
            check_positive(name, getattr(self, name))

    def as_json(self) -> dict[str, Any]:
        return {key: list(v) if isinstance(v, tuple) else v for key, v in dataclasses.asdict(self).items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Execution:
    """Where the work runs. It never changes the result."""

    workers: int | None = None  # Local ones; by default, every core.
    beam_options: Any = None  # "key=value,..." or Beam's PipelineOptions.
    beam_runner: Any = None  # A runner object, which TFDS lets a caller give.
    isolate: bool = False  # Prefer worker processes even to a few threads: one that crashes then leaves a message.

    def __post_init__(self) -> None:
        check_positive("workers", self.workers)


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def check_positive(option: str, value: object) -> None:
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= 1):
        raise SetupError(f"{flag(option)} is {value!r}. Give a whole number from 1.")


def check_split_name(name: str) -> None:
    if name == "all" or not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
        raise SetupError(f"TFDS cannot load a split named {name!r}. Use letters, digits and _, and not 'all'.")


def _parse_names(names: str | Iterable[str]) -> tuple[str, ...]:
    parts = {name.strip() for name in (names.split(",") if isinstance(names, str) else names)} - {""}
    if not parts:
        raise SetupError("A list of fields is empty. Give names with commas between, as in observation/image,action.")
    return tuple(sorted(parts))


def _parse_size(size: str | Sequence[int]) -> tuple[int, int]:
    parts = size.lower().split("x") if isinstance(size, str) else [str(side) for side in np.ravel(size)]
    if len(parts) != 2 or not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise SetupError(f"Cannot read {size!r} as a size. Give the height and width, as in --resize 224x224.")
    height, width = map(int, parts)
    limits.check_frame("--resize", (height, width))
    return height, width
