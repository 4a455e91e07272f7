"""A camera's frames while an episode is edited: chosen and mapped lazily, and decoded only when asked for."""

import abc
import dataclasses
import itertools
import operator
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from robo_datasets import limits
from robo_datasets.errors import Error, SetupError, in_user_code
from robo_datasets.store.codecs import images
from robo_datasets.store.shelves import Shelved
from robo_datasets.store.wire import Malformed


class Reel(abc.ABC):
    """Where frames come from. A reader gives one as a column's values when it can reach any frame."""

    kind = "frames"  # What `read` yields: raw "frames", those decoded from lossy "video", or "encoded" image files.
    is_checked = False  # Whether image files are known to decode, so that copying them needs no trial.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, positions: np.ndarray) -> Iterator[Any]:
        """Yields the frames at these positions, which may repeat or fall. Each is valid until the next is taken."""

    def runs(self) -> Iterator[np.ndarray] | None:
        """Yields all the raw frames several to an array, where that is quicker than one by one."""
        return None

    def stacked(self, positions: np.ndarray) -> np.ndarray | None:
        """Returns these frames decoded, in a new array, where that is quicker than one by one."""
        return None

    def shelved(self) -> Sequence[Shelved] | None:
        """Returns where each frame lies, if they are image files in a record, and each decodes as the first does."""
        return None

    def confirm(self) -> None:  # noqa: B027
        """Fails if the length, where it was taken on trust, is wrong."""


@dataclasses.dataclass(frozen=True)
class Runs:
    """A camera's raw frames, all of one shape, from a reader that has several in each array. That builds sooner."""

    arrays: Iterator[np.ndarray]


class Held(Reel):
    """Frames in an array or a list."""

    def __init__(self, values: Sequence[Any] | np.ndarray, kind: str) -> None:
        self._values, self.kind = values, kind

    def __len__(self) -> int:
        return len(self._values)

    def read(self, positions: np.ndarray) -> Iterator[Any]:
        return map(self._values.__getitem__, positions.tolist())


class _Cursor:
    """A place in one pass over a stream: the run of frames in hand, and the position of its first."""

    def __init__(self, values: Iterable[Any] | Runs) -> None:
        self.in_runs = isinstance(values, Runs)
        self.rest: Iterator[Any] = values.arrays if isinstance(values, Runs) else ([frame] for frame in values)
        self.start = 0
        self.run: Any = next(self.rest, ())

    def reach(self, position: int) -> bool:
        while position >= self.start + len(self.run) and len(self.run):
            self.start, self.run = self.start + len(self.run), next(self.rest, ())
        return bool(len(self.run))

    def count(self) -> int:
        """Counts the whole stream, by reading the rest."""
        self.reach(limits.EPISODE_STEPS)
        limits.check("steps", self.start + len(self.run), limits.EPISODE_STEPS)
        return self.start


class Stream(Reel):
    """Frames that can only be read from the first on. Going back calls `again` for a new pass.

    `steps` is how many there should be. Where nothing tells, they are counted.
    """

    def __init__(self, name: str, values: Iterable[Any] | Runs, again: Callable[[], Any], kind: str) -> None:
        self._name, self._again, self.kind = name, again, kind
        self._idle: _Cursor | None = _Cursor(values)
        self._is_confirmed = False
        self.first = self._idle.run[0] if len(self._idle.run) else None
        self.steps: int | None = None

    def __len__(self) -> int:
        if self.steps is None:
            self.steps, self._is_confirmed = self._cursor(limits.EPISODE_STEPS).count(), True
        return self.steps

    def read(self, positions: np.ndarray) -> Iterator[Any]:
        if (np.diff(positions) < 0).any():
            yield from self._spooled(positions)
            return
        cursor, last, places = None, len(self) - 1, positions.tolist()
        for number, position in enumerate(places, 1):
            cursor = cursor or self._cursor(position)
            if not cursor.reach(position):
                self._check(cursor.start)
            frame = cursor.run[position - cursor.start]
            if number == len(places):  # Before yielding, since the caller may never ask again.
                self._idle = cursor
                if position == last and number > 1:
                    frame = bytes(frame) if self.kind == "encoded" else np.array(frame)
                    self.confirm()
            yield frame

    def runs(self) -> Iterator[np.ndarray] | None:
        def checked(cursor: _Cursor) -> Iterator[np.ndarray]:
            while len(cursor.run) and cursor.start + len(cursor.run) <= len(self):
                yield cursor.run
                cursor.reach(cursor.start + len(cursor.run))
            self._check(cursor.count())

        return checked(self._cursor(0)) if self._idle and self._idle.in_runs else None

    def confirm(self) -> None:
        if not self._is_confirmed:
            self._check(self._cursor(limits.EPISODE_STEPS).count())

    def _check(self, found: int) -> None:
        if found != len(self):
            raise Error(
                f"{self._name!r} has {found} frames but the episode has {len(self)} steps. "
                "Export the episode again, or leave the camera out with --fields."
            )
        self._is_confirmed = True

    def _cursor(self, position: int) -> _Cursor:
        """Takes the idle cursor unless it is past `position`. Two readers at once never share one."""
        idle, self._idle = self._idle, None
        return idle if idle and idle.start <= position else _Cursor(self._again())

    def _spooled(self, positions: np.ndarray) -> Iterator[Any]:
        """Serves positions out of order from one pass, through a file so that they need not fit in memory."""
        wanted, numbers = np.unique(positions, return_inverse=True)
        with tempfile.TemporaryFile() as spool:
            offsets = []
            for frame in self.read(wanted):
                offsets.append(spool.tell())
                np.save(spool, np.frombuffer(frame, np.uint8) if self.kind == "encoded" else frame, allow_pickle=False)
            for number in numbers:
                spool.seek(offsets[number])
                yield np.load(spool).tobytes() if self.kind == "encoded" else np.load(spool)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Frames:
    """A camera's frames, as an episode transform gets them: uint8 [H, W, C] each, or for depth uint16 or float32.

    It has `len` and `shape`. A slice, indices or a mask give another `Frames`, and `map` is lazy. One index, iterating
    and `np.asarray` decode. Frames that were only chosen among are stored byte for byte.
    """

    __public__ = ("map", "shape", "dtype")  # The rest is for the build.

    reel: Reel
    name: str = "the camera"
    is_float: bool = False  # Whether they are TFDS's float32 images.
    chosen: np.ndarray | None = None  # Positions on the reel; None for all of them.
    maps: tuple[Callable[[np.ndarray], Any], ...] = ()

    def __len__(self) -> int:
        return len(self.reel if self.chosen is None else self.chosen)

    def __getitem__(self, steps: Any) -> Any:
        if isinstance(steps, int | np.integer):
            return next(iter(self[[operator.index(steps)]]))
        if isinstance(steps, tuple):
            raise TypeError("Frames are indexed by step alone. To crop or flip them, use frames.map(function).")
        return dataclasses.replace(self, chosen=self.positions[step_numbers(steps, len(self))])

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(np.array, self.pixels())  # Copies, since a reader may reuse its memory.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not self.maps and (stacked := self.reel.stacked(self.positions)) is not None:
            return stacked.astype(dtype or stacked.dtype, copy=False)
        array = np.empty(self.shape, self.dtype)
        for step, frame in enumerate(self.pixels()):
            if (frame.shape, frame.dtype) != (array.shape[1:], array.dtype):
                raise self.uneven(step, frame)
            array[step] = frame
        return array.astype(dtype or array.dtype, copy=False)

    def __repr__(self) -> str:
        return f"<Frames of {self.name!r}: {len(self):,}>"

    def map(self, function: Callable[[np.ndarray], Any]) -> "Frames":
        """Returns these frames with `function(frame)` in place of each. It runs late, and must keep no state."""
        return dataclasses.replace(self, maps=(*self.maps, function))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.first.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.first.dtype

    @property
    def positions(self) -> np.ndarray:
        return np.arange(len(self.reel)) if self.chosen is None else self.chosen

    @property
    def first(self) -> np.ndarray:
        if "_first" not in vars(self):  # Before Python 3.12, `cached_property` would make all threads take turns.
            vars(self)["_first"] = self._read_first()
        return np.asarray(vars(self)["_first"])

    def _read_first(self) -> np.ndarray:
        if not len(self.reel):
            raise Error(f"{self.name!r} has no frames. Remove the episode, or leave the camera out with --fields.")
        item = next(self.reel.read(self.positions[:1] if len(self) else np.zeros(1, int)))
        frame = self.decode(item, 0)
        if self.maps or self.reel.kind != "encoded":
            frame = np.array(frame)  # The reader may reuse its memory.
        if self.maps and self.decode(item, 0).tobytes() != frame.tobytes():
            raise SetupError(
                f"The function mapped over {self.name!r} gives two results for one frame. It runs on a frame more than "
                "once, so it must keep no state and draw no random numbers."
            )
        return frame

    def items(self) -> Iterator[Any]:
        """Yields the chosen frames as the reel has them, before decoding and maps."""
        return self.reel.read(self.positions)

    def pixels(self) -> Iterator[np.ndarray]:
        """As iterating, but each frame is valid only until the next is taken."""
        return map(self.decode, self.items(), itertools.count())

    def decode(self, item: Any, step: int) -> np.ndarray:
        what = f"frame {step} of {self.name!r}"
        if self.reel.kind == "encoded":
            try:
                frame = images.decode(bytes(item))
            except Malformed as error:
                raise Error(f"{what}: {error}. Record the episode again, or leave the camera out.") from error
            if frame.shape[2] == 4 and images.format_of(bytes(item)) == "jpeg":
                raise Error(f"{what} is a CMYK JPEG. Convert the frames to RGB.")
            item = frame.view("<f4") if self.is_float else frame
        frame = _as_frame(item, what, self.is_float)
        for function in self.maps:
            with in_user_code(function):
                frame = _as_frame(function(np.array(frame)), what, self.is_float)
        return frame

    def uneven(self, step: int, frame: np.ndarray) -> Error:
        return Error(
            f"frame {step} of {self.name!r} is {frame.dtype} {list(frame.shape)} but its first is "
            f"{self.dtype} {list(self.first.shape)}. Record each camera at one size."
        )


def step_numbers(steps: Any, length: int) -> np.ndarray:
    """Returns the steps that a slice, indices or a mask choose among `length`."""
    if isinstance(steps, slice):
        return np.arange(length)[steps]
    chosen = np.asarray(steps)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        raise TypeError(f"Steps are chosen by a slice, a list of whole numbers or a mask, not by {steps!r}.")
    numbers: np.ndarray = np.arange(length)[chosen if chosen.size else chosen.astype(int)]
    return numbers


def _as_frame(item: Any, what: str, is_float: bool) -> np.ndarray:
    frame = np.asarray(item)
    frame = frame[..., None] if frame.ndim == 2 else frame
    if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or not frame.size:
        raise Error(f"{what} has shape {list(frame.shape)}. Give [height, width, 1, 3 or 4 channels].")
    if frame.dtype.kind == "u" and frame.dtype.itemsize == 2:
        return frame.astype(np.uint16, copy=False)
    if frame.dtype == np.uint8 or (is_float and frame.dtype == np.float32 and frame.shape[2] == 1):
        return frame
    with np.errstate(invalid="ignore"):
        pixels = frame.astype(np.uint8)
    if not (pixels == frame).all():
        raise Error(
            f"{what} holds {frame[pixels != frame][0]}, which is out of range: pixels are whole numbers from 0 to "
            f"255 (this frame spans {frame.min()} to {frame.max()}). Scale the frames, or store depth as uint16."
        )
    return pixels
