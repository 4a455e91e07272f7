"""`robo-datasets encode`."""

from typing import Any

import click

from robo_datasets.cli import options


@click.command("encode", short_help="Build a dataset of latents from a dataset of frames.")
@click.argument("dataset", metavar="NAME")
@click.option(
    "--encoder",
    required=True,
    metavar="MODULE:FUNCTION|FILE.keras",
    help="Maps a batch of float32 frames, divided by 255, to (mu, logvar).",
)
@click.option("--name", required=True, metavar="NEW", help="The new dataset's name.")
@click.option("--camera", metavar="FIELD", help="The camera to encode, where there are several.")
@options.data_dir
@options.overwrite
@options.workers
@options.beam_pipeline_options
def command(dataset: str, **given: Any) -> None:
    """Builds a dataset with observation/mu and observation/logvar in place of a built dataset's frames.

    After any failure, the same command keeps the finished shards and does the rest.
    """
    from robo_datasets.building.latents import encode

    encode(dataset, **given)
