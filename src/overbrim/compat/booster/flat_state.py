"""An optimizer's state as safetensors, as ColossalAI's ``use_async`` writes it.

The keys are ``state.ID.NAME`` and ``param_groups``. What is no tensor is stored as its pickle.
"""

from __future__ import annotations

import io
import json
import pickle
from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor

from overbrim.checkpoints.tensorfile import TensorEntry, from_bytes
from overbrim.errors import Unsupported

_PICKLED = "non_tensor_keys"


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and only plain values are read")


def flatten(saved: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the tensors and the metadata, for a whole state dict or for a shard of its state."""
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


def unflatten(flat: Mapping[str, Any], metadata: Mapping[str, str]) -> dict[Any, Any]:
    """Undo ``flatten``."""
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
