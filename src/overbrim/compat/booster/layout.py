"""ColossalAI's folders: numbered shards, and an index that says which holds each key."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from overbrim.checkpoints import shards
from overbrim.checkpoints.rival_files import MODEL_FILES, OPTIMIZER_FILES, with_variant
from overbrim.compat.booster.tensor_files import nbytes_of
from overbrim.errors import CheckpointError, InvalidInput

GROUPS_FILE = "pytorch_optim_group.bin"


@dataclass(frozen=True)
class ShardedLayout:
    """The names in a folder. ``single`` is the unsharded file's, such as model.safetensors."""

    single: str
    prefix: str | None
    shard_bytes: float

    def shard_pattern(self) -> str:
        """Return a pattern for the shards' names, as ColossalAI or Transformers numbers them."""
        stem, suffix = map(re.escape, os.path.splitext(with_variant(self.single, self.prefix)))
        return rf"{stem}-\d{{5}}(-of-\d{{5}})?{suffix}"

    def write(
        self,
        folder: Path,
        state: Mapping[Any, Any],
        write_file: Callable[[Path, Any], None],
        **metadata: Any,
    ) -> None:
        """Write the shards and their index. A value that is too large gets a shard of its own."""
        stem, suffix = os.path.splitext(with_variant(self.single, self.prefix))
        batches = shards.batches_of(state, lambda key: nbytes_of(state[key]), self.shard_bytes)
        file_of: dict[str, str] = {}
        for number, keys in enumerate(batches or [[]], start=1):
            name = f"{stem}-{number:05d}{suffix}"
            write_file(folder / name, {key: state[key] for key in keys})
            file_of |= dict.fromkeys(map(str, keys), name)
        index = folder / with_variant(f"{self.single}.index.json", self.prefix)
        shards.write_index(index, file_of, metadata | {"total_size": nbytes_of(dict(state))})


def read_index(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """``shards.read_index``, with the kind of error that the Booster's loads raise."""
    try:
        return shards.read_index(path)
    except InvalidInput as error:
        raise CheckpointError(str(error)) from error


def find_checkpoint(folder: Path, *, optimizer: bool) -> Path:
    """Return the one index of that kind in a folder, or else its unsharded file."""
    indexes = sorted(filter(shards.is_index, folder.iterdir()))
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
