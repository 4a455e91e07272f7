"""`robo-datasets list`."""

import click

from robo_datasets.cli import options


@click.command("list", short_help="List the registered and the built datasets.")
@options.data_dir
@options.imports
def command(data_dir: str | None) -> None:
    """Lists the registered datasets, and what is built in the data folder."""
    from robo_datasets.checking import summary

    click.echo(summary.list_text(data_dir))
