"""`robo-datasets preview`."""

import click

from robo_datasets.cli import options


@click.command("preview", short_help="Show a dataset as a video, a contact sheet or a page of checks.")
@click.argument("name")
@click.option("-o", "--output", required=True, metavar="FILE", help="A name ending in .mp4, .gif, .png or .html.")
@options.episodes
@options.split
@options.data_dir
def command(name: str, output: str, episodes: str | None, split: str, data_dir: str | None) -> None:
    """Shows a dataset as a video, a contact sheet or a page of checks.

    A video or sheet shows the first episode, or those in --episodes. A page checks every episode of the split, and
    --episodes chooses which of them play on it.
    """
    from robo_datasets.checking.preview.preview import write_preview
    from robo_datasets.store.dataset import Dataset

    notes = write_preview(Dataset(name, data_dir), output, split=split, episodes=episodes)
    click.echo("\n  ".join([f"Wrote {output}", *notes]))
