"""One file of tensors, by ``torch.save`` or as safetensors. Neither is ever whole in memory."""

from __future__ import annotations

import dataclasses
import io
import json
import math
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import safetensors
import torch
from torch import Tensor

from overbrim.checkpoints import tensorfile
from overbrim.checkpoints.tensorfile import FORMAT_CODES, TensorEntry, from_bytes
from overbrim.errors import CheckpointError, Unsupported
from overbrim.memory.arrays import blocks
from overbrim.platform.torch_private import dispatch, internals

# Schedules that compute with NumPy leave its scalars in the groups. NumPy 2 renamed their maker.
_NUMPY_SCALARS: list[Any] = [
    *((np.int64(0).__reduce__()[0], f"numpy.{at}.multiarray.scalar") for at in ("core", "_core")),
    *(np.dtype, np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType),
]


def nbytes_of(value: Any) -> int:
    """Return the size of all tensors and entries in nested containers."""
    leaves = (x for x in internals.tree_leaves(value) if isinstance(x, Tensor | TensorEntry))
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)


def small_blocks(span: slice) -> list[slice]:
    """A block's temporaries take several times its size, and must stay below its tensor's."""
    return blocks(span, min(max((span.stop - span.start) // 16, 1 << 16), 1 << 21))


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def _with_entries(tree: Any) -> Any:
    return internals.tree_map_only(_is_dense, lambda tensor: TensorEntry.of("", tensor), tree)


def named_entries(state: Mapping[str, Any]) -> list[TensorEntry]:
    """Return an entry under its own key for each dense tensor and each entry in ``state``."""
    values = _with_entries(dict(state)).items()
    return [dataclasses.replace(v, key=key) for key, v in values if isinstance(v, TensorEntry)]


def copied(tree: Any) -> Any:
    """Clone the tensors in nested containers, so that none keeps a file mapped."""
    return internals.tree_map_only(Tensor, Tensor.clone, tree)


def write_safetensors(path: Path, tensors: Mapping[str, Any], **metadata: str) -> None:
    """The values are tensors or ``TensorEntry``s."""
    entries = named_entries(tensors)
    storable = {entry.key for entry in entries if entry.dtype in FORMAT_CODES}
    for key in (key for key in tensors if key not in storable):
        raise Unsupported(
            f"safetensors cannot hold {key}. Save without use_safetensors and use_async."
        )
    tensorfile.write_safetensors(path, entries, small_blocks, **metadata)


def write_pickle(path: Path, tree: Any) -> None:
    """Like ``torch.save``, where each ``TensorEntry`` stands for its tensor."""
    tree = _with_entries(tree)
    leaves = internals.tree_leaves(tree)
    if not all(isinstance(leaf, TensorEntry | str | int | float | None) for leaf in leaves):
        # Such an object may hold tensors, whose place in the file is unknown.
        torch.save(internals.tree_map_only(TensorEntry, TensorEntry.whole, tree), path)
        return
    entries = {id(leaf): leaf for leaf in leaves if isinstance(leaf, TensorEntry)}
    # torch lays the file out from memory that is never touched, and leaves gaps for the values.
    untouched = {
        key: torch.empty(0, dtype=entry.dtype, device="cpu")
        .set_(torch.UntypedStorage(entry.nbytes, device="cpu"))
        .view(entry.shape)
        for key, entry in entries.items()
    }
    with torch.serialization.skip_data():
        torch.save(internals.tree_map_only(TensorEntry, lambda e: untouched[id(e)], tree), path)
    laid_out = internals.tree_leaves(torch.load(path, map_location="meta", weights_only=False))
    with path.open("r+b") as file:
        for leaf, place in zip(leaves, laid_out, strict=True):
            if entries.pop(id(leaf), None) is not None and leaf.nbytes:
                file.seek(dispatch.archive_offset(place))
                tensorfile.write_blocks((file, block) for block in leaf.blocks(small_blocks))


def map_file(path: Path) -> tuple[Any, dict[str, str] | None]:
    """Return a file's contents, and its metadata if it is safetensors.

    The tensors are mapped. What is read of them stays resident until all of them are dropped.
    """
    try:
        with path.open("rb") as file:
            safe = file.read(9)[8:] == b"{"  # A length, then a JSON header.
        if not safe:
            mmap = zipfile.is_zipfile(path)  # The format from before torch 1.6 cannot be mapped.
            with torch.serialization.safe_globals(_NUMPY_SCALARS):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap), None
        with safetensors.safe_open(path, "pt") as opened:
            keys = opened.offset_keys()
            return {key: opened.get_tensor(key) for key in keys}, opened.metadata() or {}
    except Exception as error:  # Each format has errors of its own.
        raise CheckpointError(f"Cannot read {path}: {error}") from error


_PICKLED = "non_tensor_keys"


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and only plain values are read")


def flatten_state(saved: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return an optimizer's state dict, or a shard of its state, as safetensors and metadata.

    As ColossalAI's ``use_async`` writes it, the keys are ``state.ID.NAME`` and ``param_groups``.
    What is no tensor is stored as its pickle.
    """
    states = saved.get("state", saved)
    more = saved.keys() - {"state", "param_groups", "loss_scale"} if "state" in saved else ()
    if more or not all(type(i) is int and isinstance(each, Mapping) for i, each in states.items()):
        raise Unsupported("safetensors cannot hold this optimizer's state. Leave use_async out.")
    flat = {f"state.{i}.{name}": v for i, state in states.items() for name, v in state.items()}
    metadata = {}
    if "param_groups" in saved:
        flat["param_groups"] = saved["param_groups"]
    if "loss_scale" in saved:
        metadata["loss_scale"] = json.dumps(saved["loss_scale"])
    others = {
        k: pickle.dumps(v) for k, v in flat.items() if not isinstance(v, Tensor | TensorEntry)
    }
    for data in others.values():
        _PlainValues(io.BytesIO(data)).load()  # Fail now, and not when the run is to resume.
    flat |= {key: from_bytes(data) for key, data in others.items()}
    return flat, metadata | {_PICKLED: json.dumps(list(others))}


def unflatten_state(flat: Mapping[str, Any], metadata: Mapping[str, str]) -> dict[Any, Any]:
    """Undo ``flatten_state``."""
    flat, states = dict(flat), dict[Any, Any]()
    for key in json.loads(metadata.get(_PICKLED, "[]")):
        flat[key] = _PlainValues(io.BytesIO(flat[key].numpy().tobytes())).load()
    groups = flat.pop("param_groups", None)
    for key, value in flat.items():
        _, number, name = key.split(".", 2)
        states.setdefault(int(number), {})[name] = value
    if groups is None:
        return states
    scale = {"loss_scale": json.loads(metadata["loss_scale"])} if "loss_scale" in metadata else {}
    return {"state": states, "param_groups": groups, **scale}
