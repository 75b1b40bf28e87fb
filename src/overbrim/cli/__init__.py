"""The ``overbrim`` command."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer

from overbrim import __version__
from overbrim.cli import launching, terminal
from overbrim.cli.bench import bench
from overbrim.cli.data import data
from overbrim.cli.doctor import doctor
from overbrim.cli.finetune import finetune
from overbrim.cli.plan import plan
from overbrim.cli.run import run
from overbrim.errors import OverbrimError

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_app.command(context_settings=launching.SETTINGS)(run)
_app.command()(finetune)
_app.command()(data)
_app.command()(plan)
_app.command()(bench)
_app.command()(doctor)
_app.command(context_settings=launching.SETTINGS)(launching.compat)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"overbrim {__version__}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", callback=_print_version, is_eager=True, help="Print the version."
)


@_app.callback()
def _overbrim(version: Annotated[bool, _VERSION] = False) -> None:
    """Train a PyTorch model that overflows its GPU."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. An error raised on purpose is one paragraph; a bug keeps its traceback."""
    try:
        _app(arguments, prog_name="overbrim")
    except OverbrimError as error:
        terminal.console(stderr=True).print("Error: " + " ".join(str(error).split()), style="red")
        raise SystemExit(1) from None
