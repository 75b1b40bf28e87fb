"""Checks for the packages that only the commands need."""

from __future__ import annotations

from importlib import metadata
from importlib.util import find_spec

from overbrim.errors import Unsupported


def require(package: str, purpose: str, extra: str) -> None:
    if find_spec(package) is None:
        raise Unsupported(
            f"{purpose} needs the {package} package, which is not installed. Install Overbrim "
            f"with its [{extra}] extra, or run: pip install {package}"
        )


def require_transformers(command: str) -> None:
    require("transformers", f"`overbrim {command}`", "finetune")


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
