"""``overbrim compat``: run a command in which ``colossalai`` means Overbrim."""

from __future__ import annotations

import os
import sys

from overbrim.cli.launching import Command, launch, put_first
from overbrim.compat import startup


def compat(command: Command) -> None:
    """Run a program written for ColossalAI, unchanged: overbrim compat python train.py."""
    environment = dict(os.environ, OVERBRIM_PYTHON=sys.executable)
    put_first(environment, "PATH", os.path.dirname(sys.executable))
    # Launch scripts call `colossalai run`, and ours must come before a real one.
    put_first(environment, "PATH", os.path.join(os.path.dirname(startup.__file__), "bin"))
    if command[0] == "colossalai":
        command = [sys.executable, "-m", "overbrim.compat.launcher", *command[1:]]
    launch("compat", command, startup, environment)
