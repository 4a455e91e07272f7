"""The entry point: finds a command, and turns a user's mistake into a short message."""

import importlib
import os
import sys
import warnings

import click

from robo_datasets import __version__
from robo_datasets.errors import Error, describe, naming_the_install

# Each is `command` in the module of that name here. Those modules import the library inside their functions, so
# that --help stays quick.
_COMMANDS = ("build", "record", "list", "info", "verify", "index", "sample", "encode", "preview", "export")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"robo_datasets.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> object:
        try:
            with naming_the_install():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Run the same command to go on; a build keeps its finished shards.", err=True)
            sys.exit(130)
        except BrokenPipeError:
            raise  # Click ends quietly when the reader of a pipe has gone.
        except (Error, OSError) as error:
            raise click.ClickException(describe(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def main() -> None:
    """Builds robot recordings into verified, ordinary RLDS, and shows and exports the result."""
    warnings.formatwarning = lambda message, *where, **more: f"Warning: {message}\n"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
