"""Episode transforms: functions from an episode to an episode, or to None to drop it. The build's options are some."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from robo_datasets.editing import align, idle
from robo_datasets.editing.columns import Columns, flattened, frame_shape, is_bytes_over_255, settle, values_of
from robo_datasets.editing.episode import Column, Episode, LeftOut, has_steps, take
from robo_datasets.editing.frames import Frames
from robo_datasets.errors import Error, SetupError, in_user_code
from robo_datasets.options import Named
from robo_datasets.selection import covers, is_action
from robo_datasets.store.codecs import images

_ROUNDING = 0.05  # Of a step. A stamp this near to a step's time is taken to mean it.
_OUTCOME = re.compile(r"reward|discount|is_terminal|is_truncated|daction|next\.(done|success|reward)")  # Of an action.
_DELTA = re.compile(r"^d([xyz]|r[xyz]|roll|pitch|yaw)$|delta|displacement|world_vector|residual", re.IGNORECASE)


def apply(transform: Named, columns: Columns, identity: Mapping[str, Any]) -> Columns | None:
    """Runs a transform. What was known of a column stays with its values if they move, and else with its name."""
    before = values_of(columns)
    moved_from = {id(values): name for name, values in before.items() if has_steps(name, values)}
    with in_user_code(transform.function):
        result = transform.function({**before, **identity})
    if result is None:
        return None
    if not isinstance(result, Mapping):
        raise SetupError(f"{transform.name} returned a {type(result).__name__}. Return the episode's dict, or None.")
    entries = dict(flattened(result))
    for key, value in identity.items():
        if entries.pop(key, value) != value:
            raise SetupError(f"{transform.name} changed {key!r}, which the build gives. Store yours by another name.")
    unused = dict.fromkeys(before, LeftOut(f"removed by {transform.name}"))
    for name, entry in entries.items():
        column = entry if isinstance(entry, Column) else Column(entry)
        origin = moved_from.get(id(column.values), name)
        unused.pop(origin, None)
        if isinstance(known := columns.get(origin), Column) and not isinstance(entry, LeftOut):
            entries[name] = _inherit(column, known, renamed_from=origin if origin != name else None)
    left_out = {name: column for name, column in columns.items() if isinstance(column, LeftOut)}
    lengths = {
        name: len(values)
        for name, values in result.items()
        if isinstance(values, np.ndarray | Frames) and getattr(values, "ndim", 1) != 0 and has_steps(name, values)
    }
    if len(set(lengths.values())) > 1:
        raise Error(f"{transform.name} returned fields of several lengths: {lengths}. Cut them together with rd.take.")
    with in_user_code(transform.function):  # Its columns may be lazy.
        return settle({**left_out, **unused, **entries})


def _inherit(new: Column, old: Column, *, renamed_from: str | None) -> Column:
    kept: dict[str, Any] = {
        key: [*getattr(old, key), *getattr(new, key)] for key in ("conversions", "lossy", "warnings")
    }
    kept["source_name"] = new.source_name or old.source_name or renamed_from
    kept["frame_dtype"] = new.frame_dtype or old.frame_dtype
    if isinstance(old.values, Frames):
        kept["doc"] = new.doc or old.doc
    elif getattr(old.values, "shape", ())[1:] == getattr(new.values, "shape", ())[1:]:
        kept |= {"names": old.names if new.names is None else new.names, "doc": new.doc or old.doc}
        if getattr(old.values, "dtype", None) == getattr(new.values, "dtype", ...) and new.kind == "auto":
            kept |= {"kind": old.kind, "encoding": new.encoding or old.encoding}
    return dataclasses.replace(new, **kept)


def is_named(field: str, names: tuple[str, ...]) -> bool:
    """A camera goes by its full name or its last part."""
    return field in names or field.rpartition("/")[2] in names


def rename(episode: Episode, renamed: Callable[[str], str]) -> Episode:
    origins: dict[str, str] = {}
    for name in episode:
        if (other := origins.setdefault(renamed(name), name)) != name:
            raise SetupError(f"--rename makes both {other!r} and {name!r} {renamed(name)!r}. Give each its own name.")
    return {new: episode[old] for new, old in origins.items()}


def as_camera(episode: Episode, fields: tuple[str, ...]) -> Episode:
    edited = dict(episode)
    for name, values in episode.items():
        if is_named(name, fields) and not isinstance(values, Frames):
            shape = frame_shape(np.shape(values)[1:])
            if shape is None or values.dtype.kind != "f":
                raise SetupError(f"--as-camera names {name!r}, which is not pictures of floats. Leave it out.")
            pixels = np.empty((len(values), *shape), np.uint8)
            for step, frame in enumerate(values if values.shape[1:3] == shape[:2] else np.moveaxis(values, 1, 3)):
                if not is_bytes_over_255(frame):
                    raise Error(f"frame {step} of {name!r} is not bytes divided by 255. Convert it with --transform.")
                pixels[step] = np.rint(frame.reshape(shape) * np.float32(255))
            edited[name] = Column(pixels, kind="frames", conversions="pixels multiplied by 255 (--as-camera)")
    return edited


def swap_red_and_blue(episode: Episode, cameras: tuple[str, ...]) -> Episode:
    edited = dict(episode)
    for name, frames in episode.items():
        if is_named(name, cameras) and isinstance(frames, Frames):
            if frames.shape[3] < 3:
                raise Error(f"--bgr names {name!r}, which has one channel. Name only colour cameras.")
            swapped = frames.map(lambda frame: frame[..., [2, 1, 0, 3][: frame.shape[2]]])
            edited[name] = Column(swapped, conversions="red and blue swapped (--bgr)")
    return edited


def resize(episode: Episode, size: tuple[int, int]) -> Episode:
    """Resizes cameras, and tensors that are plainly pictures. A grid of two axes may be anything, and is named."""
    edited, found = dict(episode), False
    for name, values in episode.items():
        shape = getattr(values, "shape", ())[1:]
        if not isinstance(values, Frames) and (frame_shape(shape) != shape or min(shape[:2]) < 16):
            if frame_shape(shape) and min(sorted(shape)[-2:]) >= 16:
                edited[name] = Column(values, warnings="not resized: it is a tensor with no channels last")
            continue
        found = True
        if shape[:2] != size:
            resized = (
                values.map(lambda frame: images.resize(frame, size))
                if isinstance(values, Frames)
                else np.stack([images.resize(frame, size) for frame in values])
            )
            kind: Any = "auto" if isinstance(values, Frames) else "tensor"
            edited[name] = Column(resized, kind=kind, lossy="resized from {}x{} to {}x{}".format(*shape[:2], *size))
    if not found:
        raise SetupError("--resize finds no camera, and no tensor of [height, width, channels]. Leave it out.")
    return edited


def trim_idle(episode: Episode) -> Episode | None:
    """Drops an episode in which nothing moves."""
    numbers = {
        name: v for name, v in episode.items() if isinstance(v, np.ndarray) and v.ndim and v.dtype.kind in "biuf"
    }
    if not any(is_action(name) or covers("observation", name) for name in numbers):
        raise SetupError("--trim-idle tells movement by the action and the state, and finds neither. Leave it out.")
    steps = np.arange(len(next(iter(numbers.values()))))[idle.moving_steps(numbers)]
    return _with_losses(episode, take(episode, steps), steps, "--trim-idle") if len(steps) else None


def resample(episode: Episode, source_hz: float, rate_hz: float) -> Episode:
    """Takes steps at `rate_hz`: each the latest observation, and the first action from then until the next step."""
    length = len(next(values for name, values in episode.items() if has_steps(name, values)))
    times = _times(episode.get("timestamp"), length, source_hz)
    steps = align.step_times(0, int(times[-1]), rate_hz)
    seen, done = align.observed(times, steps), align.commanded(times, steps)
    follows_action = {name: v for name, v in episode.items() if is_action(name) or _OUTCOME.fullmatch(name)}
    edited = take(episode, seen) | take(follows_action, done) if follows_action else take(episode, seen)
    if "daction" in edited:
        edited["daction"] = Column(edited["daction"], warnings="it still holds the change over one step of the source")
    return _with_losses(episode, edited, done, "--rate")


def _times(stamps: Any, length: int, rate_hz: float) -> np.ndarray:
    """Returns each step's time in ns: on the rate's grid, unless the recording's clock strays half a step from it."""
    grid, period = align.times_of(range(length), rate_hz), float(align.period_of(rate_hz))
    if not isinstance(stamps, np.ndarray) or stamps.size != length or stamps.dtype.kind not in "iuf" or length < 2:
        return grid
    elapsed = (stamps.ravel() - stamps.ravel()[0]).astype(np.float64)
    if not (np.diff(elapsed) >= 0).all():
        raise Error("its timestamp falls, or is not a number, so --rate cannot use it. Leave it out with --fields.")
    for unit in (align.SECOND, 10**6, 10**3, 1):
        if 0.1 < elapsed[-1] * unit / grid[-1] < 10:
            times = np.rint(elapsed * unit).astype(np.int64)
            if np.abs(times - grid).max() <= period / 2:
                return grid
            # A stamp that was rounded to just past its step would part that row's observation from its action.
            nearest = align.times_of(np.rint(times / period).astype(int).tolist(), rate_hz)
            return np.where(np.abs(times - nearest) < _ROUNDING * period, nearest, times)
    return grid


def _with_losses(episode: Episode, edited: dict[str, Any], kept: np.ndarray, option: str) -> Episode:
    for name in ("reward", "is_terminal", "is_truncated", "next.done", "next.success"):
        if isinstance(values := episode.get(name), np.ndarray) and np.delete(values, kept, axis=0).any():
            edited[name] = Column(edited[name], warnings=f"{option} left out steps at which it is not zero")
    return edited


def sign_of_deltas(columns: Columns, conventions: Mapping[str, str]) -> str | None:
    """Says what shows the actions to be changes over one step, which skipping or repeating a step would falsify."""
    if kind := conventions.get("action_kind", "").removeprefix("unstated"):
        return f"the source says that they are {kind}" if "delta" in kind else None
    for name, column in columns.items():
        if is_action(name) and isinstance(column, Column):
            for word in (name, *(() if column.names is None else column.names), column.doc):
                if _DELTA.search(str(word)):
                    return f"{name!r} is described as {str(word)[:80]!r}"
    return None
