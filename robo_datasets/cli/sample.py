"""`robo-datasets sample`."""

from typing import TYPE_CHECKING

import click

from robo_datasets import limits
from robo_datasets.cli import options

if TYPE_CHECKING:
    from robo_datasets.loading.transforms.normalize import Mode


@click.command("sample", short_help="Show one training sample raw, normalised and packed.")
@click.argument("name")
@click.option("--index", type=int, default=0, show_default=True, metavar="I", help="Which step of the train split.")
@click.option(
    "--horizon",
    type=click.IntRange(1, limits.EPISODE_STEPS),
    default=16,
    show_default=True,
    metavar="H",
    help="Actions in the chunk.",
)
@click.option("--normalize", type=click.Choice(["zscore", "quantile", "minmax"]), default="zscore", show_default=True)
@click.option("--stats", metavar="FILE", help="Saved statistics, ours or openpi's. Default: those of the train split.")
@click.option("--pack", type=click.Choice(["twin"]), help="Spread two arms of 8 values over 32.")
@options.data_dir
def command(
    name: str, index: int, horizon: int, normalize: "Mode", stats: str | None, pack: str | None, data_dir: str | None
) -> None:
    """Shows one training sample raw, normalised and packed.

    Fails if a padded position is not exactly zero, or if the inverse does not give back the raw values.
    """
    from robo_datasets.checking.sample import show_sample
    from robo_datasets.store.dataset import Dataset

    dataset = Dataset(name, data_dir)
    for line in show_sample(dataset, index, horizon=horizon, mode=normalize, stats_file=stats, twin=pack == "twin"):
        click.echo(line)
