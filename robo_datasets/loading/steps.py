"""Reads scattered steps of many episodes straight into arrays, decoding each step once."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from robo_datasets.store.codecs import frames
from robo_datasets.store.dataset import Dataset, Request, Run, decode_runs, encoded_frames
from robo_datasets.store.fields import Field
from robo_datasets.store.wire import Malformed


@dataclasses.dataclass(frozen=True, slots=True)
class Wanted:
    """Asks for step `steps[i]` of episode `episodes[i]` in `out[rows[i]]`. Frames are resized to fit `out`."""

    field: Field
    episodes: np.ndarray
    steps: np.ndarray
    out: np.ndarray
    rows: np.ndarray

    def narrowed(self, keep: np.ndarray) -> "Wanted":
        return Wanted(self.field, self.episodes[keep], self.steps[keep], self.out, self.rows[keep])


class _Plan:
    """The fewest runs of steps that hold what is wanted of one field."""

    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted
        # The shift leaves more than a block between one episode's last step and the next one's first.
        keys, self._first_use, self._distinct = np.unique(
            wanted.episodes << 33 | wanted.steps, return_index=True, return_inverse=True
        )
        opens = np.ones(len(keys), bool)
        opens[1:] = keys[1:] - keys[:-1] > wanted.field.block_steps
        closes = np.append(opens[1:], True)
        episodes, steps = wanted.episodes[self._first_use], wanted.steps[self._first_use]
        starts, stops = steps[opens], steps[closes] + 1
        self.requests: list[Request] = list(
            zip(episodes[opens].tolist(), itertools.repeat(wanted.field.name), starts.tolist(), stops.tolist())
        )
        self._places = steps + (np.cumsum(stops - starts) - stops)[np.cumsum(opens) - 1]  # In the runs, end to end.

    def deliver(self, runs: Sequence[Run]) -> None:
        field, out, rows = self._wanted.field, self._wanted.out, self._wanted.rows
        if field.is_camera:
            decoded = rows[self._first_use]
            frames.decode_into(field, encoded_frames(runs), out, decoded)
            repeats = decoded[self._distinct] != rows
            out[rows[repeats]] = out[decoded[self._distinct[repeats]]]
            return
        values = decode_runs(field, runs)
        if field.is_text:  # An instruction repeats at every step: keep one copy.
            seen: dict[str, str] = {}
            values.flat[:] = [seen.setdefault(text, text) for text in values.flat]
        out[rows] = values[self._places[self._distinct]]


def read_into(dataset: Dataset, wanted: Sequence[Wanted]) -> None:
    """Serves all of `wanted` with one round of file access."""
    plans = [_Plan(each) for each in wanted if len(each.rows)]
    if not plans:
        return
    fetched = iter(dataset.fetch([request for plan in plans for request in plan.requests]))
    for plan in plans:
        try:
            plan.deliver([run for runs in itertools.islice(fetched, len(plan.requests)) for run in runs])
        except Malformed:
            for request in plan.requests:
                dataset.read_many([request])  # Alone, the one at fault raises an error that names its episode.
            raise
