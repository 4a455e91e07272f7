"""`robo-datasets verify`."""

import click

from robo_datasets.cli import options


@click.command("verify", short_help="Check a built dataset, and compare it with its source.")
@click.argument("name")
@click.option("--source", metavar="PATH", help="Also compare every value and frame with this recording.")
@options.data_dir
@options.workers
@options.imports
def command(name: str, source: str | None, data_dir: str | None, workers: int | None) -> None:
    """Checks checksums, record framing, counts, the index and that splits share no episode. Fails on any fault."""
    from robo_datasets.checking.verification import verify

    click.echo(verify(name, source=source, data_dir=data_dir, workers=workers))
