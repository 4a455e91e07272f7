"""`rd.build`: works out what to build and under which name."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow_datasets as tfds

from robo_datasets import files
from robo_datasets.building import catalogue, engine
from robo_datasets.building.builder import Builder
from robo_datasets.building.formats import Recording
from robo_datasets.building.options import BuildOptions, Execution
from robo_datasets.building.output.workspace import WORK_FOLDER, Target
from robo_datasets.errors import SetupError, unknown
from robo_datasets.selection import EpisodeChoice
from robo_datasets.store import locate

Buildable = files.Location | Builder | type[Builder]


def build(
    dataset: Buildable,
    *,
    source: files.Location | None = None,
    name: str | None = None,
    data_dir: files.Location | None = None,
    episodes: EpisodeChoice | None = None,
    fields: str | Iterable[str] | None = None,
    image_format: str = "auto",
    resize: str | Sequence[int] | None = None,
    bgr: str | Iterable[str] | None = None,
    eval_fraction: float | None = None,
    eval_split_name: str = "eval",
    num_shards: int | None = None,
    skip_bad: bool = False,
    allow_missing_chunks: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
    beam_pipeline_options: Any = None,
) -> Builder:
    """Builds a dataset, prints the report, and returns the dataset's TFDS builder.

    `dataset` is a registered name, a `Builder`, or the path or URL of a recording, which then needs a `name`. The
    keywords are the options of `robo-datasets build`. Building what is already built does nothing.
    """
    options = BuildOptions.parse(
        episodes=episodes,
        fields=fields,
        image_format=image_format,
        resize=resize,
        bgr=bgr,
        eval_fraction=eval_fraction,
        eval_split_name=eval_split_name,
        num_shards=num_shards,
        skip_bad=skip_bad,
        allow_missing_chunks=allow_missing_chunks,
    )
    execution = Execution(workers=workers, beam_options=beam_pipeline_options)
    request = make_request(dataset, source, name, data_dir, options, execution, overwrite)
    print(engine.dry_run(request) if dry_run else engine.build(request))
    recipe, target = request.recipe, request.target
    assert isinstance(recipe, Builder)
    if (target.name, target.config) == (recipe.name, recipe.builder_config_name):
        return type(recipe)(data_dir=target.data_dir, config=recipe.builder_config)

    class Renamed(Recording):
        name, VERSION = target.name, target.version

    return Renamed(data_dir=target.data_dir)


def make_request(
    dataset: Buildable,
    source: files.Location | None,
    name: str | None,
    data_dir: files.Location | None,
    options: BuildOptions,
    execution: Execution,
    overwrite: bool,
) -> engine.Request:
    root = locate.data_root(data_dir or (dataset.data_dir_root if isinstance(dataset, Builder) else None))
    # The recipe looks where no dataset is, so that a damaged one does not keep it from being replaced.
    recipe, source = _recipe_and_source(dataset, source, name, data_dir=root / WORK_FOLDER)
    version = str(recipe.version)
    if name is None or (name == recipe.name and not isinstance(recipe, Recording)):
        target = Target(root, recipe.name, recipe.builder_config_name, version)
    else:
        catalogue.check_new_name(name, version)
        target = Target(root, name, None, version)
    return engine.Request(
        recipe=recipe,
        target=target,
        source=source,
        options=options,
        execution=execution,
        downloads=lambda: recipe._make_download_manager(_downloads_folder(root), tfds.download.DownloadConfig()),
        overwrite=overwrite,
    )


def _recipe_and_source(
    dataset: Any, source: files.Location | None, name: str | None, *, data_dir: files.Location
) -> tuple[Builder, files.Location | None]:
    if isinstance(dataset, Builder | type):
        return dataset(data_dir=data_dir) if isinstance(dataset, type) else dataset, source
    is_path = "://" in str(dataset) or files.path(dataset).exists()
    if isinstance(dataset, str) and (builder := catalogue.registered(dataset, data_dir)):
        if is_path and name and source is None:
            raise SetupError(
                f"{dataset!r} is both a registered dataset and a path. Write ./{dataset} for the path, or give the "
                "registered dataset its --source."
            )
        return builder, source
    if not is_path:
        if isinstance(dataset, str) and locate.split_name(dataset):
            error = unknown("dataset or path", dataset, catalogue.full_names())
            raise SetupError(f"{error} For a builder of your own, add --imports MODULE.")
        raise SetupError(f"The source {files.path(dataset)} does not exist. Check the path.")
    if source is not None:
        raise SetupError(f"Both {dataset} and --source give a recording. Use --source only with a registered dataset.")
    if name is None:
        raise SetupError(f"The dataset from {dataset} needs a name. Add --name NAME.")
    return Recording(data_dir=data_dir), dataset


def _downloads_folder(root: files.Location) -> str:
    """Downloads stay on this machine even when the dataset goes to a bucket."""
    folder = files.path(root)
    return str((folder if files.is_local(folder) else files.path("~/tensorflow_datasets")) / "downloads")
