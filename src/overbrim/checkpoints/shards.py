"""Splits a state dict into shard files, and writes and reads the index that lists them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from overbrim.errors import InvalidInput

_Item = TypeVar("_Item")
_INDEX = re.compile(r".*\.index(\..*)?\.json")


def batches_of(
    items: Iterable[_Item], nbytes: Callable[[_Item], int], limit_bytes: float
) -> list[list[_Item]]:
    """Split items, in order, into batches of up to ``limit_bytes``. A larger item is alone."""
    batches: list[list[_Item]] = []
    filled_bytes = 0
    for item in items:
        if not batches or filled_bytes + nbytes(item) > limit_bytes:
            batches.append([])
            filled_bytes = 0
        batches[-1].append(item)
        filled_bytes += nbytes(item)
    return batches


def is_index(path: Path) -> bool:
    return _INDEX.fullmatch(path.name) is not None


def write_index(path: Path, file_of: Mapping[str, str], metadata: Mapping[str, Any]) -> None:
    path.write_text(json.dumps({"metadata": metadata, "weight_map": file_of}, indent=2) + "\n")


def read_index(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the name of each key's file, and the metadata. Raise ``InvalidInput`` if damaged."""
    try:
        index = json.loads(path.read_bytes())
        file_of, metadata = dict(index["weight_map"]), dict(index.get("metadata") or {})
        names = list(map(Path, [*file_of.values(), metadata.get("param_groups", "")]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InvalidInput(
            f"{path} is not an index of shards: {error!r}. Download or copy the model again."
        ) from None
    for name in names:
        inside_folder(name, str(path))
    return file_of, metadata


def inside_folder(name: str | Path, lister: str) -> str:
    """Return a file's name as a model's own files give it, unless it leads out of their folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InvalidInput(f"{lister} lists {name}, which is outside the model's folder.")
    return str(name)
