"""Run a user's command with a ``sitecustomize`` of ours, in each Python process that it starts."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Annotated

import typer

from overbrim.compat import startup as compat_startup
from overbrim.errors import InvalidInput

# Whatever follows the program's name is that program's business.
SETTINGS = {"allow_interspersed_args": False}
Command = Annotated[list[str], typer.Argument(help="A program and its arguments.")]


def launch(verb: str, command: list[str], startup: ModuleType, environment: dict[str, str]) -> None:
    """``startup`` is the package that holds the ``sitecustomize``. This does not return."""
    folder = os.path.dirname(startup.__file__ or "")
    _put_first(environment, "PYTHONPATH", folder)
    # So that `python` is the one that has Overbrim, also when its environment is not active.
    _put_first(environment, "PATH", os.path.dirname(sys.executable))
    # Scripts call `deepspeed` or `colossalai run`, and ours must come before a real one.
    _put_first(environment, "PATH", os.path.join(folder, "bin"))
    environment["OVERBRIM_PYTHON"] = sys.executable
    try:
        # In place of this process, so that signals and the exit status are the program's own.
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise InvalidInput(
            f"Cannot run {command[0]!r}: {error.strerror}. Give a whole command, such as "
            f"`overbrim {verb} python train.py`."
        ) from None


def _put_first(environment: dict[str, str], name: str, folder: str) -> None:
    present = environment[name].split(os.pathsep) if environment.get(name) else []
    if folder not in present:
        environment[name] = os.pathsep.join([folder, *present])


def compat(command: Command) -> None:
    """Run a program written for ColossalAI, unchanged: overbrim compat python train.py."""
    if command[0] == "colossalai":
        command = [sys.executable, "-m", "overbrim.compat.launcher", *command[1:]]
    launch("compat", command, compat_startup, dict(os.environ))
