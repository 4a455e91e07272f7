"""Tells which episodes of a source a dataset already holds, and lists those that it lacks."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from robo_datasets import files, progress
from robo_datasets.building import code_identity
from robo_datasets.building.convert import comparison, listing
from robo_datasets.building.convert.episode import PreparedEpisode, prepare
from robo_datasets.building.convert.faults import BadEpisode, blaming
from robo_datasets.building.convert.listing import Item, Listing
from robo_datasets.building.convert.reading import Reading
from robo_datasets.errors import Error, SetupError, counted, listed
from robo_datasets.options import Named, Options, flag, import_function
from robo_datasets.store import ledger
from robo_datasets.store.dataset import Dataset
from robo_datasets.store.ledger import LEFT_OUT, Part

_FOR_ONE_RUN = ("episodes", "exclude", "max_examples_per_split", "num_shards")
_MAY_DIFFER = (*_FOR_ONE_RUN, "skip_bad", "allow_missing_chunks", "trim_video", "source_rate", "rename", "transform")


@dataclasses.dataclass
class Held:
    """What a dataset has of one source already."""

    episodes: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)  # As in a `Part`.
    prefix: str = ""


def stored_options(part: Part, transform: tuple[Named, ...] | None, *, name: str) -> Options:
    """Returns the options that a part was built with. Its transforms are found by name, unless they are given."""
    options = dict(part.options)
    if names := options.pop("transform", None):
        recorded = part.source.code.get("transform")
        transform = (
            transform or code_identity.seen_transforms(recorded) or tuple(_imported(each, name) for each in names)
        )
        if code_identity.differs(recorded, code_identity.of_transforms(transform)):
            raise SetupError(
                f"{name} was built with the transform {listed(names)}, whose code or values have changed since. "
                "Restore them, or build the dataset again with --overwrite."
            )
    elif transform:
        raise SetupError(f"{name} was built with no transform. Leave --transform out, or build it with --overwrite.")
    return Options.parse(**options, transform=transform)


def _imported(function: str, dataset: str) -> Named:
    try:
        return Named(function, import_function(function))
    except SetupError as error:
        raise SetupError(
            f"{dataset} was built with {function}, which cannot be imported. Give it with --transform."
        ) from error


def options_for(parts: Sequence[Part], given: Options, locations: Sequence[Any], *, name: str) -> Options:
    """Returns the options of an append: those stored, and of those given the ones that may differ between sources."""
    paths = [str(files.canonical(location)) for location in locations if location is not None]
    part = next((part for part in reversed(parts) if part.source.path in paths), parts[0])
    stored, asked = stored_options(part, given.transform, name=name), given.given()
    if fixed := [key for key, value in asked.items() if key not in _MAY_DIFFER and value != getattr(stored, key)]:
        raise SetupError(
            f"{name} was built with another {listed([flag(key) for key in fixed])}, and an append uses the stored "
            "options. Leave that out, or build the dataset again with --overwrite."
        )
    changes: dict[str, Any] = dict.fromkeys(_FOR_ONE_RUN) | {k: v for k, v in asked.items() if k in _MAY_DIFFER}
    return dataclasses.replace(stored, **changes)


def lacking(dataset: Dataset, parts: Sequence[Part], readings: Sequence[Reading]) -> tuple[Listing, list[Held]]:
    """Lists the episodes to add. Refuses if one that the dataset holds has changed at its source."""
    options = readings[0].options
    ids = (part.prefix + name for part in parts for name, (index, _) in part.episodes.items() if index != LEFT_OUT)
    namer = listing.Namer(ids, dataset.episode_indices.tolist())
    new, excluded, holdings = [], [], []
    for number, reading in enumerate(readings):
        builders = (part.source for part in parts if part.source.builder == reading.origin("").builder)
        if any(code_identity.differs(each.code.get("builder"), reading.code.get("builder")) for each in builders):
            raise SetupError(
                f"The code of {reading.name} has changed since {dataset.name} was built. Pass --overwrite."
            )
        reading.source._stored = dataset.manifest
        items = listing.every_item(reading, number)
        chosen, barred = listing.choose(items, options, where=reading.name)
        held = _held(dataset, parts, reading, items)
        new += namer.name([item for item in chosen if item.ref.id not in held.episodes], reading, held.prefix)
        excluded += [item for item in barred if item.ref.id not in held.episodes]
        holdings.append(held)
    new.sort(key=lambda item: item.episode_index)
    return listing.complete(readings, new, excluded, options, is_new=False), holdings


def _held(dataset: Dataset, parts: Sequence[Part], reading: Reading, items: Sequence[Item]) -> Held:
    """At the same path an id names the same episode. Elsewhere, the source is a copy if an episode is equal."""
    path, held = str(reading.location or ""), Held()
    marks = dict(zip((item.ref.id for item in items), reading.marks([item.ref for item in items]), strict=True))
    here = [part for part in parts if part.source.path == path]
    known = {name: (part, *entry) for part in here for name, entry in part.episodes.items()}
    if dataset.manifest.ledger is None and here and _is_as_built(dataset, reading, items, here[0]):
        known = {name: (part, index, marks[name]) for name, (part, index, _) in known.items()}
    suspects: list[tuple[Item, list[tuple[Part, int]]]] = []
    for item in items:
        if entry := known.get(item.ref.id):
            held.episodes[item.ref.id], held.prefix = (entry[1], marks[item.ref.id]), entry[0].prefix
            candidates = [entry[:2]] if entry[2] != marks[item.ref.id] and not item.ref.error else []
        else:
            candidates = [(part, part.episodes[item.ref.id][0]) for part in parts if item.ref.id in part.episodes]
        if candidates := [(part, index) for part, index in candidates if index != LEFT_OUT]:
            suspects.append((item, candidates))

    originals: list[Part] = []
    unequal = []
    for item, candidates in progress.bar("Comparing", total=len(suspects), unit="episodes", over=suspects):
        outcomes = files.retried(functools.partial(compare_each, dataset, reading, item, candidates))
        for (part, index), outcome in zip(candidates, outcomes, strict=False):
            if not isinstance(outcome, str):
                held.episodes[item.ref.id] = index, marks[item.ref.id]
                originals += [] if any(part is each for each in originals) else [part]
        if all(isinstance(outcome, str) for outcome in outcomes):
            unequal += [(part, item, fault) for (part, _), fault in zip(candidates, outcomes, strict=True)]
    # A part from elsewhere is this source's too if they share an episode. So are the other parts from that path.
    related = {path, *(part.source.path for part in originals)}
    if changed := {
        item.ref.id: fault for part, item, fault in unequal if part.source.path in related and not item.ref.error
    }:
        raise SetupError(
            f"{counted(len(changed), 'episode')} of {dataset.name} changed at {path}, so nothing was added: "
            f"{listed([*changed])}. The first is {next(iter(changed.values()))} Restore them, or pass --overwrite in "
            "place of --append to build from the source as it is now. New recordings under old names need a folder "
            "of their own."
        )
    for part in (part for part in parts if part.source.path in related):
        held.prefix = held.prefix or part.prefix
        for name, (index, _) in part.episodes.items():
            if name in marks:
                held.episodes.setdefault(name, (index, marks[name]))
    return held


def _is_as_built(dataset: Dataset, reading: Reading, items: Sequence[Item], part: Part) -> bool:
    """With no ledger there is one fingerprint for all the episodes, which still spares reading them if it is equal."""
    old = [item for item in items if item.ref.id in part.episodes]
    if len(old) != len(dataset):
        return False
    marks = reading.fingerprints([item.ref for item in old])
    old = [item._replace(split=dataset.split_of(i), fingerprint=marks[i]) for i, item in enumerate(old)]
    return Listing([reading], old, list(dataset.manifest.skipped), [], []).fingerprint() == part.source.fingerprint


def compare_each(
    dataset: Dataset, reading: Reading, item: Item, candidates: Sequence[tuple[Part, int]]
) -> list[Mapping[str, float] | str]:
    """Compares an episode with stored ones until one is equal. Returns each difference, and then any worst PSNRs."""
    outcomes: list[Mapping[str, float] | str] = []
    episode = None
    for part, index in candidates:
        try:
            with blaming(item.ref):
                if episode is None or reading.options.transform:  # A transform sees the id and the index.
                    episode = prepare(reading, item._replace(id=part.prefix + item.ref.id, episode_index=index))
                if not isinstance(episode, PreparedEpisode):
                    raise Error(f"it is stored, but is now {episode.reason}.")
                position = int(np.searchsorted(dataset.episode_indices, index))
                return [*outcomes, comparison.compare(dataset, position, episode)]
        except BadEpisode as error:
            outcomes.append(str(error))
    return outcomes


def new_parts(found: Listing, holdings: Sequence[Held], dropped: set[int], skipped: set[int]) -> list[ledger.Part]:
    """Returns what the ledger gains from a build. Skipped episodes are not in it, so an append tries them again."""
    parts = []
    for number, (reading, held) in enumerate(zip(found.readings, holdings, strict=True)):
        items = [item for item in found.of_part(number) if item.episode_index not in skipped]
        marks = reading.marks([item.ref for item in items], [item.fingerprint for item in items])
        episodes = held.episodes | {item.ref.id: (LEFT_OUT, "") for item in found.excluded if item.part == number}
        for item, mark in zip(items, marks, strict=True):
            episodes[item.ref.id] = LEFT_OUT if item.episode_index in dropped else item.episode_index, mark
        prefix = items[0].id.removesuffix(items[0].ref.id) if items else held.prefix
        options = reading.options.as_json()
        parts.append(
            Part(source=reading.origin(found.fingerprint()), options=options, prefix=prefix, episodes=episodes)
        )
    return parts
