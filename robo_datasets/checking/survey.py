"""One pass over the numbers of a dataset, in bounded memory, for its findings and its distributions."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from robo_datasets import progress
from robo_datasets.checking import timing
from robo_datasets.editing.idle import moving_steps
from robo_datasets.store import roles
from robo_datasets.store.dataset import Dataset
from robo_datasets.store.fields import Field

_SAMPLE_STEPS = 250_000
_SAMPLE_VALUES = 16_000_000
_SAMPLE_EPISODES = 2_000


def as_matrix(field: Field, values: np.ndarray) -> np.ndarray:
    """Returns a column as float64 [steps, dimensions], with NaN for every value that is not finite."""
    matrix = values.reshape(-1, field.size).astype(np.float64)
    matrix[np.isinf(matrix)] = np.nan
    return matrix


class Dimensions:
    """What was seen of one vector field. Arrays end in [dimensions], and are NaN where nothing was finite."""

    def __init__(self, field: Field) -> None:
        self.field = field
        self.low = self.high = np.full(field.size, np.nan)  # Over every step.
        self._steps = [np.empty((0, field.size))]
        self._extremes = [np.empty((0, 2, field.size))]

    def add(self, matrix: np.ndarray, *, sampled_steps: np.ndarray, is_sampled_episode: bool) -> None:
        low, high = np.fmin.reduce(matrix, initial=np.nan), np.fmax.reduce(matrix, initial=np.nan)
        self.low, self.high = np.fmin(self.low, low), np.fmax(self.high, high)
        if sampled_steps.any():
            self._steps.append(matrix[sampled_steps])
        if is_sampled_episode:
            self._extremes.append(np.array([[low, high]]))

    def samples(self) -> Iterator[np.ndarray]:
        """Yields each dimension's finite values at the sampled steps."""
        return (values[~np.isnan(values)] for values in np.concatenate(self._steps).T)

    def episode_extremes(self) -> Iterator[np.ndarray]:
        """Yields each dimension's least and greatest value in the sampled episodes, [2, episodes]."""
        return (pairs[:, ~np.isnan(pairs[0])] for pairs in np.concatenate(self._extremes).T)


class Survey:
    """Reads every number of some episodes, given by position, and keeps a seeded sample of the steps.

    Attributes:
      vectors: The dimensions of each field that is narrow enough to have its own.
      non_finite: For each field that has any, the NaN and infinite values in each episode.
      alike: Groups of episodes, with steps, whose signals are equal bit for bit.
      moving: The steps of each episode over which the robot moves.
      other_rates: The true rate of each episode whose clock contradicts the declared one.
      echoes: By action field and observed field, the dimensions in each episode that equal the next observation.
    """

    def __init__(self, dataset: Dataset, episodes: Sequence[int]) -> None:
        self.dataset, self.episodes = dataset, episodes
        self.vectors = {field.name: Dimensions(field) for field in roles.vectors(dataset)}
        self.non_finite: dict[str, dict[int, int]] = defaultdict(dict)
        self.moving: dict[int, range] = {}
        self.other_rates: dict[int, float] = {}
        self.echoes: dict[tuple[str, str], dict[int, list[int]]] = defaultdict(dict)
        self.clock = timing.clock(dataset)
        self.steps = int(dataset.lengths[episodes].sum())
        self.sampled_steps = 0

        width = sum(each.field.size for each in self.vectors.values())
        share = min(_SAMPLE_STEPS, _SAMPLE_VALUES / max(width, 1)) / max(self.steps, 1)
        sampled_episodes = set(roles.spread(len(episodes), _SAMPLE_EPISODES))
        random = np.random.default_rng(0)
        fields = [field for field in roles.numbers(dataset) if field.name not in roles.BOUNDARY_FLAGS]
        by_digest = defaultdict(list)
        for number, episode in enumerate(progress.bar("Numbers", episodes, unit="episodes")):
            sampled = random.random(dataset.lengths[episode]) < share
            self.sampled_steps += int(sampled.sum())
            digest = hashlib.sha256(str(len(sampled)).encode())
            read = dataset.read_many([(episode, field.name, 0, len(sampled)) for field in fields])
            for field, values in zip(fields, read, strict=True):
                if roles.is_signal(field):
                    digest.update(values.tobytes())
                if count := values.size - int(np.isfinite(values).sum()):
                    self.non_finite[field.name][episode] = count
                if field.name in self.vectors:
                    self.vectors[field.name].add(
                        as_matrix(field, values), sampled_steps=sampled, is_sampled_episode=number in sampled_episodes
                    )
            if len(sampled):
                by_digest[digest.digest()].append(episode)
                self._time(episode, {field.name: values for field, values in zip(fields, read, strict=True)})
        self.alike = [group for group in by_digest.values() if len(group) > 1]

    def _time(self, episode: int, columns: dict[str, np.ndarray]) -> None:
        self.moving[episode] = range(self.dataset.lengths[episode])[moving_steps(columns)]
        declared = self.dataset.manifest.rate_hz
        if self.clock and declared and (rate_hz := timing.other_rate(columns[self.clock.name], declared)):
            self.other_rates[episode] = rate_hz
        for pair, dimensions in timing.echoes(columns, [each.field for each in self.vectors.values()]).items():
            self.echoes[pair][episode] = dimensions
