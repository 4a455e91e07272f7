"""A build from end to end: list, plan, write what is missing, publish."""

import dataclasses
from collections.abc import Callable
from typing import Any

from upath import UPath

from robo_datasets import files, progress
from robo_datasets.building.convert import listing as listings
from robo_datasets.building.convert import plan as plans
from robo_datasets.building.convert.shard import ShardWriter
from robo_datasets.building.options import BuildOptions, Execution, flag
from robo_datasets.building.output import publish
from robo_datasets.building.output.workspace import Receipt, Target
from robo_datasets.building.recipe import Recipe
from robo_datasets.building.run import lock, pipeline
from robo_datasets.errors import SetupError, counted
from robo_datasets.store import manifest, report


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    recipe: Recipe
    target: Target
    source: files.Location | None
    options: BuildOptions
    execution: Execution
    downloads: Callable[[], Any]
    overwrite: bool = False
    accept_any: bool = False  # With no source, whatever is built will do: a program only wants to load it.


def build(request: Request) -> str:
    """Builds the dataset unless it is already there, and returns the report."""
    target = request.target
    work = target.workspace.folder
    overwrite = request.overwrite
    just_published = False
    if publish.is_pending(target):
        with lock.held(work):
            just_published = publish.complete(target)
    if just_published:
        progress.say(f"Completed the publishing of {target.full_name}, which an earlier run had begun.")

    unchanged = f"{target.full_name} is already built in {target.folder}; nothing to do."
    if _is_built(target) and not overwrite and request.source is None:
        # A default source is not fetched just to compare with it.
        differences = _changed_options(target, request.options) or _changed_builder(target, request.recipe)
        if not request.accept_any:
            _refuse(target, differences)
        return " ".join([unchanged, *(f"Note that {difference}." for difference in differences)])

    source = _source(request)
    listing = listings.choose(request.recipe, source, request.options)
    origin = manifest.Source(path=str(source or ""), fingerprint=listing.fingerprint(), **request.recipe._origin())

    def is_done() -> bool:
        if not _is_built(target) or (overwrite and not just_published):
            return False
        differences = _changed_options(target, request.options) or _changed_source(target, origin)
        if not overwrite:
            _refuse(target, differences)
        return not differences

    if is_done():
        return report.of_build(manifest.read(target.folder), target.folder) if just_published else unchanged
    if announcement := request.recipe.announce(listing.refs):
        progress.say(announcement)
    plan = plans.make(request.recipe, listing, target.version)
    with lock.held(work) as check_lock:
        just_published = publish.complete(target)  # Another build may have got further while this one waited.
        if is_done():
            return unchanged
        try:
            receipts = _write_shards(request, plan)
        finally:
            check_lock()  # Its loss is the cause of any other fault.
        built = publish.publish(target, request.recipe, origin, listing, plan, receipts)
    return report.of_build(built, target.folder)


def dry_run(request: Request) -> str:
    """Describes what `build` would make, from the listing and the first episode. Writes nothing."""

    def no_downloads() -> None:
        raise SetupError("A dry run downloads nothing, so it needs a copy of the source. Give it with --source.")

    request = dataclasses.replace(request, downloads=no_downloads)
    recipe, source = request.recipe, _source(request)
    listing = listings.choose(recipe, source, request.options)
    announcement = recipe.announce(listing.refs)
    plan = plans.make(recipe, listing, request.target.version)
    [(kind, origin)] = recipe._origin().items()
    lines = [
        f"Dry run of {request.target.full_name}: nothing is written.",
        f"  source     {source}",
        f"  {kind:<10} {origin}",
    ]
    for split in dict.fromkeys(shard.split for shard in plan.shards):
        counts = [shard.count for shard in plan.shards if shard.split == split]
        lines.append(f"  {split:<10} {counted(sum(counts), 'episode')} in {counted(len(counts), 'shard')}")
    lines.append(f"  size       about {progress.size_text(plan.estimated_bytes)}, estimated from the first episode")
    lines += report.field_lines(plan.spec.fields)
    lines += report.note_lines([*listing.notes, *plan.first_notes], listing.skipped, episodes=1)
    return "\n".join([*lines, *filter(None, [announcement])])


def _source(request: Request) -> UPath | None:
    location = request.source if request.source is not None else _default_source(request)
    return None if location is None else files.canonical(location)


def _default_source(request: Request) -> files.Location | None:
    request.recipe.options, request.recipe.notes = request.options, []
    return request.recipe.default_source(request.downloads)


def _write_shards(request: Request, plan: plans.Plan) -> list[Receipt]:
    recipe, workspace = request.recipe, request.target.workspace
    keys = {shard.key for shard in plan.shards}
    # A shard that left episodes out is written again: they may have been unreadable only for a while.
    finished = {key: receipt for key, receipt in workspace.receipts(keys).items() if not receipt.skipped}
    workspace.keep_only(finished, planned=keys)
    if finished:
        progress.say(f"Resuming: {len(finished):,} of {counted(len(keys), 'shard')} kept from an earlier run.")
    pipeline.run(
        ShardWriter(recipe, plan.spec, workspace),
        [shard for shard in plan.shards if shard.key not in finished],
        work=workspace.folder,
        execution=request.execution,
        description=request.target.full_name,
        total=sum(shard.count for shard in plan.shards),
        done=sum(shard.count for shard in plan.shards if shard.key in finished),
        code=[*type(recipe).__mro__, *filter(callable, vars(recipe).values())],
    )
    receipts = finished | workspace.receipts(keys - finished.keys())
    accounted = {key: receipt.shard.episodes + len(receipt.skipped) for key, receipt in receipts.items()}
    if missing := [shard for shard in plan.shards if accounted.get(shard.key) != shard.count]:
        raise SetupError(
            f"The runner finished, but {len(missing):,} of {counted(len(keys), 'shard')} did not arrive in "
            f"{workspace.folder}. Every worker must see that folder at that path: use a shared disk or a bucket."
        )
    return [receipts[shard.key] for shard in plan.shards]


def _is_built(target: Target) -> bool:
    return (target.folder / manifest.DATASET_INFO).is_file()


def _changed_options(target: Target, options: BuildOptions) -> list[str]:
    if not (target.folder / manifest.MANIFEST).is_file():
        return ["another tool wrote it"]
    defaults, stored = BuildOptions().as_json(), manifest.read(target.folder).options

    def spelled(value: object) -> str:
        separator = "x" if isinstance(value, list) and isinstance(value[0], int) else ","
        text = separator.join(map(str, value)) if isinstance(value, list) else str(value)
        return {"None": "not set", "False": "not set", "True": "set"}.get(text, text)

    return [
        f"{flag(key)} was {spelled(stored.get(key, defaults[key]))} and is now {spelled(value)}"
        for key, value in options.as_json().items()
        if stored.get(key, defaults[key]) != value
    ]


def _changed_builder(target: Target, recipe: Recipe) -> list[str]:
    stored = manifest.read(target.folder).source
    is_same = stored.builder == recipe._origin()["builder"] or (stored.format and target.name == recipe.name)
    return [] if is_same else [f"it was built from {stored.builder or stored.path}"]


def _changed_source(target: Target, source: manifest.Source) -> list[str]:
    stored = manifest.read(target.folder).source
    if stored.fingerprint == source.fingerprint:
        return []
    if stored.path != source.path:
        return [f"its source was {stored.path} and is now {source.path}"]
    return [f"the source {source.path} has changed since (its episodes, or the size or date of their files)"]


def _refuse(target: Target, differences: list[str]) -> None:
    if differences:
        raise SetupError(
            f"{target.full_name} is already built in {target.folder}, but {'; '.join(differences)}. "
            "Pass --overwrite to replace it, or --name to keep both."
        )
