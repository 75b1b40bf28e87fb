"""A saved model or optimizer, read a few tensors at a time."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from overbrim.checkpoints.shards import batches_of, is_index
from overbrim.checkpoints.tensorfile import meta_like
from overbrim.compat.booster import flat_state, layout
from overbrim.compat.booster.tensor_files import copied, map_file, nbytes_of
from overbrim.errors import CheckpointError
from overbrim.platform.torch_private import internals

# Each batch parses the file's table again.
_BATCHES_IN_A_FILE = 16
_MAX_BATCH_BYTES = 128 << 20


class Reader:
    """Opens a file, an index, or a folder that holds one of them, and checks that it is all there.

    ``outline`` has every key's value with meta tensors: a model's keys are names, and an
    optimizer's the numbers of parameters. ``settings`` has the rest of an optimizer's state dict.
    """

    def __init__(self, path: Path, *, optimizer: bool) -> None:
        self.path = layout.find_checkpoint(path, optimizer=optimizer) if path.is_dir() else path
        self._optimizer = optimizer
        self.outline: dict[Any, Any] = {}
        self.settings: dict[str, Any] = {}
        self._keys: dict[Path, list[Any]] = {}
        self._stamps: dict[Path, tuple[int, int]] = {}
        if is_index(self.path):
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
        file_of, metadata = layout.read_index(self.path)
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
            contents = flat_state.unflatten(contents, metadata)
        settings = dict(contents) if "param_groups" in contents else {"state": contents}
        states = settings.pop("state", {})
        return dict(states), settings

    def batches(self, wanted: Container[Any]) -> Iterator[dict[Any, Any]]:
        """Yield those keys' values, each batch from a new mapping. Keep none of their tensors."""
        for file, keys in self._keys.items():
            limit_bytes = min(self._stamps[file][0] // _BATCHES_IN_A_FILE, _MAX_BATCH_BYTES)
            chosen = (key for key in keys if key in wanted)
            for batch in batches_of(chosen, lambda key: nbytes_of(self.outline[key]), limit_bytes):
                yield self._read(file, batch)

    def _read(self, file: Path, keys: list[Any]) -> dict[Any, Any]:
        values, _ = self._map(file)
        return {key: values[key] for key in keys}
