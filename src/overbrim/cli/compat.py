"""``overbrim compat``: run a command in which ``colossalai`` means Overbrim."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from overbrim.compat import startup
from overbrim.errors import InvalidInput

# Whatever follows the program's name is that program's business.
SETTINGS = {"allow_interspersed_args": False}


def compat(
    command: Annotated[list[str], typer.Argument(help="A program and its arguments.")],
) -> None:
    """Run a program written for ColossalAI, unchanged: overbrim compat python train.py."""
    environment = dict(os.environ)
    _put_first(environment, "PYTHONPATH", os.path.dirname(startup.__file__))
    # So that `python` is the one that has Overbrim, also when its environment is not active.
    _put_first(environment, "PATH", os.path.dirname(sys.executable))
    # Launch scripts call `colossalai run`.
    _put_first(environment, "PATH", os.path.join(os.path.dirname(startup.__file__), "bin"))
    environment["OVERBRIM_PYTHON"] = sys.executable
    if command[0] == "colossalai":
        command = [sys.executable, "-m", "overbrim.compat.launcher", *command[1:]]
    try:
        # In place of this process, so that signals and the exit status are the program's own.
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise InvalidInput(
            f"Cannot run {command[0]!r}: {error.strerror}. Give a whole command, such as "
            "`overbrim compat python train.py`."
        ) from None


def _put_first(environment: dict[str, str], name: str, folder: str) -> None:
    present = environment[name].split(os.pathsep) if environment.get(name) else []
    if folder not in present:
        environment[name] = os.pathsep.join([folder, *present])
