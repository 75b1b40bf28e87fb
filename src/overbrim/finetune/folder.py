"""Chooses the output folder. Only ``--resume`` ever writes to one that holds something."""

from __future__ import annotations

import re
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch

from overbrim.checkpoints import restoring
from overbrim.checkpoints.reader import Reader
from overbrim.errors import InvalidInput

CHECKPOINT = "checkpoint"
_DEFAULT = "overbrim-output"


def choose_output(wanted: Path | None, *, resume: bool) -> Path:
    try:
        folder = _resumed(wanted) if resume else _fresh(wanted)
        # Now, rather than when the training is done.
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InvalidInput(
            f"Cannot write to {wanted or _DEFAULT}: {error.strerror}. Choose another --output."
        ) from error
    return folder


def saved_extra(folder: Path) -> dict[str, Any]:
    """Return what the run put in its checkpoint, before there is a model to load that into."""
    with closing(Reader(folder / CHECKPOINT)) as reader:
        reader.index()
        extra = restoring.read_to(reader, torch.device("cpu"), reader.metadata(0)["extra"])
    return extra if isinstance(extra, dict) else {}


def _fresh(wanted: Path | None) -> Path:
    number = 0
    while wanted is None:
        number += 1
        folder = Path(_DEFAULT if number == 1 else f"{_DEFAULT}-{number}")
        with suppress(FileExistsError):  # Even an empty one may belong to a run that is under way.
            folder.mkdir()
            return folder
    if wanted.exists() and not (wanted.is_dir() and not any(wanted.iterdir())):
        hint = ", or add --resume to continue its run" if (wanted / CHECKPOINT).exists() else ""
        raise InvalidInput(
            f"{wanted} exists and is not an empty folder. Choose another --output{hint}."
        )
    wanted.mkdir(parents=True, exist_ok=True)
    return wanted


def _resumed(wanted: Path | None) -> Path:
    folder = wanted or _last_numbered()
    if not (folder / CHECKPOINT).exists():
        raise InvalidInput(
            f"There is no checkpoint to resume in {folder}. Give the --output of a run that had "
            "--save-every or was stopped by SIGTERM, or leave --resume out to start afresh."
        )
    return folder


def _last_numbered() -> Path:
    matches = (re.fullmatch(rf"{_DEFAULT}-(\d+)", each.name) for each in Path().iterdir())
    numbers = [int(match[1]) for match in matches if match]
    return Path(f"{_DEFAULT}-{max(numbers)}" if numbers else _DEFAULT)
