"""ColossalAI's checkpoint files: one file, or a folder of shards with an index."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from overbrim.errors import CheckpointError
from overbrim.platform.torch_private import internals


def _write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """An interrupted save leaves the earlier file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write(unfinished := path.with_name(f".{path.name}.unfinished"))
    os.replace(unfinished, path)


def write_file(path: Path, state: Mapping[Any, Any], *, safe: bool = False) -> None:
    if not safe:
        _write_atomically(path, lambda to: torch.save(state, to))
        return
    # safetensors refuses tied tensors.
    untied = {key: t.clone(memory_format=torch.contiguous_format) for key, t in state.items()}
    _write_atomically(path, lambda to: safetensors.torch.save_file(untied, to, {"format": "pt"}))


def write_shards(
    folder: Path, name: str, state: Mapping[Any, Any], shard_bytes: float, **metadata: Any
) -> None:
    """``name`` is that of the single file, such as ``pytorch_model.bin``."""
    shards: list[dict[Any, Any]] = [{}]
    filled = total = 0
    for key, value in state.items():
        nbytes = sum(t.nbytes for t in internals.tree_leaves(value) if isinstance(t, Tensor))
        if shards[-1] and filled + nbytes > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][key], filled, total = value, filled + nbytes, total + nbytes
    stem, suffix = os.path.splitext(name)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"{stem}-{number:05d}-of-{len(shards):05d}{suffix}"
        write_file(folder / file, shard, safe=suffix == ".safetensors")
        weight_map |= dict.fromkeys(map(str, shard), file)
    index = {"metadata": {"total_size": total, **metadata}, "weight_map": weight_map}
    _write_atomically(
        folder / f"{name}.index.json", lambda to: to.write_text(json.dumps(index, indent=2))
    )


def _read_file(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            safe = file.read(9)[8:] == b"{"  # A length, then a JSON header.
        if safe:
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Each format has errors of its own.
        raise CheckpointError(f"Cannot read {path}: {error}") from error


def read(path: Path, *, optimizer: bool = False) -> dict[Any, Any]:
    """Read a file, an index, or a folder that holds one of them."""
    if path.is_dir():
        path = _find_checkpoint(path, optimizer)
    if not path.name.endswith(".index.json"):
        return _read_file(path)
    index, state = json.loads(path.read_text()), dict[Any, Any]()
    for file in dict.fromkeys(index["weight_map"].values()):
        state |= _read_file(path.parent / file)
    if not optimizer:
        return state
    return {"state": state} | _read_file(path.parent / index["metadata"]["param_groups"])


def _find_checkpoint(folder: Path, optimizer: bool) -> Path:
    found = [p for p in folder.glob("*.index.json") if ("pytorch_optim" in p.name) == optimizer]
    if not found and not optimizer:
        found = [*folder.glob("model.safetensors"), *folder.glob("pytorch_model.bin")][:1]
    if len(found) != 1:
        kind = "an optimizer" if optimizer else "a model"
        raise CheckpointError(
            f"{folder} holds {len(found)} checkpoints of {kind}. Name one file or index."
        )
    return found[0]
