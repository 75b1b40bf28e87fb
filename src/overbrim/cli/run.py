"""``overbrim run``: run a program for Accelerate or the Trainer on Overbrim, unedited."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
import typing
from inspect import Parameter, getdoc
from typing import Annotated, Any, Literal

from typer import Option

from overbrim.cli.launching import Command, launch
from overbrim.cli.options import set_parameters
from overbrim.config import Config
from overbrim.engine import check_config
from overbrim.integrations.run import startup
from overbrim.platform import run_flags

_NO_FLAG = ("mesh",)  # It holds process groups, which only the program can make.
_METAVARS = {"disk_dir": "DIR", "ignore": "NAME", "timeout": "SECONDS"}


def run(command: list[str], **options: Any) -> None:
    """Run a program for Accelerate, the Trainer or TRL, unedited: overbrim run python train.py."""
    given = {name: value for name, value in options.items() if value is not None}
    check_config(config := Config(**given))
    if config.disk_dir is not None:  # The program may change its folder.
        given["disk_dir"] = str(config._disk_folder())
    if os.path.basename(command[0]) == "deepspeed":
        command = [
            sys.executable,
            "-m",
            "overbrim.integrations.run.deepspeed_launcher",
            *command[1:],
        ]
    environment = {name: value for name, value in os.environ.items() if name != run_flags.MARKER}
    launch("run", command, startup, environment | {run_flags.FLAGS: json.dumps(given)})


def _leaves(hint: Any) -> list[Any]:
    """Return the types and literal values that a union allows."""
    if typing.get_origin(hint) is Literal:
        return list(typing.get_args(hint))
    members = typing.get_args(hint)
    return [leaf for member in members for leaf in _leaves(member)] if members else [hint]


def _flag(name: str, hint: Any) -> Parameter:
    """Make the option for a field. Its help is the field's paragraph in ``Config``'s docstring."""
    found = re.search(rf"^ {{4}}{name}: (.*(?:\n {{8}}.*)*)", getdoc(Config) or "", re.M)
    text = " ".join(found[1].replace("``", "").split()) if found else ""
    leaves = _leaves(hint)
    choices = "|".join(leaf for leaf in leaves if isinstance(leaf, str))
    kind: Any = list[str] if name == "ignore" else float if float in leaves else str
    if any(leaf is bool or isinstance(leaf, bool) for leaf in leaves):
        kind, metavar = bool, None
    else:
        metavar = _METAVARS.get(name) or choices or ("SIZE" if int in leaves else "TEXT")
    annotation = Annotated[kind | None, Option(help=text, metavar=metavar, show_default=False)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_HINTS = typing.get_type_hints(Config)
_NAMES = [field.name for field in dataclasses.fields(Config) if field.name not in _NO_FLAG]
_FLAGS = [_flag(name, _HINTS[name]) for name in _NAMES]
set_parameters(run, [Parameter("command", Parameter.KEYWORD_ONLY, annotation=Command), *_FLAGS])
