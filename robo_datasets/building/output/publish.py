"""Moves finished shards into the dataset's folder, with no need of an atomic rename.

A journal of the whole swap is written first, so any later run can complete it. `dataset_info.json` is removed before
the first move and written after the last, so a reader sees the old dataset, none, or the new one.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from google.protobuf import json_format
from tensorflow_datasets.core.proto import dataset_info_pb2

from robo_datasets import files
from robo_datasets.building.convert import notes
from robo_datasets.building.convert.listing import Listing
from robo_datasets.building.convert.plan import Plan
from robo_datasets.building.output.workspace import Receipt, Target
from robo_datasets.building.recipe import Recipe
from robo_datasets.errors import Error
from robo_datasets.store import features, manifest, records
from robo_datasets.store.manifest import DATASET_INFO, FEATURES, MANIFEST, Manifest, Note, Shard

_JOURNAL = "journal"


class _Journal(msgspec.Struct, frozen=True):
    moves: dict[str, tuple[str, int]]  # Each file's final name, with its name in the workspace and its size.
    documents: dict[str, str]  # Small files, in the order of writing.


def publish(
    target: Target, recipe: Recipe, source: manifest.Source, listing: Listing, plan: Plan, receipts: Sequence[Receipt]
) -> Manifest:
    """Publishes the shards, given the receipt of each planned one in turn."""
    moves: dict[str, tuple[str, int]] = {}
    splits: dict[str, tuple[Shard, ...]] = {}
    remarks = list(listing.notes)
    for split in dict.fromkeys(shard.split for shard in plan.shards):
        written = [r for s, r in zip(plan.shards, receipts, strict=True) if s.split == split and r.shard.records]
        if not written:
            remarks.append(Note("warning", f"every episode of {split!r} was skipped, so that split is not written"))
        for number, receipt in enumerate(written):
            name = f"{target.name}-{split}.tfrecord-{number:05d}-of-{len(written):05d}"
            shard = msgspec.structs.replace(receipt.shard, file=name, index_file=manifest.index_name(name))
            moves[shard.file] = (receipt.shard.file, shard.bytes)
            moves[shard.index_file] = (receipt.index_file, shard.index_bytes)
            splits[split] = (*splits.get(split, ()), shard)
    skipped = sorted([*listing.skipped, *(s for r in receipts for s in r.skipped)], key=lambda s: s.episode_index)
    if not splits:
        raise Error(f"No episode can be built. The first fault: {skipped[0].reason}")

    lossy = {name for receipt in receipts for name in receipt.lossy_cameras}
    built = Manifest(
        name=target.name,
        config=target.config,
        version=target.version,
        source=source,
        options=recipe.options.as_json(),
        rate_hz=None if recipe.RATE_HZ is None else float(recipe.RATE_HZ),
        robot=recipe.ROBOT,
        license=recipe.LICENSE,
        citation=recipe.CITATION,
        fields=tuple(msgspec.structs.replace(field, lossy=field.name in lossy) for field in plan.spec.fields),
        metadata_fields=plan.spec.metadata,
        non_finite=dict(sum((Counter(receipt.non_finite) for receipt in receipts), Counter())),
        notes=notes.merge([*remarks, *(note for receipt in receipts for note in receipt.notes)]),
        skipped=tuple(skipped),
        splits=splits,
    )
    spec = features.episode_features(features.connectors(built.fields), features.connectors(built.metadata_fields))
    documents = {
        FEATURES: json.dumps(json_format.MessageToDict(spec.to_proto()), indent=1, sort_keys=True),
        MANIFEST: manifest.to_json(built).decode(),
        DATASET_INFO: json.dumps(_dataset_info(built, recipe), indent=1, sort_keys=True),
    }
    files.write(target.workspace.folder / _JOURNAL, manifest.to_json(_Journal(moves, documents)))
    if not complete(target):
        raise Error(f"Files vanished from {target.workspace.folder} while publishing. Run the same command again.")
    return built


def is_pending(target: Target) -> bool:
    return (target.workspace.folder / _JOURNAL).is_file()


def complete(target: Target) -> bool:
    """Carries out the journal, from wherever it was cut off. Returns whether that published a dataset."""
    if not is_pending(target):
        return False
    work, folder = target.workspace.folder, target.folder
    journal = manifest.from_json(files.read_json(work / _JOURNAL), _Journal, where=work / _JOURNAL)
    waiting, placed = files.sizes(work), files.sizes(folder)
    is_whole = all(waiting.get(old, placed.get(new)) == size for new, (old, size) in journal.moves.items())
    if is_whole:
        files.make_folder(folder)
        files.remove(folder / DATASET_INFO)
        ours = re.compile(rf"{re.escape(target.name)}-.+\.tfrecord-\d+-of-\d+|robo_index\..+|\..+\.partial.*")
        stale = [folder / name for name in placed if ours.fullmatch(name) and name not in journal.moves]
        moves = [(work / old, folder / new) for new, (old, _) in journal.moves.items() if old in waiting]
        with ThreadPoolExecutor(1 if files.is_local(folder) else 32) as pool:
            list(pool.map(files.remove, stale))
            list(pool.map(lambda move: files.move(*move), moves))
        if target.config:
            _name_default_config(target)
        for name, text in journal.documents.items():
            files.write(folder / name, text.encode())
    files.remove(work / _JOURNAL)
    if is_whole:
        files.remove_folder(work)
    return is_whole


def _name_default_config(target: Target) -> None:
    """Lets TFDS open the dataset by its bare name where our builder is not imported."""
    file = target.data_dir / target.name / ".config" / "metadata.json"
    if not file.is_file():
        files.make_folder(file.parent)
        files.write(file, json.dumps({"default_config_name": target.config}).encode())


def _dataset_info(built: Manifest, recipe: Recipe) -> dict[str, Any]:
    info = dataset_info_pb2.DatasetInfo(
        name=built.name,
        version=built.version,
        config_name=built.config,
        description=recipe.DESCRIPTION,
        citation=built.citation,
        file_format="tfrecord",
        release_notes=getattr(recipe, "RELEASE_NOTES", None),
    )
    if recipe.HOMEPAGE:
        info.location.urls.append(recipe.HOMEPAGE)
    if built.license:
        info.redistribution_info.license = built.license
    framing = records.HEADER_BYTES + records.FOOTER_BYTES
    for name, shards in built.splits.items():
        info.splits.add(
            name=name,
            shard_lengths=[shard.records for shard in shards],
            num_bytes=sum(shard.bytes - framing * shard.records for shard in shards),
            filepath_template="{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
        )
    return dict(json_format.MessageToDict(info))
