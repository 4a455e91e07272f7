"""Which windows an episode has, and which steps each one takes: index arithmetic that reads no data."""

import dataclasses
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from robo_datasets import limits
from robo_datasets.errors import SetupError, listed
from robo_datasets.selection import choose_fields

Pad = Literal["edge", "zero"]
Offsets = Mapping[str, Iterable[int]] | Iterable[int]
Pads = Pad | Mapping[str, Pad | None] | None
T = TypeVar("T")

PAD_SUFFIX = "_is_pad"
INDEX_KEYS = ("episode_index", "step_index")
GOAL_PREFIX, GOAL_INDEX = "goal/", "goal_step_index"


def whole_number(name: str, value: Any, *, least: int) -> int:
    """Returns an option that must be an integer."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise SetupError(f"{name}={value!r} must be a whole number, {least} or more.")
    return int(value)


@dataclasses.dataclass(frozen=True)
class Goal:
    """Adds a step to aim for to each window: "goal/<field>", of one step's shape, and "goal_step_index".

    The goal is always in the window's own episode. `Resize`, `Rename`, `Normalize` and `Pack` treat it as its field.

    Args:
        fields: Fields or groups. The windows need not hold them.
        kind: "future" is uniform over the steps after the anchor, and the last step is its own goal. "last" is the
            episode's last step.
        max_steps: The furthest that a "future" goal may be from the anchor.
        seed: With the window's number and, under `rd.batches`, its seed and the epoch, this fixes the draw. Indexing
            has no epoch: there, only a new `seed` gives new goals.
    """

    fields: Sequence[str]
    kind: Literal["future", "last"] = "future"
    max_steps: int | None = None
    seed: int = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", (self.fields,) if isinstance(self.fields, str) else tuple(self.fields))
        object.__setattr__(self, "seed", whole_number("seed", self.seed, least=0))
        if not self.fields:
            raise SetupError("A goal needs at least one field.")
        if self.kind not in ("future", "last"):
            raise SetupError(f"kind={self.kind!r} is not known. Give 'future' or 'last'.")
        if self.max_steps is not None:
            object.__setattr__(self, "max_steps", whole_number("max_steps", self.max_steps, least=1))
        if self.kind == "last" and (self.max_steps or self.seed):
            raise SetupError("kind='last' draws nothing, so it takes no max_steps or seed. Leave them out.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """An episode's anchors are `first`, `first + stride` and so on, while `tail` more steps follow them."""

    offsets: dict[str, np.ndarray]
    pads: dict[str, Pad | None]
    first: int
    tail: int
    stride: int
    max_per_episode: int | None

    @classmethod
    def parse(
        cls,
        available: Collection[str],
        *,
        where: str,
        length: int | None,
        offsets: Offsets | None,
        fields: Iterable[str] | None,
        stride: int,
        pad: Pads,
        max_pad: tuple[int, int] | None,
        max_per_episode: int | None,
    ) -> "Layout":
        """Checks the options of `rd.windows` against the fields that exist."""
        by_field = _offsets(available, where, length, offsets, fields)
        for key in (*INDEX_KEYS, *(name + PAD_SUFFIX for name in by_field)):
            if key in by_field:
                raise SetupError(
                    f"In {where}, the field {key!r} has a name that windows use. Leave it out of `fields`."
                )
        given = _by_field(pad, available, where) if isinstance(pad, Mapping) else dict.fromkeys(by_field, pad)
        if unusable := [mode for mode in given.values() if mode not in (None, "edge", "zero")]:
            raise SetupError(f"pad={unusable[0]!r} is not known. Give 'edge', 'zero', None or a dict of them by field.")
        pads = {name: given.get(name) for name in by_field}
        before = after = limits.EPISODE_STEPS
        if max_pad is not None:
            if not any(pads.values()) or np.shape(max_pad) != (2,):
                raise SetupError(f"max_pad={max_pad!r} must be (before, after), and needs pad='edge' or pad='zero'.")
            before, after = (whole_number("max_pad", side, least=0) for side in max_pad)
        if max_per_episode is not None:
            max_per_episode = whole_number("max_per_episode", max_per_episode, least=1)
        return cls(
            offsets=by_field,
            pads=pads,
            first=max(0, *(-int(steps.min()) - (before if pads[name] else 0) for name, steps in by_field.items())),
            tail=max(0, *(int(steps.max()) - (after if pads[name] else 0) for name, steps in by_field.items())),
            stride=whole_number("stride", stride, least=1),
            max_per_episode=max_per_episode,
        )

    @property
    def reach(self) -> tuple[int, int]:
        """The lowest and highest offset of any field."""
        ends = [int(end) for steps in self.offsets.values() for end in (steps.min(), steps.max())]
        return min(ends, default=0), max(ends, default=0)

    def counts(self, lengths: np.ndarray) -> np.ndarray:
        """Returns the windows in episodes of these lengths."""
        counts: np.ndarray = np.clip(-((self.first + self.tail - lengths) // self.stride), 0, self.max_per_episode)
        return counts


def _by_field(settings: Mapping[str, T], available: Collection[str], where: str) -> dict[str, T]:
    """Expands groups into fields. A field's own entry beats its group's."""
    covered = {name: choose_fields([name], available, where=where) for name in settings}
    chosen = {field: settings[name] for name in sorted(settings, key=len) for field in covered[name]}
    return {field: chosen[field] for name in settings for field in covered[name]}


def _offsets(
    available: Collection[str], where: str, length: int | None, offsets: Offsets | None, fields: Iterable[str] | None
) -> dict[str, np.ndarray]:
    if (length is None) == (offsets is None):
        raise SetupError("Give either length=N or offsets={field: steps from the anchor}, and not both.")
    names = choose_fields(available if fields is None else fields, available, where=where)
    if isinstance(offsets, Mapping):
        by_field = _by_field({name: _steps(steps) for name, steps in offsets.items()}, available, where)
        if fields is not None:
            if lacking := [name for name in names if name not in by_field]:
                raise SetupError(f"`offsets` has no entry for {listed(lacking)}. Add one, or leave `fields` out.")
            by_field = {name: by_field[name] for name in names}
    else:
        steps = range(whole_number("length", length, least=1)) if offsets is None else offsets
        by_field = dict.fromkeys(names, _steps(steps))
    if not by_field:
        raise SetupError("No field was asked for. Name at least one in `fields` or `offsets`.")
    return by_field


def _steps(offsets: Iterable[int]) -> np.ndarray:
    too_many = isinstance(offsets, range) and len(offsets) > limits.EPISODE_STEPS
    steps = np.array(list(offsets) if isinstance(offsets, Iterable) and not too_many else [])
    if steps.ndim != 1 or steps.dtype.kind not in "iu" or np.abs(steps).max() > limits.EPISODE_STEPS:
        raise SetupError(
            f"Cannot take the steps {offsets!r} from an anchor. Give a list of whole numbers such as [-1, 0] or "
            f"range(16), none past {limits.EPISODE_STEPS:,}."
        )
    return steps.astype(np.int64)
