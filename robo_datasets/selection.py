"""How commands and functions name episodes and fields."""

import dataclasses
import operator
import re
from collections.abc import Collection, Iterable

import numpy as np

from robo_datasets.errors import SetupError, counted, unknown

EpisodeChoice = str | int | Iterable[int]


@dataclasses.dataclass(frozen=True)
class EpisodeRanges:
    """A set of `episode_index` values, as half-open ranges. A stop of None runs to the last episode."""

    ranges: tuple[tuple[int, int | None], ...]

    @classmethod
    def parse(cls, choice: EpisodeChoice) -> "EpisodeRanges":
        """Reads text such as "0:3,7,100:", one number, or any iterable of numbers."""
        if isinstance(choice, str):
            ranges = [_parse_range(part) for part in choice.split(",")]
        else:
            numbers = map(operator.index, choice if isinstance(choice, Iterable) else [choice])
            ranges = [(number, number + 1) for number in numbers]
        if not ranges or any(start < 0 or (stop is not None and stop <= start) for start, stop in ranges):
            raise SetupError(f"episodes={choice!r} is empty or negative. Give indices from 0, as in 0:3,7.")
        return cls(tuple(sorted(set(ranges), key=lambda span: (span[0], span[1] or 0))))

    def mask(self, indices: np.ndarray, *, where: str) -> np.ndarray:
        """Marks the chosen entries of the ascending `indices`.

        A range may reach past them, as a slice may, but each range and single number must find an episode.
        """
        chosen = np.zeros(len(indices), bool)
        for start, stop in self.ranges:
            first, last = np.searchsorted(indices, [min(start, 2**62), min(stop or 2**62, 2**62)])
            if first == last:
                span = f", numbered {indices[0]} to {indices[-1]}" if len(indices) else ""
                raise SetupError(
                    f"No episode {EpisodeRanges(((start, stop),))} in {where}, which has "
                    f"{counted(len(indices), 'episode')}{span}. Choose among those."
                )
            chosen[first:last] = True
        return chosen

    def __str__(self) -> str:
        """Returns one spelling for each set, so that "0,1,2" and "0:3" compare equal."""
        merged: list[tuple[int, int | None]] = []
        for start, stop in self.ranges:
            last = merged[-1][1] if merged else -1
            if last is not None and start > last:
                merged.append((start, stop))
            else:
                merged[-1] = (merged[-1][0], None if last is None or stop is None else max(last, stop))
        return ",".join(str(start) if stop == start + 1 else f"{start}:{stop or ''}" for start, stop in merged)


def _parse_range(text: str) -> tuple[int, int | None]:
    if match := re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*", text):
        return int(match[1] or 0), int(match[2]) if match[2] else None
    if text.strip().isdecimal():
        return int(text), int(text) + 1
    raise SetupError(f"Cannot read {text!r} as episodes. Give indices and ranges, as in 0:3,7.")


def covers(name: str, field: str) -> bool:
    """Tells whether `name` is the field itself or a group above it, as "observation" is."""
    return field == name or field.startswith(name + "/")


def choose_fields(names: Iterable[str], available: Collection[str], *, where: str) -> list[str]:
    """Expands field and group names into fields, in the order asked for."""
    chosen: dict[str, None] = {}
    for name in [names] if isinstance(names, str) else names:
        found = [field for field in available if covers(name, field)]
        if not found:
            raise unknown("field", name, available, where=where)
        chosen.update(dict.fromkeys(found))
    return list(chosen)
