"""`rd.verify`: proves that a built dataset is whole, and that it equals its source."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import loky

from robo_datasets import files, progress
from robo_datasets.checking import audit
from robo_datasets.errors import Error, SetupError, counted, listed, names_keywords
from robo_datasets.options import Execution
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
        for camera, psnr in (item for item in self.worst_psnr_db.items() if item[1] < math.inf):
            lines.append(
                f"  {camera} is lossy: each frame is the encoding of its own source frame, at {psnr:.1f} dB or more."
            )
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


@names_keywords
def verify(
    name: files.Location,
    *,
    source: files.Location | Sequence[files.Location] | None = None,
    transform: Any = None,
    data_dir: files.Location | None = None,
    workers: int | None = None,
) -> Verification:
    """Checks every byte of a built dataset, and with `source` every value. Raises `rd.Error` listing any faults.

    `source` is one recording or a list. `transform` is needed only if the build's functions cannot be imported by name.
    """
    if transform and not source:
        raise SetupError("--transform has no effect without --source. Add that, or leave it out.")
    workers = Execution(workers=workers).workers or loky.cpu_count()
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
    if source is None or source == ():
        return result
    from robo_datasets.checking import against_source

    locations: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    found = against_source.compare(Dataset(folder), locations, transform, functools.partial(_each, workers=workers))
    _raise_any(found.faults, manifest, "If the source is right, rebuild the dataset with --overwrite.")
    places = ", ".join(str(files.canonical(location)) for location in locations)
    warnings += found.warnings
    return dataclasses.replace(result, source=places, worst_psnr_db=found.worst_psnr_db, warnings=tuple(warnings))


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
