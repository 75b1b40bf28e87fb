"""The arguments that ``finetune`` and ``plan`` have in common."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from typer import Option

from overbrim.errors import InvalidInput

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")


def option(metavar: str, text: str, **limits: Any) -> Any:
    return Option(metavar=metavar, help=text, **limits)


def check_model_name(name: str) -> None:
    """Refuse a MODEL that is neither a file, a model's folder nor a name on the Hub."""
    path = Path(os.path.expanduser(name))
    if not (name and os.path.exists(path)) and not _HUB_NAME.fullmatch(name):
        raise InvalidInput(
            f"The model {name!r} does not exist. Give a folder, a config.json, or a name on the "
            "Hugging Face Hub."
        )
    if path.is_dir() and not os.path.exists(path / "config.json"):
        raise InvalidInput(f"The folder {name} has no config.json, so it is not a model.")


def unreadable_config(name: str, error: Exception) -> InvalidInput:
    return InvalidInput(
        f"Cannot read the config of the model {name!r}. Check the path, or the name and the "
        f"connection to the Hub. Cause: {first_paragraph(error)}"
    )


def first_paragraph(error: Exception) -> str:
    return str(error).strip().split("\n\n")[0] or type(error).__name__
