"""`robo-datasets export series` and `export norm-stats`: the exports that training code reads."""

import click

from robo_datasets.cli import options


@click.command("series")
@click.argument("name")
@click.option("-o", "--output", required=True, metavar="FILE.npz", help="The file to write.")
@options.episodes
@options.split
@click.option(
    "--max-frames", type=click.IntRange(min=1), metavar="T", help="Pad episodes to this length. Default: the longest."
)
@options.data_dir
def series(
    name: str, output: str, episodes: str | None, split: str, max_frames: int | None, data_dir: str | None
) -> None:
    """Writes the World Models series.npz, from a dataset of latents."""
    from robo_datasets.export.series import export_series
    from robo_datasets.store.dataset import Dataset

    shapes = export_series(Dataset(name, data_dir), output, split=split, episodes=episodes, max_frames=max_frames)
    click.echo(f"Wrote {output}: " + ", ".join(f"{key} {list(shape)}" for key, shape in shapes.items() if shape))
    if absent := [key for key, shape in shapes.items() if not shape]:
        click.echo(f"Left out, as the dataset lacks them: {', '.join(absent)}")


@click.command("norm-stats")
@click.argument("name")
@click.option("-o", "--output", required=True, metavar="PATH", help="The file, or a folder for norm_stats.json.")
@options.episodes
@click.option("--split", default="train", show_default=True, metavar="S", help="The split to measure, or all.")
@options.data_dir
def norm_stats(name: str, output: str, episodes: str | None, split: str, data_dir: str | None) -> None:
    """Writes openpi's norm_stats.json, from the stored state and action."""
    from robo_datasets.export.norm_stats import export_norm_stats
    from robo_datasets.loading.statistics_file import OPENPI_NAMES
    from robo_datasets.store.dataset import Dataset

    file, fields = export_norm_stats(Dataset(name, data_dir), output, split=split, episodes=episodes)
    click.echo(f"Wrote {file}: {', '.join(OPENPI_NAMES[field] for field in fields)}")
    if absent := [field for field in OPENPI_NAMES if field not in fields]:
        click.echo(f"Left out, as the dataset lacks it: {', '.join(absent)}")
