"""Describes datasets, built or only registered, for `list` and `info`."""

import json
import shlex
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import msgspec
import numpy as np
from upath import UPath

from robo_datasets import files
from robo_datasets.errors import Error, SetupError, counted, unknown
from robo_datasets.progress import size_text
from robo_datasets.store import locate, report
from robo_datasets.store.dataset import Dataset, read_manifest
from robo_datasets.store.manifest import MANIFEST, Shard, to_json


def info(name: files.Location, *, data_dir: files.Location | None = None, check: bool = False) -> dict[str, Any]:
    """Describes a dataset as plain data: what `robo-datasets info --json` prints. `check` adds "findings"."""
    found = _find(name, data_dir, must_be_built=check)
    if not isinstance(found, UPath):
        return _registered_info(found)
    manifest = read_manifest(found)
    return {
        **_plain(manifest),
        "name": manifest.full_name,
        "built": True,
        "folder": str(found),
        **_totals(manifest.shards),
        "splits": {split: _totals(shards) for split, shards in manifest.splits.items()},
        "fields": {field.name: _plain(msgspec.structs.asdict(field)) for field in manifest.fields},
        "metadata_fields": {field.name: _plain(msgspec.structs.asdict(field)) for field in manifest.metadata_fields},
        **({"findings": _plain(_findings(found))} if check else {}),
    }


def info_text(name: files.Location, *, data_dir: files.Location | None, check: bool) -> str:
    found = _find(name, data_dir, must_be_built=check)
    if not isinstance(found, UPath):
        described = _registered_info(found)
        lines = [f"{described['name']} {found.version}: not built", f"  {described['description'] or ''}".rstrip()]
        lines += _fact_lines(found.RATE_HZ, found.ROBOT, found.LICENSE)
        width = max(map(len, described["fields"]), default=0)
        fields = [f"  {n:<{width}}  {f['dtype']} {f['shape']}  {f['doc']}" for n, f in described["fields"].items()]
        return "\n".join([*lines, "Fields", *(fields or ["  taken from the data"]), *_citation_lines(found.CITATION)])
    manifest = read_manifest(found)
    lines = [f"{manifest.full_name} {manifest.version} in {found}", f"  {'source':<10} {manifest.source.path}"]
    lines += [*_fact_lines(manifest.rate_hz, manifest.robot, manifest.license), *report.body_lines(manifest)]
    if check:
        from robo_datasets.checking import findings

        said = findings.lines(Dataset(found), _findings(found))
        lines += ["Findings", *(f"  {line}" for line in said or ["none"])]
    return "\n".join([*lines, *_citation_lines(manifest.citation), *report.load_lines(manifest, found)])


def list_text(data_dir: files.Location | None) -> str:
    root = locate.data_root(data_dir)
    states = dict.fromkeys(catalogue.full_names() if (catalogue := _catalogue()) else [], "not built")
    for name, folder in locate.built_in(root).items():
        if (folder / MANIFEST).is_file():
            states[name] = _state(folder)
    width = max(map(len, states), default=0)
    return "\n".join([f"Data folder: {root}", *(f"  {name:<{width}}  {states[name]}" for name in sorted(states))])


def _catalogue() -> ModuleType | None:
    """Returns the registered datasets, unless this is an install that only reads."""
    try:
        from robo_datasets.building import catalogue
    except ImportError:
        return None
    return catalogue


def _state(folder: UPath) -> str:
    try:
        manifest = read_manifest(folder)
    except Error as error:  # One damaged dataset does not hide the others.
        return str(error)
    totals = _totals(manifest.shards)
    counts = f"{counted(totals['episodes'], 'episode')}, {counted(totals['steps'], 'step')}"
    return f"{manifest.version}: {counts}, {size_text(totals['bytes'])}"


def _find(name: files.Location, data_dir: files.Location | None, *, must_be_built: bool) -> Any:
    """Returns a built dataset's folder, or else a registered one's builder."""
    if folder := locate.search(name, data_dir):
        return folder
    if must_be_built or not (catalogue := _catalogue()):
        return locate.find(name, data_dir)
    if isinstance(name, str) and (builder := catalogue.registered(name, data_dir)):
        return builder
    if files.path(name).exists():
        raise SetupError(
            f"{name} is no built dataset. To see what a recording holds, run "
            f"`robo-datasets build {shlex.quote(str(name))} --name NAME --dry-run`."
        )
    raise unknown("dataset", str(name), sorted({*catalogue.full_names(), *locate.built_in(locate.data_root(data_dir))}))


def _registered_info(builder: Any) -> dict[str, Any]:
    return {
        "name": builder._origin()["builder"],
        "version": str(builder.version),
        "built": False,
        "description": builder.DESCRIPTION,
        "rate_hz": builder.RATE_HZ,
        "robot": builder.ROBOT,
        "license": builder.LICENSE,
        "citation": builder.CITATION,
        "fields": {
            name: {
                "name": name,
                "dtype": "str" if np.dtype(feature.np_dtype).kind in "OU" else np.dtype(feature.np_dtype).name,
                "shape": list(feature.shape),
                "doc": feature.doc.desc or "",
            }
            for name, feature in builder.FEATURES.items()
        },
    }


def _totals(shards: Sequence[Shard]) -> dict[str, int]:
    sums = {key: sum(getattr(shard, key) for shard in shards) for key in ("episodes", "steps", "bytes")}
    return {**sums, "shards": len(shards)}


def _plain(value: object) -> Any:
    """Returns what the value would be after a trip through JSON."""
    return json.loads(to_json(value))


def _findings(folder: UPath) -> list[Any]:
    from robo_datasets.checking import findings

    return findings.find(Dataset(folder))


def _fact_lines(rate_hz: float | None, robot: str | None, licence: str | None) -> list[str]:
    facts = {"rate": rate_hz and f"{rate_hz:g} Hz", "robot": robot, "licence": licence}
    return [f"  {label:<10} {value}" for label, value in facts.items() if value]


def _citation_lines(citation: str | None) -> list[str]:
    return ["Citation", *(f"  {line}" for line in citation.strip().splitlines())] if citation else []
