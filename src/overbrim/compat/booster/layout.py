"""ColossalAI's checkpoints: one file, or numbered shards with an index that places each key."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from overbrim.checkpoints import shards
from overbrim.checkpoints.rival_files import MODEL_FILES, OPTIMIZER_FILES, with_variant
from overbrim.checkpoints.tensorfile import meta_like
from overbrim.compat.booster.tensor_files import copied, map_file, nbytes_of, unflatten_state
from overbrim.errors import CheckpointError, InvalidInput
from overbrim.platform.torch_private import internals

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


# Each batch parses the file's table again.
_BATCHES_IN_A_FILE = 16
_MAX_BATCH_BYTES = 128 << 20


class Reader:
    """Opens a file, an index, or a folder that holds one of them, and checks that it is all there.

    ``outline`` has every key's value with meta tensors: a model's keys are names, and an
    optimizer's the numbers of parameters. ``settings`` has the rest of an optimizer's state dict.
    """

    def __init__(self, path: Path, *, optimizer: bool) -> None:
        self.path = find_checkpoint(path, optimizer=optimizer) if path.is_dir() else path
        self._optimizer = optimizer
        self.outline: dict[Any, Any] = {}
        self.settings: dict[str, Any] = {}
        self._keys: dict[Path, list[Any]] = {}
        self._stamps: dict[Path, tuple[int, int]] = {}
        if shards.is_index(self.path):
            self._open_shards()
        else:
            self._open(self.path)
        if optimizer != isinstance(self.settings.get("param_groups"), list):
            raise self._wrong_kind()

    def _wrong_kind(self) -> CheckpointError:
        kind, call = ("an optimizer", "optimizer") if self._optimizer else ("a model", "model")
        return CheckpointError(
            f"{self.path} is not the state of {kind}. Give what booster.save_{call} wrote."
        )

    def _open_shards(self) -> None:
        file_of, metadata = read_index(self.path)
        if "param_groups" in metadata:
            groups = copied(map_file(self.path.parent / metadata["param_groups"])[0])
            # A dict has more than the groups: what an optimizer adds to its state dict.
            self.settings = groups if isinstance(groups, dict) else {"param_groups": groups}
        if "loss_scale" in metadata:
            self.settings["loss_scale"] = metadata["loss_scale"]
        for name in dict.fromkeys(file_of.values()):
            self._open(self.path.parent / name)
        # A parameter that has no state leaves no key in safetensors.
        absent = file_of.keys() - set(map(str, self.outline))
        for key in sorted(k for k in absent if not self._optimizer or file_of[k].endswith(".bin")):
            raise CheckpointError(
                f"{self.path} puts {key} in {file_of[key]}, which lacks it. Copy the "
                "checkpoint again."
            )

    def _open(self, file: Path) -> None:
        values, settings = self._map(file)
        self.settings |= copied(settings)
        self._keys[file] = list(values)
        self.outline |= internals.tree_map_only(Tensor, meta_like, values)

    def _map(self, file: Path) -> tuple[dict[Any, Any], dict[str, Any]]:
        contents, metadata = map_file(file)
        stamp = (status := file.stat()).st_size, status.st_mtime_ns
        if self._stamps.setdefault(file, stamp) != stamp:
            raise CheckpointError(f"{file} changed while it was being loaded. Load it again.")
        if not isinstance(contents, Mapping) or (
            not self._optimizer and "param_groups" in contents
        ):
            raise self._wrong_kind()
        if not self._optimizer:
            return dict(contents), {}
        if metadata is not None:
            if not all(key == "param_groups" or key.startswith("state.") for key in contents):
                raise self._wrong_kind()
            contents = unflatten_state(contents, metadata)
        settings = dict(contents) if "param_groups" in contents else {"state": contents}
        states = settings.pop("state", {})
        return dict(states), settings

    def batches(self, wanted: Container[Any]) -> Iterator[dict[Any, Any]]:
        """Yield those keys' values, each batch from a new mapping. Keep none of their tensors."""
        for file, keys in self._keys.items():
            limit_bytes = min(self._stamps[file][0] // _BATCHES_IN_A_FILE, _MAX_BATCH_BYTES)
            chosen = (key for key in keys if key in wanted)
            for batch in shards.batches_of(
                chosen, lambda key: nbytes_of(self.outline[key]), limit_bytes
            ):
                yield self._read(file, batch)

    def _read(self, file: Path, keys: list[Any]) -> dict[Any, Any]:
        values, _ = self._map(file)
        return {key: values[key] for key in keys}
