"""`robo-datasets info`."""

import json

import click

from robo_datasets.cli import options


@click.command("info", short_help="Describe a dataset.")
@click.argument("name", metavar="NAME_OR_PATH")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--check", is_flag=True, help="Also read the data, and list findings such as blank cameras and outliers.")
@options.data_dir
@options.imports
def command(name: str, as_json: bool, check: bool, data_dir: str | None) -> None:
    """Shows a built dataset's splits, fields and build report, or a registered one's features or configs."""
    from robo_datasets.checking import summary

    if as_json:
        click.echo(json.dumps(summary.info(name, data_dir=data_dir, check=check), indent=1))
    else:
        click.echo(summary.info_text(name, data_dir=data_dir, check=check))
