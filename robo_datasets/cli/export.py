"""`robo-datasets export`."""

import click

from robo_datasets.cli import export_training, options
from robo_datasets.errors import counted


@click.group(
    "export",
    short_help="Write a dataset in another tool's format.",
    commands=[export_training.series, export_training.norm_stats],
)
def command() -> None:
    """Writes a dataset in another tool's format."""


@command.command()
@click.argument("name")
@click.option("-o", "--output", required=True, metavar="FILE.hdf5", help="The file to write.")
@options.episodes
@options.split
@options.data_dir
def robomimic(name: str, output: str, episodes: str | None, split: str, data_dir: str | None) -> None:
    """Writes an HDF5 file that robomimic trains on."""
    from robo_datasets.export.robomimic import export_robomimic
    from robo_datasets.store.dataset import Dataset

    notes = export_robomimic(Dataset(name, data_dir), output, split=split, episodes=episodes)
    click.echo("\n  ".join([f"Wrote {output}", *notes]))


@command.command()
@click.argument("name")
@click.option("-o", "--output", required=True, metavar="DIR", help="A folder, which several datasets may share.")
@options.episodes
@options.split
@options.data_dir
def rerun(name: str, output: str, episodes: str | None, split: str, data_dir: str | None) -> None:
    """Writes a Rerun recording of each episode."""
    from robo_datasets.export.rerun import export_rerun

    done = export_rerun(name, output, data_dir=data_dir, split=split, episodes=episodes)
    skipped = f"; skipped {done.skipped:,} finished before" if done.skipped else ""
    click.echo("\n  ".join([f"Wrote {counted(done.written, 'recording')} to {done.folder}{skipped}", *done.notes]))
