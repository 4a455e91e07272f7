"""Lists a source, and narrows it to the episodes to build."""

import dataclasses
import functools
import hashlib
from collections import Counter
from collections.abc import Iterator

import numpy as np
from upath import UPath

from robo_datasets import files, limits
from robo_datasets.building.convert import splits
from robo_datasets.building.options import BuildOptions
from robo_datasets.building.recipe import Recipe, needs_source
from robo_datasets.errors import Error, SetupError, counted, listed
from robo_datasets.selection import EpisodeRanges
from robo_datasets.sources.episode import EpisodeRef
from robo_datasets.sources.reader import Reader
from robo_datasets.store.manifest import Note, Skipped


@dataclasses.dataclass(frozen=True)
class Listing:
    """The episodes to build, in source order, as parallel columns: a million of them must stay small."""

    refs: list[EpisodeRef]
    indices: list[int]
    splits: list[str]
    fingerprints: list[str]
    skipped: list[Skipped]  # Known to be bad without reading them.
    notes: list[Note]
    learned: dict[str, object]  # What `list_episodes` set on the recipe, which may shape every episode.

    def identity(self, position: int) -> bytes:
        """Returns bytes that change whenever the episode's record might."""
        ref = self.refs[position]
        return repr((ref.id, ref.location, self.indices[position], self.fingerprints[position])).encode()

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr([skip.episode_id for skip in self.skipped]).encode())
        for position, split in enumerate(self.splits):
            digest.update(self.identity(position) + split.encode())
        return digest.hexdigest()


def _list_all(recipe: Recipe, source: UPath | None) -> list[EpisodeRef]:
    if source is not None and source.protocol != "hf" and not source.exists():
        raise SetupError(f"The source {source} does not exist. Check the path.")
    try:
        refs = list(recipe.list_episodes(source))
    except (AttributeError, TypeError) as error:
        if source is None and "NoneType" in str(error):  # Only a builder that ignores its source may go without.
            raise needs_source(recipe.name) from error
        raise
    if not refs:
        raise SetupError(f"No episodes were found in {source}. Check that this is the source of {recipe.name}.")
    limits.check(f"episodes in {source}", len(refs), limits.EPISODES)
    if not all(isinstance(ref, EpisodeRef) and isinstance(ref.id, str) for ref in refs):
        raise SetupError("list_episodes must return rd.EpisodeRef objects, each with text as its id.")
    if len({ref.id for ref in refs}) < len(refs):
        repeated = [name for name, count in Counter(ref.id for ref in refs).items() if count > 1]
        raise SetupError(f"Several episodes in {source} share an id: {listed(repeated)}. Give each a name of its own.")
    return refs


def choose(recipe: Recipe, source: UPath | None, options: BuildOptions) -> Listing:
    """Readies the recipe for reading, and returns the episodes that the options ask for."""
    recipe.options, recipe.notes = options, []
    before = dict(vars(recipe))
    refs = _list_all(recipe, source)
    # A reader's fingerprints already cover what it knows.
    learned = {k: v for k, v in vars(recipe).items() if v is not before.get(k) and not isinstance(v, Reader)}
    indices = np.fromiter((i if ref.index is None else ref.index for i, ref in enumerate(refs)), np.int64, len(refs))
    if indices[0] < 0 or (np.diff(indices) <= 0).any():
        raise SetupError(
            f"The episode indices of {source} do not rise from 0 or more. List each episode once, in order."
        )
    chosen = np.ones(len(refs), bool)
    if options.episodes:
        chosen = EpisodeRanges.parse(options.episodes).mask(indices, where=str(source))

    bad = [position for position in np.flatnonzero(chosen).tolist() if refs[position].error]
    if bad and (not options.skip_bad or len(bad) == chosen.sum()):
        raise _unreadable(refs, indices, chosen, bad)
    skipped = [Skipped(refs[position].id, int(indices[position]), str(refs[position].error)) for position in bad]
    chosen[bad] = False
    refs, indices = [refs[position] for position in np.flatnonzero(chosen)], indices[chosen]

    sides, notes = splits.assign(refs, options)
    if options.max_examples_per_split:
        kept, taken = [], Counter[str]()
        for position, side in enumerate(sides):
            taken[side] += 1
            if taken[side] <= options.max_examples_per_split:
                kept.append(position)
        refs, indices, sides = [refs[i] for i in kept], indices[kept], [sides[i] for i in kept]
    notes = [Note("warning", text) for text in recipe.notes] + notes
    return Listing(refs, indices.tolist(), sides, list(_fingerprints(refs, source)), skipped, notes, learned)


def _unreadable(refs: list[EpisodeRef], indices: np.ndarray, chosen: np.ndarray, bad: list[int]) -> Error:
    first = refs[bad[0]]
    message = f"episode {first.id!r}: {first.error}"
    good = np.setdiff1d(np.flatnonzero(chosen), bad)
    if len(bad) > 1:
        message += f" In all, {len(bad):,} of {counted(int(chosen.sum()), 'episode')} cannot be read."
    if not len(good):
        return Error(message)
    readable = str(EpisodeRanges.parse(indices[good].tolist()))
    choice = f"--episodes {readable}" if len(readable) < 60 else "--episodes"
    return Error(f"{message} To build the rest, pass --skip-bad or {choice}.")


def _fingerprints(refs: list[EpisodeRef], source: UPath | None) -> Iterator[str]:
    @functools.cache
    def of_source() -> str:
        return "" if source is None else files.fingerprint(source)

    @functools.lru_cache(maxsize=16)
    def of_file(location: str) -> str:
        try:
            return files.fingerprint(location) if location else of_source()
        except (OSError, ValueError):  # The location is no file, so any change to the source must count.
            return of_source()

    return (of_file(ref.file) if ref.fingerprint is None else ref.fingerprint for ref in refs)
