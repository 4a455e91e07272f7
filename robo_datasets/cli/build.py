"""`robo-datasets build`."""

from typing import Any

import click

from robo_datasets.cli import options


@click.command("build", short_help="Build a registered dataset, or any recording.")
@click.argument("dataset", metavar="NAME_OR_PATH")
@click.option("--source", metavar="PATH", help="The recording of a registered dataset: a path or URL.")
@click.option("--name", help="The new dataset's name: needed for a PATH, and keeps a variant beside a registered one.")
@options.data_dir
@options.episodes
@click.option("--fields", metavar="A,B", help="Only these step fields, or groups such as observation.")
@click.option(
    "--image-format",
    type=click.Choice(["auto", "png", "jpeg"]),
    default="auto",
    help="auto: raw pixels become PNG, encoded images are copied, and video above 128x128 becomes JPEG.",
)
@click.option("--resize", metavar="HxW", help="Resize every camera.")
@click.option("--bgr", metavar="CAMERAS", help="Cameras whose red and blue are swapped in the source.")
@click.option("--eval-fraction", type=float, metavar="F", help="Hold out this share by hash, whatever the source says.")
@click.option("--eval-split-name", default="eval", metavar="NAME", help="Octo and OpenVLA expect val. Default: eval.")
@click.option("--num-shards", type=int, metavar="N", help="Shards in each split, at most one for each episode.")
@click.option("--skip-bad", is_flag=True, help="Leave out the episodes that fail, and list them.")
@click.option("--allow-missing-chunks", is_flag=True, help="Read absent zarr chunks as their fill value.")
@options.overwrite
@click.option("--dry-run", is_flag=True, help="Show the format, fields, splits and size, and write nothing.")
@options.workers
@options.beam_pipeline_options
@options.imports
def command(
    dataset: str,
    source: str | None,
    name: str | None,
    data_dir: str | None,
    overwrite: bool,
    dry_run: bool,
    workers: int | None,
    beam_pipeline_options: str | None,
    **given: Any,
) -> None:
    """Builds a registered dataset, or the recording at a path or URL, whose format and features are detected.

    After any failure, the same command keeps the finished shards and does the rest.
    """
    from robo_datasets.building import api, engine
    from robo_datasets.building.options import BuildOptions, Execution

    execution = Execution(workers=workers, beam_options=beam_pipeline_options, isolate=True)
    request = api.make_request(dataset, source, name, data_dir, BuildOptions.parse(**given), execution, overwrite)
    click.echo(engine.dry_run(request) if dry_run else engine.build(request))
