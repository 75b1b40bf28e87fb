"""Python values as JSON, so that loading them runs no code. Arrays go to the tensor files.

None, booleans, integers, finite floats, strings and lists stand for themselves. Anything else is
an object with one member, named for its type.
"""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from overbrim.checkpoints.boxes import Box, boxes_of
from overbrim.checkpoints.tensorfile import TensorEntry, from_bytes
from overbrim.engine import Managed
from overbrim.errors import CheckpointError, InvalidInput

_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_SPARSE = {str(kind): kind for kind in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}
_MAX_DEPTH = 100


class StoredTensor(NamedTuple):
    """A tensor in a checkpoint."""

    key: str
    dtype: torch.dtype
    shape: torch.Size
    device_type: str = "cpu"

    def encode(self) -> dict[str, Any]:
        return {"tensor": [self.key, str(self.dtype), list(self.shape), self.device_type]}

    @staticmethod
    def decode(encoded: Any) -> StoredTensor | None:
        """Return None if the value is not a dense tensor."""
        if not isinstance(encoded, dict) or "tensor" not in encoded:
            return None
        key, dtype, shape, device_type = encoded["tensor"]
        return StoredTensor(key, _dtype(dtype), torch.Size(shape), device_type)


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"The checkpoint uses {name}, which this torch lacks. Upgrade torch.")
    return dtype


class Encoder:
    """Collects in ``parts`` the boxes of each tensor that it encodes. It copies no values."""

    def __init__(self, prefix: str) -> None:
        self.parts: dict[str, list[Box]] = {}
        self._prefix = prefix

    def add(self, whole: TensorEntry, span: slice | None) -> dict[str, Any]:
        """Refer to a tensor that the ranks write together. This one writes ``span``, if any."""
        if span is not None:
            self.parts[whole.key] = list(boxes_of(whole, span))
        return StoredTensor(whole.key, whole.dtype, torch.Size(whole.shape)).encode()

    def encode(self, value: Any, key: str, depth: int = 0) -> Any:
        """``key`` names the value in errors, and its tensors in the files."""
        kind, name = type(value), type(value).__name__
        if depth > _MAX_DEPTH:
            _refuse(key[:60] + "...", "contains itself, or is nested too deeply")
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list or _COLLECTIONS.get(name) is kind:
            items = [self.encode(item, f"{key}.{i}", depth + 1) for i, item in enumerate(value)]
            return items if kind is list else {name: items}
        if _MAPPINGS.get(name) is kind:
            pairs = (((k, v), f"{key}.{k}") for k, v in value.items())
            return {name: [[self.encode(x, at, depth + 1) for x in pair] for pair, at in pairs]}
        if isinstance(value, Tensor):
            return self._tensor(value, key)
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._numpy(value, key)
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is complex:
            return {"complex": repr(value)}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if kind in (torch.dtype, torch.device):
            return {name: str(value)}
        _refuse(key, f"is a {kind.__qualname__}")

    def _tensor(self, tensor: Tensor, key: str) -> Any:
        if isinstance(tensor, Managed):
            tensor = tensor.detach().clone()  # Its chunk may be gone by the time it is written.
        if type(tensor) not in (Tensor, nn.Parameter, nn.Buffer):
            _refuse(key, f"is a {type(tensor).__name__}")
        if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            _refuse(key, "is a meta, quantized or nested tensor")
        tensor = tensor.detach()
        if str(tensor.layout) in _SPARSE:
            entries = tensor.to_sparse().coalesce()
            indices = self._tensor(entries.indices(), f"{key}.indices")
            values = self._tensor(entries.values(), f"{key}.values")
            return {"sparse": [str(tensor.layout), list(tensor.shape), indices, values]}
        if tensor.layout != torch.strided:
            _refuse(key, f"has layout {tensor.layout}")
        key = (self._prefix + key).encode(errors="replace").decode()
        while key in self.parts:  # 1 and "1" are different keys of a dict.
            key += "'"
        self.add(TensorEntry.of(key, tensor), slice(0, tensor.numel()))
        return StoredTensor(key, tensor.dtype, tensor.shape, tensor.device.type).encode()

    def _numpy(self, value: Any, key: str) -> Any:
        array = np.asarray(value)
        if array.dtype.kind not in "biufcmMSU":
            _refuse(key, f"is a numpy value of dtype {array.dtype}")
        shape = list(array.shape) if isinstance(value, np.ndarray) else None
        return {"numpy": [array.dtype.str, shape, self._tensor(from_bytes(array.tobytes()), key)]}


def _refuse(key: str, problem: str) -> NoReturn:
    raise InvalidInput(
        f"Cannot save {key}: it {problem}. A checkpoint holds no pickles, only None, numbers, "
        "strings, bytes, ordinary tensors, numpy arrays, and plain lists, tuples, sets and dicts "
        "of these. Convert it, or pass its state_dict()."
    )


def decode(encoded: Any, read: Callable[[StoredTensor], Tensor]) -> Any:
    if isinstance(encoded, list):
        return [decode(item, read) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    if (stored := StoredTensor.decode(encoded)) is not None:
        return read(stored)
    ((name, content),) = encoded.items()
    if name in _MAPPINGS:
        return _MAPPINGS[name](dict(decode(content, read)))
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](decode(content, read))
    return _LEAVES[name](decode(content, read))


def _array(content: list[Any]) -> Any:
    code, shape, data = content
    # frombuffer refuses object dtypes, whose bytes would be pointers.
    array = np.frombuffer(data.numpy().data, np.dtype(code))
    return array[0] if shape is None else array.reshape(shape)


def _sparse(content: list[Any]) -> Tensor:
    layout, shape, indices, values = content
    tensor = torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, check_invariants=True
    )
    return tensor.coalesce().to_sparse(layout=_SPARSE[layout])


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "range": lambda bounds: range(*bounds),
    "dtype": _dtype,
    "device": torch.device,
    "numpy": _array,
    "sparse": _sparse,
}
