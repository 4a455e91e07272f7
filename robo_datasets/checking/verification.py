"""`rd.verify`: proves that a built dataset is whole, and that it equals its source."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import loky

from robo_datasets import files, progress
from robo_datasets.building import catalogue
from robo_datasets.building.convert import comparison, listing
from robo_datasets.building.convert.faults import BadEpisode
from robo_datasets.building.formats import Recording
from robo_datasets.building.options import BuildOptions, check_positive
from robo_datasets.building.recipe import Recipe
from robo_datasets.checking import audit
from robo_datasets.errors import Error, SetupError, counted, listed
from robo_datasets.sources import detect
from robo_datasets.store import locate
from robo_datasets.store.dataset import Dataset, read_manifest
from robo_datasets.store.manifest import Manifest

_FAULTS_SHOWN = 30
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Verification:
    """What a successful `verify` checked. It prints as the command's report."""

    name: str
    shards: int
    episodes: int
    steps: int
    warnings: tuple[str, ...]
    source: str | None = None
    worst_psnr_db: dict[str, float] = dataclasses.field(default_factory=dict)  # Of each camera stored lossily.

    def __str__(self) -> str:
        counts = f"{counted(self.episodes, 'episode')} and {counted(self.steps, 'step')}"
        lines = [f"Verified {self.name}: {counts} in {counted(self.shards, 'shard')}."]
        if self.source:
            lines.append(f"Every value and frame equals {self.source}, after the conversions that `info` lists.")
        for camera, psnr in self.worst_psnr_db.items():
            lines.append(
                f"  {camera} is lossy: each frame is the JPEG of its own source frame, at {psnr:.1f} dB or more."
            )
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def verify(
    name: files.Location,
    *,
    source: files.Location | None = None,
    data_dir: files.Location | None = None,
    workers: int | None = None,
) -> Verification:
    """Checks every byte of a built dataset, and with `source` every value. Raises `rd.Error` listing any faults."""
    check_positive("workers", workers)
    workers = workers or loky.cpu_count()
    folder = locate.find(name, data_dir)
    manifest = read_manifest(folder)
    shards = manifest.shards
    faults = list(audit.audit_documents(manifest, files.path(manifest.shard_folder or folder)))
    with progress.bar("Checking", total=sum(shard.bytes for shard in shards), unit="B") as bar:
        audits = list(_each(lambda shard: audit.audit_shard(manifest, shard, folder, bar.update), shards, workers))
    faults += [fault for each in audits for fault in each.faults]
    sides = [split for split, its_shards in manifest.splits.items() for _ in its_shards]
    shared, warnings = _repeats(
        [(split, *episode) for split, a in zip(sides, audits, strict=True) for episode in a.episodes]
    )
    _raise_any([*faults, *shared], manifest, "Copy the dataset again, or rebuild it with --overwrite.")

    episodes, steps = sum(shard.episodes for shard in shards), sum(shard.steps for shard in shards)
    result = Verification(manifest.full_name, len(shards), episodes, steps, tuple(warnings))
    if source is None:
        return result
    shard_files = {index: shard.file for shard, a in zip(shards, audits, strict=True) for index, _, _ in a.episodes}
    faults, worst = _compare(Dataset(folder), source, shard_files, workers)
    _raise_any(faults, manifest, "If the source is right, rebuild the dataset with --overwrite.")
    return dataclasses.replace(result, source=str(files.canonical(source)), worst_psnr_db=worst)


def _each(function: Callable[[Any], T], items: Iterable[Any], workers: int) -> Iterator[T]:
    pool = ThreadPoolExecutor(workers)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def _raise_any(faults: list[str], manifest: Manifest, remedy: str) -> None:
    if faults:
        more = [f"and {len(faults) - _FAULTS_SHOWN:,} more"] if len(faults) > _FAULTS_SHOWN else []
        lines = "".join(f"\n  {line}" for line in [*faults[:_FAULTS_SHOWN], *more])
        raise Error(f"{manifest.full_name} has {counted(len(faults), 'fault')}:{lines}\n{remedy}")


def _repeats(episodes: list[tuple[str, int, str, bytes]]) -> tuple[list[str], list[str]]:
    """Returns a fault for each episode stored twice, and a warning if the source put equal ones in two splits."""
    faults, copies = [], []
    first_seen: dict[object, str] = {}
    for split, index, episode_id, content in episodes:
        if earlier := first_seen.get(episode_id) or first_seen.get(index):
            faults.append(f"episode {index} ({episode_id!r}) is stored in {earlier!r} and again in {split!r}")
        first_seen[episode_id] = first_seen[index] = split
        if first_seen.setdefault(content, split) != split:
            copies.append(episode_id)
    warning = f"the steps of {counted(len(copies), 'episode')} are also in another split: {listed(copies)}"
    return faults, [warning] if copies else []


def _recipe(manifest: Manifest, dataset: Dataset) -> Recipe:
    origin = manifest.source
    if origin.format in {reader.FORMAT for reader in detect.readers()}:
        return Recording(data_dir=dataset.folder)
    if origin.builder is None:
        raise SetupError(f"{dataset.name} ({origin.format}) was not read from a recording. Verify it without --source.")
    if builder := catalogue.registered(origin.builder, dataset.folder):
        return builder
    raise SetupError(f"Reading the source needs the builder of {origin.builder!r}. Add --imports MODULE, or import it.")


def _compare(
    dataset: Dataset, source: files.Location, shard_files: dict[int, str], workers: int
) -> tuple[list[str], dict[str, float]]:
    manifest = dataset.manifest
    recipe = _recipe(manifest, dataset)
    fresh = listing.choose(recipe, files.canonical(source), BuildOptions.parse(**manifest.options))
    in_source = {ref.id: number for number, ref in enumerate(fresh.refs)}
    ids = [dataset.metadata(position)["episode_id"] for position in range(len(dataset))]
    unexpected = in_source.keys() - {*ids, *(skipped.episode_id for skipped in manifest.skipped)}
    faults = [f"episode {name!r} is in the source but not in the dataset" for name in in_source if name in unexpected]

    def compare_run(positions: range) -> list[dict[str, float] | str]:
        outcomes: list[dict[str, float] | str] = []
        for position in positions:
            number = in_source.get(ids[position])
            try:
                if number is None:
                    raise BadEpisode(f"episode {ids[position]!r} is in the dataset but cannot be read from the source")
                stored = (int(dataset.episode_indices[position]), dataset.split_of(position))
                if stored != (listed_as := (fresh.indices[number], fresh.splits[number])):
                    raise BadEpisode(f"episode {ids[position]!r} has the index and split {stored}, not {listed_as}")
                outcomes.append(comparison.compare(dataset, position, recipe, fresh.refs[number]))
            except BadEpisode as error:
                outcomes.append(f"{shard_files[int(dataset.episode_indices[position])]}, {error}")
            bar.update()
        return outcomes

    worst: dict[str, float] = {}
    size = min(8, -(-len(dataset) // workers))  # Neighbours share chunks and videos, so each thread takes a few.
    runs = [range(start, min(start + size, len(dataset))) for start in range(0, len(dataset), size)]
    with progress.bar("Comparing", total=len(dataset), unit="episodes") as bar:
        for outcome in (outcome for run in _each(compare_run, runs, workers) for outcome in run):
            if isinstance(outcome, str):
                faults.append(outcome)
            else:
                worst |= {camera: min(psnr, worst.get(camera, math.inf)) for camera, psnr in outcome.items()}
    return faults, worst
