"""What makes a dataset unfit to train on: dead cameras, bad numbers and repeated episodes."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec
import numpy as np

from robo_datasets import progress
from robo_datasets.checking import camera_faults
from robo_datasets.checking.survey import Dimensions, Survey, as_matrix
from robo_datasets.errors import counted, listed
from robo_datasets.store import roles
from robo_datasets.store.dataset import Dataset

Kind = Literal["shared", "duplicate", "nan", "blank", "frozen", "outlier", "constant", "sampled"]

_FAR = 10  # An outlier lies this many widths of the usual range beyond that range.
_FAR_EPISODE = 50  # The same for a whole episode, which may rightly be the only one to use a joint.
_CAMERA_FAULTS: dict[camera_faults.Fault, tuple[Kind, str]] = {
    "black": ("blank", "is black"),
    "blank": ("blank", "shows one flat colour"),
    "partly blank": ("blank", "has blank frames"),
    "frozen": ("frozen", "shows one unchanging picture"),
    "partly frozen": ("frozen", "holds one picture for a quarter or more of the steps"),
}


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """One fault. Kind "sampled" is none: it says that the dataset was too large to look at every episode's frames."""

    kind: Kind
    field: str = ""  # Empty where it concerns whole episodes.
    text: str  # Stands alone: it names the field.
    episodes: tuple[int, ...]  # Each `episode_index`, ascending.
    dimensions: tuple[str, ...] = ()


def find(dataset: Dataset) -> list[Finding]:
    """Checks every number of a dataset and a sample of its frames. The gravest findings come first."""
    return examine(Survey(dataset, dataset.select().tolist()))


def examine(survey: Survey) -> list[Finding]:
    """As `find`, for the episodes of a survey."""
    signals = [each for each in survey.vectors.values() if roles.is_signal(each.field)]
    return [
        *_repeats(survey),
        *_non_finite(survey),
        *_cameras(survey),
        *(finding for each in signals for finding in _outliers(survey, each)),
        *(finding for each in signals for finding in _constants(survey, each)),
    ]


def _indices(dataset: Dataset, episodes: Iterable[int]) -> tuple[int, ...]:
    return tuple(dataset.episode_indices[sorted(episodes)].tolist())


def _repeats(survey: Survey) -> Iterator[Finding]:
    dataset = survey.dataset
    shared: dict[tuple[str, ...], list[list[int]]] = defaultdict(list)
    duplicates = []
    for group in _identical(survey):
        sides = Counter(map(dataset.split_of, group))
        if len(sides) > 1:
            shared[tuple(split for split in dataset.splits if split in sides)].append(group)
        copies = ([episode for episode in group if dataset.split_of(episode) == side] for side in sides)
        duplicates += [each for each in copies if len(each) > 1]

    def examples(groups: list[list[int]]) -> str:
        sets = [" = ".join(map(str, _indices(dataset, each[:4]))) + " = ..." * (len(each) > 4) for each in groups[:3]]
        return listed(sets, total=len(groups))

    for splits, groups in shared.items():
        episodes = [episode for group in groups for episode in group]
        is_all = len(episodes) == len(dataset.select("+".join(splits)))
        text = f"Splits {' and '.join(splits)} {'are identical: they ' * is_all}share {counted(len(groups), 'episode')}"
        yield Finding(kind="shared", text=f"{text} ({examples(groups)}).", episodes=_indices(dataset, episodes))
    if duplicates:
        episodes = [episode for group in duplicates for episode in group]
        text = f"{len(episodes):,} episodes have a duplicate in their own split ({examples(duplicates)})."
        yield Finding(kind="duplicate", text=text, episodes=_indices(dataset, episodes))


def _identical(survey: Survey) -> Iterator[list[int]]:
    """Yields groups of episodes with equal numbers and equal sampled frames, which are compared as stored."""
    dataset = survey.dataset
    cameras = roles.cameras(dataset)
    if not cameras and not any(map(roles.is_signal, roles.numbers(dataset))):
        return
    by_frames = defaultdict(list)
    alike = [(group[0], episode) for group in survey.alike for episode in group]
    for first, episode in progress.bar("Duplicates", total=len(alike), unit="episodes", over=alike):
        steps = roles.spread(int(dataset.lengths[episode]), camera_faults.FRAMES_PER_EPISODE)
        fetched = dataset.fetch([(episode, camera.name, step, step + 1) for camera in cameras for step in steps])
        digest = hashlib.sha256(b"".join(data for runs in fetched for data, *_ in runs))
        by_frames[first, digest.digest()].append(episode)
    yield from (group for group in by_frames.values() if len(group) > 1)


def _non_finite(survey: Survey) -> Iterator[Finding]:
    for name, counts in survey.non_finite.items():
        values, episodes = counted(sum(counts.values()), "NaN or infinite value"), counted(len(counts), "episode")
        text = f"{name} holds {values} in {episodes}."
        yield Finding(kind="nan", field=name, text=text, episodes=_indices(survey.dataset, counts))


def _cameras(survey: Survey) -> Iterator[Finding]:
    dataset = survey.dataset
    seen = camera_faults.sample(dataset, survey.episodes)
    among = counted(len(seen), "sampled episode" if len(seen) < len(survey.episodes) else "episode")
    for (name, fault), episodes in sorted(camera_faults.scan(dataset, seen).items()):
        kind, phrase = _CAMERA_FAULTS[fault]
        text = f"{name} {phrase} in {len(episodes):,} of {among}."
        yield Finding(kind=kind, field=name, text=text, episodes=_indices(dataset, episodes))
    if len(seen) < len(survey.episodes):
        text = f"Cameras were checked in {len(seen):,} evenly spaced episodes of {len(survey.episodes):,}."
        yield Finding(kind="sampled", text=text, episodes=_indices(dataset, seen))


def _constants(survey: Survey, seen: Dimensions) -> Iterator[Finding]:
    constant = np.flatnonzero(seen.low == seen.high)
    if len(constant) and survey.steps > 1:
        labels = roles.labels(seen.field)
        values = listed([f"{labels[number]} (always {seen.low[number]:.6g})" for number in constant])
        yield Finding(
            kind="constant",
            field=seen.field.name,
            text=f"{seen.field.name} has {counted(len(constant), 'constant dimension')}: {values}.",
            episodes=_indices(survey.dataset, survey.episodes),
            dimensions=tuple(labels[number] for number in constant),
        )


def _outliers(survey: Survey, seen: Dimensions) -> Iterator[Finding]:
    dataset, field = survey.dataset, seen.field
    low, high = np.array([*map(_fences, seen.samples(), seen.episode_extremes())]).T
    wild = np.flatnonzero((seen.low < low) | (seen.high > high))
    if not len(wild):
        return
    counts = {}
    for episode in progress.bar("Outliers", total=len(survey.episodes), unit="episodes", over=survey.episodes):
        matrix = as_matrix(field, dataset.read(episode, field.name))
        if count := int(((matrix < low) | (matrix > high)).sum()):
            counts[episode] = count
    labels = roles.labels(field)
    worst = np.where(low - seen.low > seen.high - high, seen.low, seen.high)
    limit = np.where(worst < low, low, high)
    reached = listed([f"dimension {labels[n]} reaches {worst[n]:.4g} (limit {limit[n]:.3g})" for n in wild], most=4)
    yield Finding(
        kind="outlier",
        field=field.name,
        text=f"{field.name} has {counted(sum(counts.values()), 'value')} far outside the usual range: {reached}.",
        episodes=_indices(dataset, counts),
        dimensions=tuple(labels[number] for number in wild),
    )


def _fences(values: np.ndarray, extremes: np.ndarray) -> tuple[float, float]:
    """Returns one dimension's bounds, beyond which a value is an outlier.

    Percentiles of the steps catch spikes. Percentiles of the episodes' extremes catch an episode in other units,
    which may hold too many of the steps for the first to see.
    """
    fences = [(-np.inf, np.inf)]
    if len(values) >= 20:
        low, high = np.quantile(values, 0.01, method="higher"), np.quantile(values, 0.99, method="lower")
        width = (high - low) or max(abs(high), 1)  # A switch that is rarely on is no outlier.
        fences.append((low - _FAR * width, high + _FAR * width))
    if extremes.shape[1] >= 4:
        low, high = np.quantile(extremes[0], 0.1, method="higher"), np.quantile(extremes[1], 0.9, method="lower")
        width = max(high - low, abs(low), abs(high), 1)
        fences.append((low - _FAR_EPISODE * width, high + _FAR_EPISODE * width))
    return max(low for low, _ in fences), min(high for _, high in fences)
