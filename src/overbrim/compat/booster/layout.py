"""ColossalAI's folders: numbered shards, and an index that says which holds each key."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from overbrim.checkpoints.rival_files import (
    MODEL_FILES,
    OPTIMIZER_FILES,
    set_rivals_aside,
    with_variant,
)
from overbrim.checkpoints.staging import Staging, exclusive, sync
from overbrim.compat.booster.tensor_files import nbytes_of
from overbrim.errors import CheckpointError

GROUPS_FILE = "pytorch_optim_group.bin"
_INDEX = re.compile(r".*\.index(\..*)?\.json")


@dataclass(frozen=True)
class ShardedLayout:
    """The names in a folder. ``single`` is the unsharded file's, such as model.safetensors."""

    single: str
    prefix: str | None
    shard_bytes: float

    @property
    def index(self) -> str:
        return with_variant(f"{self.single}.index.json", self.prefix)

    def is_shard(self, name: str) -> bool:
        stem, suffix = map(re.escape, os.path.splitext(with_variant(self.single, self.prefix)))
        return re.fullmatch(rf"{stem}-\d{{5}}(-of-\d{{5}})?{suffix}", name) is not None

    def write(
        self,
        folder: Path,
        state: Mapping[Any, Any],
        write_file: Callable[[Path, Any], None],
        **metadata: Any,
    ) -> None:
        """Write the shards and their index. A value that is too large gets a shard of its own."""
        shards: list[dict[Any, Any]] = [{}]
        filled_bytes = 0
        for key, value in state.items():
            if shards[-1] and filled_bytes + nbytes_of(value) > self.shard_bytes:
                shards.append({})
                filled_bytes = 0
            shards[-1][key] = value
            filled_bytes += nbytes_of(value)
        stem, suffix = os.path.splitext(with_variant(self.single, self.prefix))
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, start=1):
            write_file(folder / (name := f"{stem}-{number:05d}{suffix}"), shard)
            weight_map |= dict.fromkeys(map(str, shard), name)
        metadata["total_size"] = nbytes_of(dict(state))
        index = {"metadata": metadata, "weight_map": weight_map}
        (folder / self.index).write_text(json.dumps(index, indent=2) + "\n")


def publish(staging: Staging, layout: ShardedLayout | None = None) -> None:
    """Move finished files into place. The index goes first and comes last, so none lists a mix."""
    for path in staging.new.rglob("*"):
        sync(path)
    if staging.become_target():
        return
    target, index = staging.target, layout and layout.index
    with exclusive(target):
        if layout is not None:
            (target / layout.index).unlink(missing_ok=True)
            for stale in [path for path in target.iterdir() if layout.is_shard(path.name)]:
                stale.unlink()
        files = [path for path in staging.new.rglob("*") if path.is_file()]
        for path in sorted(files, key=lambda path: path.name == index):
            (to := target / path.relative_to(staging.new)).parent.mkdir(parents=True, exist_ok=True)
            path.replace(to)
        sync(target)
        for folder in {path.parent for path in files}:  # Each named adapter has its own.
            written = {path.name for path in files if path.parent == folder}
            prefix = layout.prefix if layout else None
            set_rivals_aside(target / folder.relative_to(staging.new), written, prefix)


def is_index(path: Path) -> bool:
    return _INDEX.fullmatch(path.name) is not None


def read_index(path: Path) -> tuple[dict[str, Path], dict[str, Any]]:
    """Return the file of each key, and the metadata."""

    def beside(name: str) -> Path:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"it lists {name}, which is outside its folder")
        return path.parent / name

    try:
        index = json.loads(path.read_bytes())
        metadata = dict(index.get("metadata", {}))
        if "param_groups" in metadata:
            metadata["param_groups"] = beside(metadata["param_groups"])
        return {key: beside(name) for key, name in index["weight_map"].items()}, metadata
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"Cannot read {path} as an index of shards: {error}") from error


def find_checkpoint(folder: Path, *, optimizer: bool) -> Path:
    """Return the one index of that kind in a folder, or else its unsharded file."""
    indexes = sorted(filter(is_index, folder.iterdir()))
    found = [path for path in indexes if ("param_groups" in read_index(path)[1]) == optimizer]
    singles = OPTIMIZER_FILES if optimizer else MODEL_FILES
    found = found or [folder / name for name in singles if (folder / name).is_file()][:1]
    if len(found) != 1:
        kind = "an optimizer" if optimizer else "a model"
        names = f" ({', '.join(path.name for path in found)})" if found else ""
        raise CheckpointError(
            f"{folder} holds {len(found)} checkpoints of {kind}{names}. Name one file or index."
        )
    return found[0]
