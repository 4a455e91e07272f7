"""Learns the features from the first episodes, and divides the listing into shards."""

import dataclasses
import hashlib
import importlib.metadata
import math
import operator
import pickle
import zlib
from collections import Counter
from collections.abc import Iterator

import numpy as np

from robo_datasets.building import code_identity
from robo_datasets.building.convert.episode import PreparedEpisode
from robo_datasets.building.convert.faults import BadEpisode, blaming
from robo_datasets.building.convert.listing import Listing
from robo_datasets.building.convert.spec import Spec
from robo_datasets.building.recipe import Recipe
from robo_datasets.errors import Error
from robo_datasets.sources.episode import EpisodeRef
from robo_datasets.store import features
from robo_datasets.store.manifest import FORMAT_VERSION, Note

_MIN_SHARDS = 16  # So that a small job still fills a machine.
_SMALL_SHARD_BYTES, _SMALL_SHARDS = 64 << 20, 1024  # Past this many, shards grow instead,
_LARGE_SHARD_BYTES = 1 << 30  # up to this size.
_VOTERS = 5
_UNKNOWN_STEPS = 500
_as_tuple = operator.attrgetter(*(field.name for field in dataclasses.fields(EpisodeRef)))


@dataclasses.dataclass(frozen=True)
class ShardPlan:
    """A run of one split's episodes. This is all that Beam carries."""

    key: str  # Changes whenever the shard's bytes might, so finished work is found by it.
    split: str
    count: int
    packed: bytes

    def episodes(self) -> Iterator[tuple[int, EpisodeRef]]:
        """Yields each episode's index and reference."""
        for index, values in pickle.loads(zlib.decompress(self.packed)):  # Made by the driver, never read from a file.
            yield index, EpisodeRef(*values)


@dataclasses.dataclass(frozen=True)
class Plan:
    spec: Spec
    shards: list[ShardPlan]
    estimated_bytes: int
    first_notes: list[Note]  # What one episode showed, for a dry run.


@dataclasses.dataclass(frozen=True)
class _Probe:
    spec: Spec
    steps: int
    step_bytes: int
    notes: list[Note]


def make(recipe: Recipe, listing: Listing, version: str) -> Plan:
    """Plans the shards. The result depends on the source and the options, never on the workers."""
    probe = _probe(recipe, listing)
    salt = _salt(recipe, listing, probe.spec, version)
    shards, total = [], 0
    sides = np.array(listing.splits, object)
    for split in sorted(set(listing.splits), key=lambda name: (name != "train", name)):
        positions = np.flatnonzero(sides == split)
        size = probe.step_bytes * sum(listing.refs[position].steps or probe.steps for position in positions)
        total += size
        for run in np.array_split(positions, min(recipe.options.num_shards or _shard_count(size), len(positions))):
            key = hashlib.sha256(salt + b"".join(map(listing.identity, run))).hexdigest()[:32]
            episodes = [(listing.indices[position], _as_tuple(listing.refs[position])) for position in run]
            shards.append(ShardPlan(key, split, len(run), zlib.compress(pickle.dumps(episodes), 1)))
    return Plan(probe.spec, shards, total, probe.notes)


def _shard_count(size: int) -> int:
    """Returns a power of two, so that repairing an episode seldom changes the count and voids finished shards."""
    wanted = max(_MIN_SHARDS, min(size / _SMALL_SHARD_BYTES, _SMALL_SHARDS), size / _LARGE_SHARD_BYTES)
    return 1 << math.ceil(math.log2(wanted))


def _salt(recipe: Recipe, listing: Listing, spec: Spec, version: str) -> bytes:
    """Returns what, beside its episodes, decides a shard's bytes."""
    code = code_identity.digest(type(recipe), code_only=True), code_identity.digest(listing.learned)
    options = recipe.options
    content = (options.allow_missing_chunks, options.image_format, options.resize, options.bgr, options.fields)
    return repr(
        (
            FORMAT_VERSION,
            importlib.metadata.version("robo_datasets"),
            version,
            recipe._origin(),
            code,
            content,
            spec.layout(),
        )
    ).encode()


def _probe(recipe: Recipe, listing: Listing) -> _Probe:
    """Takes the features from the first episode.

    With `skip_bad` the first few vote, so that one odd episode at the start does not get all the others skipped.
    """
    probes: list[_Probe] = []
    failures: list[BadEpisode] = []
    for ref in listing.refs:
        try:
            with blaming(ref):
                probes.append(_probe_episode(recipe, ref))
        except BadEpisode as error:
            if not recipe.options.skip_bad:
                raise error.with_hint() from error
            failures = failures or [error]
            continue
        [(layout, votes)] = Counter(probe.spec.layout() for probe in probes).most_common(1)
        if not recipe.options.skip_bad or votes > _VOTERS // 2 or len(probes) == _VOTERS:
            break
    if not probes:
        raise Error(f"No episode can be built. The first fault: {failures[0]}")
    return next(probe for probe in probes if probe.spec.layout() == layout)


def _probe_episode(recipe: Recipe, ref: EpisodeRef) -> _Probe:
    episode = PreparedEpisode(recipe, ref)
    spec = episode.infer_spec()
    for fields in (spec.fields, spec.metadata):
        features.nest(dict.fromkeys(field.name for field in fields))
    episode.conform(spec)
    for tensor in episode.tensors.values():
        tensor.take(0, 1)
    step_bytes = sum(tensor.step_bytes() for tensor in episode.tensors.values())
    step_bytes += sum(len(next(camera.encoded())) for camera in episode.cameras.values())
    return _Probe(spec, episode.length or _UNKNOWN_STEPS, step_bytes, episode.remarks.notes(ref.id))
