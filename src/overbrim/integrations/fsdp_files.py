"""Read what FSDP runs write: whole state dicts, and folders of ``torch.distributed.checkpoint``."""

from __future__ import annotations

import functools
import io
import operator
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader, TensorStorageMetadata

from overbrim import lazy
from overbrim.errors import CheckpointError
from overbrim.integrations.pretrained_files import open_weights

INDEX = ".metadata"
_INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, x in vars(torch).items() if isinstance(x, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _IndexUnpickler(pickle.Unpickler):
    """torch's own reader would run any code that the index names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return operator.getitem  # Early Python 3.11 pickles an enum's member by its name.
        if name not in _INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not safe to load")
        return super().find_class(module, name)


class _WeightsOnlyPlanner(DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        loaded = torch.load(value, map_location="cpu", weights_only=True)
        self.state_dict[read_item.dest_index.fqn] = loaded


def read_sharded(folder: Path) -> dict[str, Any]:
    """Return the nested dict that was saved. Its tensors are lazy, and whole, on any rank alone."""
    index = _read_index(folder)
    reader = FileSystemReader(folder)
    reader.set_up_storage_reader(index, is_coordinator=True)

    def read(key: str) -> Any:
        entry, state = index.state_dict_metadata[key], dict[str, Any]({key: None})
        if isinstance(entry, TensorStorageMetadata):
            state[key] = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        planner = _WeightsOnlyPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(state, index)
        reader.read_data(planner.create_local_plan(), planner).wait()
        return state[key]

    tree: dict[Any, Any] = {}
    for key, entry in index.state_dict_metadata.items():
        *parents, leaf = index.planner_data[key]
        node = functools.reduce(lambda node, name: node.setdefault(name, {}), parents, tree)
        if isinstance(entry, TensorStorageMetadata) and entry.size:
            load = functools.partial(read, key)
            node[leaf] = lazy.deferred(load, entry.size, entry.properties.dtype)
        else:
            node[leaf] = read(key)
    return _with_lists(tree)


def _read_index(folder: Path) -> Any:
    """Also check the lengths of the shards, which are read only once loading has begun."""
    fix = "Copy the whole folder again, or resume from an earlier checkpoint."
    try:
        index = _IndexUnpickler(io.BytesIO((folder / INDEX).read_bytes())).load()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"Cannot read {folder / INDEX}: {error}. {fix}") from error
    ends: dict[Path, int] = {}
    for stored in index.storage_data.values():
        path = folder / stored.relative_path
        ends[path] = max(ends.get(path, 0), stored.offset + stored.length)
    for path, end in ends.items():
        if not path.is_file() or path.stat().st_size < end:
            raise CheckpointError(f"{path} is missing or truncated. {fix}")
    return index


def _with_lists(node: Any) -> Any:
    """The index gives a dict's keys as text, and a list's positions as integers."""
    if not isinstance(node, dict):
        return node
    if node and node.keys() == set(range(len(node))):
        return [_with_lists(node[position]) for position in range(len(node))]
    return {key: _with_lists(value) for key, value in node.items()}


def plain_name(name: object) -> str:
    """Return a parameter's name without the wrappers of ``torch.compile``."""
    return str(name).replace("_orig_mod.", "")


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the lazy weights in Accelerate's ``pytorch_model_fsdp`` file or folder."""
    saved = read_sharded(path)["model"] if path.is_dir() else open_weights(str(path))
    return {plain_name(name): value for name, value in saved.items()}
