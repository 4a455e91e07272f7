"""Makes an episode of a log's streams: chooses the clock, aligns, joins parts into vectors, and reports."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from robo_datasets.editing import align
from robo_datasets.editing.align import SECOND, Samples, seconds_text
from robo_datasets.editing.episode import Column
from robo_datasets.editing.frames import Frames
from robo_datasets.errors import Error, SetupError, counted, listed
from robo_datasets.options import Options
from robo_datasets.selection import is_action

_NOTICED = SECOND // 2  # An age, or a loss at either end, that the report warns of.


@dataclasses.dataclass(frozen=True, eq=False)
class Track:
    """One stream's samples, in the order of the log. Joints that are published apart are a track each.

    Attributes:
      values: Frames, texts [N], or numbers [N, len(names)].
      names: Of the numbers: a joint, a path within the part, "[3]" for a place in a list, or "" for a lone number.
      stamps: The times in its messages' headers, where they have any.
    """

    part: str
    times: np.ndarray
    values: Any
    names: tuple[str, ...] = ()
    stamps: np.ndarray | None = None
    conversions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def offset(self) -> int:
        """The median of the log time less the stamp."""
        if self.stamps is None:
            return 0
        middle = np.sort(self.times - self.stamps)[[(len(self.times) - 1) // 2, len(self.times) // 2]]
        return sum(middle.tolist()) // 2


@dataclasses.dataclass(frozen=True)
class Log:
    """The chosen streams of one log, by part. `clock` says what the times are where messages have no headers."""

    tracks: Mapping[str, Sequence[Track]]
    warnings: Sequence[str] = ()
    clock: str | None = None


def parts_of(options: Options) -> dict[str, list[str]]:
    """Returns the streams that --stream joins into each field."""
    streams = options.streams or {}
    return {field: [part.strip() for part in parts.split(",") if part.strip()] for field, parts in streams.items()}


def every_part(options: Options) -> list[str]:
    return list(dict.fromkeys(part for parts in parts_of(options).values() for part in parts))


class Timeline:
    """A log's streams on one clock."""

    def __init__(self, log: Log, options: Options) -> None:
        self._log, self._options, self._fields = log, options, parts_of(options)
        chosen = [
            (field, track) for field, parts in self._fields.items() for part in parts for track in log.tracks[part]
        ]
        self._tracks = [track for _, track in chosen]
        self._by_stamps, self._clock = (False, log.clock) if log.clock else _choose_clock(self._tracks, options.clock)
        self.samples, self._orders = [], []
        for field, track in chosen:
            is_camera = isinstance(track.values, Frames)
            if not track.names and len(self._fields[field]) > 1:
                raise SetupError(f"{track.part} is a camera or a text, and cannot be part of a vector. Give it alone.")
            times = track.stamps if self._by_stamps and track.stamps is not None else track.times
            falls = times[:-1] - times[1:]
            if (falls > SECOND).any() and (log.clock or times is track.stamps):
                raise Error(
                    f"the time of {track.part} jumps back by {seconds_text(falls.max())} after its sample "
                    f"{falls.argmax():,}. {'Cut the log there.' if log.clock else 'Try `--clock log`.'}"
                )
            self._orders.append(np.argsort(times, kind="stable"))
            name = track.part + (f" ({listed(track.names, most=2)})" if len(log.tracks[track.part]) > 1 else "")
            self.samples.append(
                Samples(field, name, times[self._orders[-1]], is_camera, not (is_camera or track.names))
            )

    def stretches(self) -> list[align.Stretch]:
        return align.stretches(self.samples, round((self._options.split_at_gap or 0) * SECOND))

    def rate_hz(self) -> float | None:
        """Returns the rate at which steps fall. A measured one that is nearly whole is rounded, so that logs agree."""
        rate = self._options.rate or rate_of(align.leader(self.samples).times)
        is_near_whole = rate and not self._options.rate and abs(round(rate) / rate - 1) < 0.02
        return float(round(rate)) if rate and is_near_whole else rate

    def dimensions(self, stored: Iterable[Sequence[str] | None] = ()) -> dict[str, tuple[str, ...]]:
        """Returns the order of each part's numbers, which is one for parts with the same names.

        It is that of a dataset's `stored` names where those have them all, and otherwise as they were first met.
        """
        orders: dict[frozenset[str], tuple[str, ...]] = {}
        known = [list(names) for names in stored if names]
        found = {}
        for field in sorted(self._fields, key=is_action):
            for part in self._fields[field]:
                names = tuple(name for track in self._log.tracks[part] for name in track.names)
                for each, prefix in itertools.product(known, (f"{part}.", "")):
                    if {prefix + name for name in names} <= {*each}:
                        places = {name: each.index(prefix + name) for name in names}
                        names = tuple(sorted(names, key=places.__getitem__))
                        break
                found[part] = orders.setdefault(frozenset(names), names)
        return found

    def episode(self, within: align.Stretch | None, dimensions: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
        found = align.match(self.samples, rate=self._options.rate, max_age=self._options.max_age, within=within)
        episode: dict[str, Any] = {}
        for field, parts in self._fields.items():
            own = [number for number, each in enumerate(self.samples) if each.field == field]
            taken = [(self._tracks[n], self._tracks[n].values[self._orders[n][found.picks[n]]]) for n in own]
            values, names = _joined(taken, parts, dimensions) if taken[0][0].names else (taken[0][1], None)
            reports = [self._report(number, found) for number in own]
            episode[field] = Column(
                values,
                kind="auto" if isinstance(values, Frames) else "tensor",
                source_name=",".join(parts),
                names=names,
                conversions=[line for lines, _ in reports for line in lines],
                warnings=[line for _, lines in reports for line in lines],
                frame_dtype="float32" if isinstance(values, Frames) and values.is_float else None,
            )
        episode["timestamp"] = Column(
            ((found.times - found.times[0]) / SECOND).astype(np.float32),
            doc="Seconds from the episode's first step.",
            conversions=[f"aligned by {self._clock}"],
            warnings=[*self._log.warnings, *self._losses(found, within)],
        )
        episode["episode_metadata/start_time_ns"] = Column(
            found.times[0], doc="The first step's time on the log's clock."
        )
        return episode

    def _report(self, number: int, found: align.Alignment) -> tuple[list[str], list[str]]:
        track, samples, age = self._tracks[number], self.samples[number], found.worst_ages[number]
        lines, warnings = list(track.conversions), list(track.warnings)
        if not self._log.clock:
            offset = "-" * (track.offset < 0) + seconds_text(track.offset)
            lines.append(f"{track.part}: offset {offset}{' (no header)' * (track.stamps is None)}")
        if not samples.is_text:
            lines.append(f"{track.part}: worst age {seconds_text(age)}")
        is_allowed = self._options.max_age and not is_action(samples.field)
        if age > _NOTICED and not (samples.is_text or is_allowed):
            advice = "" if is_action(samples.field) else "; see --max-age and --split-at-gap"
            warnings.append(f"{track.part} pauses, and a sample is held for up to {seconds_text(age)}{advice}")
        rate, moves = self._options.rate, np.diff(found.picks[number])
        if samples.is_camera and (moves == 0).any():
            lines.append(f"{track.part}: some steps repeat the frame before, as no new one had come")
        is_own_rate = self._log.clock and rate and abs((rate_of(samples.times) or 0) / rate - 1) < 0.02
        if is_own_rate and samples.bounds and (moves == 0).any() and (moves > 1).any():
            warnings.append(
                f"{track.part} is at about {rate:g} Hz already, and --rate repeats some of its samples and skips "
                "others; leave that out to keep each row together"
            )
        is_by_row = not rate and np.array_equal(samples.times, align.leader(self.samples).times)
        if self._log.clock and not (is_by_row or samples.is_text) and (np.diff(samples.times) == 0).any():
            warnings.append(
                f"{track.part}: some rows share a time, of which an observation is the last and an action the first; "
                "if the clock is too coarse, leave out --rate to keep each row together"
            )
        if self._by_stamps and track.stamps is not None:
            if (np.abs(track.times - track.stamps - track.offset) > SECOND).any():
                warnings.append(f"{track.part}: some stamps stray over a second from log time; compare --clock log")
            elif (np.diff(track.stamps) <= 0).any():
                warnings.append(f"{track.part}: some stamps repeat or fall; its messages were put in their order")
        return lines, warnings

    def _losses(self, found: align.Alignment, within: align.Stretch | None) -> list[str]:
        """Says what the steps leave out at either end."""
        lines = [f"{counted(found.uncommanded, 'step')} before the first command left out"] * bool(found.uncommanded)
        bounding = [each for each in self.samples if each.bounds]
        for end, pick, verb in ((0, max, "starts late"), (-1, min, "ends early")) if bounding and not within else ():
            times = [int(each.times[end]) for each in bounding]
            if max(times) - min(times) > _NOTICED:
                name = bounding[times.index(pick(times))].name
                lines.append(f"{name} {verb}, so {seconds_text(max(times) - min(times))} of other streams is left out")
        return lines


def rate_of(times: np.ndarray) -> float | None:
    """Returns the samples in a second, to three figures, not counting pauses."""
    gaps = np.diff(times)
    gaps = gaps[gaps <= 5 * np.median(gaps[gaps > 0])] if (gaps > 0).any() else gaps
    return float(f"{SECOND / gaps.mean():.3g}") if gaps.sum() > 0 else None


def _choose_clock(tracks: Sequence[Track], asked: str | None) -> tuple[bool, str]:
    """Returns whether to go by the headers' stamps, and what the report calls the clock."""
    stamped = [track for track in tracks if track.stamps is not None]
    stuck = [
        t.part for t in stamped if t.stamps is not None and not np.ptp(t.stamps) and np.ptp(t.times) > SECOND // 10
    ]
    if asked == "header" and (stuck or not stamped):
        cause = f"the stamps of {listed(stuck)} never change" if stuck else "no chosen stream has a header"
        raise Error(f"`--clock header` was given, but {cause}. Leave it out.")
    offsets = [track.offset for track in tracks]
    if asked == "log" or not stamped:
        return False, "log time"
    if stuck:
        return False, f"log time, since the stamps of {listed(stuck)} never change"
    if asked != "header" and max(offsets) - min(offsets) > SECOND:
        return False, "log time, since the streams' offsets (log time less header stamp) are over a second apart"
    return True, "header stamps" + ", and log time where there is no header" * (len(stamped) < len(tracks))


def _joined(
    taken: Sequence[tuple[Track, np.ndarray]], parts: Sequence[str], dimensions: Mapping[str, tuple[str, ...]]
) -> tuple[np.ndarray, list[str] | None]:
    """Returns a field's numbers in the order of `dimensions`, and their names."""
    columns, labels = [], []
    for part in parts:
        found = {
            name: values[:, at] for track, values in taken if track.part == part for at, name in enumerate(track.names)
        }
        order = dimensions.get(part) or sorted(found, key=lambda name: (len(name), name))
        if set(order) != set(found):
            raise Error(
                f"{part} has {listed(list(found), most=30)} here, but {listed(order, most=30)} in the first log. "
                "Choose what all logs have, by name, or build the two kinds apart."
            )
        columns += [found[name] for name in order]
        labels += [(part, name) for name in order]
    if len(labels) == 1 and not labels[0][1]:
        return columns[0], None
    if len(parts) == 1 and all(name.startswith("[") and name.endswith("]") for _, name in labels):
        return np.stack(columns, axis=1), None
    whole = [part + ("." + name if name[:1].strip("[") else name) for part, name in labels]
    short = [
        name if name[:1].strip("[") else full.rpartition(".")[2] for (_, name), full in zip(labels, whole, strict=True)
    ]
    return np.stack(columns, axis=1), short if len(set(short)) == len(short) else whole
