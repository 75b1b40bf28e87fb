"""The user's settings, checked when they are made."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from overbrim.errors import InvalidInput

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


def parse_size(size: object, field: str) -> int:
    """Return the bytes in a size such as ``4096`` or ``"24GiB"``."""
    nbytes = 0
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", size.lower())
        if match and match[2] in _UNITS:
            nbytes = int(Decimal(match[1]) * _UNITS[match[2]])
    elif isinstance(size, int | float) and not isinstance(size, bool) and math.isfinite(size):
        nbytes = int(size)
    if nbytes <= 0:
        raise InvalidInput(
            f"{field}={size!r} is not a size. Give a positive number of bytes, or text such as "
            "'24GiB' (units: B, KB, MB, GB, TB, KiB, MiB, GiB, TiB)."
        )
    return nbytes


def format_size(nbytes: float) -> str:
    """Return a short form of a size for messages."""
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if nbytes >= _UNITS[unit.lower()]:
            return f"{nbytes / _UNITS[unit.lower()]:.2f} {unit}"
    return f"{int(nbytes)} B"


@dataclass(frozen=True, kw_only=True)
class Config:
    """Budgets and choices for ``prepare``. Sizes are bytes, or text such as ``"24GiB"``.

    Args:
        precision: The dtype of the working weights. ``auto`` is bf16 on a GPU that has it, and
            otherwise fp32. Masters and moments are fp32 in any case.
        device_memory: This rank's budget on the device, with activations on a GPU. By default,
            what is free. Models that state the same size share it.
        host_memory: This rank's budget in host memory, shared likewise.
        disk_dir: A folder on a fast local disk, where state may spill.
        disk_space: The most that this rank puts there.
        state: Where masters and optimizer state live. ``auto`` splits them by chunk.
        weights: Whether whole working weights stay on the device between uses.
        moments: How Adam's moments are stored. ``int8`` is lossy.
        gradients: The precision in which micro-batches' gradients are summed. ``auto`` uses the
            working one for 16 at a time, and adds those sums in fp32.
        activations: What becomes of the repeated blocks' activations until backward.
        quantize: How the frozen matrices in the repeated blocks are stored and moved. It is lossy.
        compile: Whether the repeated blocks run through ``torch.compile``. ``auto`` does so on a
            GPU, for large calls of blocks that have fused attention.
        fp8: Lossy: the blocks' large linear layers multiply in fp8. Masters and moments stay exact.
        chunk_size: The size of a chunk. By default, the one with least padding.
        ignore: Parameters, or their names, that stay whole on their rank and are still stepped.
        mesh: The ranks that train the model: one dimension shards, two are replicate x shard.
        timeout: How long ranks wait for each other, in seconds.

    Raises:
        InvalidInput: A value is unknown or malformed.

    Example:
        >>> config = overbrim.Config(device_memory="24GiB", disk_dir="/scratch")
    """

    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    device_memory: int | str | None = None
    host_memory: int | str | None = None
    disk_dir: str | os.PathLike[str] | None = None
    disk_space: int | str | None = None
    state: Literal["auto", "device", "host", "disk"] = "auto"
    weights: Literal["auto", "resident", "streamed"] = "auto"
    moments: Literal["fp32", "int8"] = "fp32"
    gradients: Literal["auto", "fp32", "working"] = "auto"
    activations: Literal["auto", "keep", "recompute", "offload"] = "auto"
    quantize: Literal["nf4", "int8", "fp8", "mxfp4"] | None = None
    compile: Literal["auto"] | bool = "auto"
    fp8: bool = False
    chunk_size: int | str | None = None
    ignore: Iterable[Tensor | str] = ()
    mesh: DeviceMesh | None = None
    timeout: float | timedelta = 600.0

    def __post_init__(self) -> None:
        for field, choices in _CHOICES.items():
            if getattr(self, field) not in choices:
                raise InvalidInput(
                    f"{field}={getattr(self, field)!r} is unknown. "
                    f"Choose one of: {', '.join(choices)}."
                )
        if self.quantize not in (None, "nf4", "int8", "fp8", "mxfp4"):
            raise InvalidInput(
                f"quantize={self.quantize!r} is unknown. Choose one of: nf4, int8, fp8, mxfp4."
            )
        if not (isinstance(self.compile, bool) or self.compile == "auto"):
            raise InvalidInput(
                f"compile={self.compile!r} is unknown. Choose 'auto', True or False."
            )
        if not isinstance(self.fp8, bool):
            raise InvalidInput(f"fp8={self.fp8!r} is unknown. Choose True or False.")
        for field in ("device_memory", "host_memory", "disk_space", "chunk_size"):
            self._bytes(field)
        if not 0 < self._timeout_seconds() < math.inf:
            raise InvalidInput(f"timeout={self.timeout!r} must be a positive number of seconds.")
        if self.mesh is not None and not (isinstance(self.mesh, DeviceMesh) and self.mesh.ndim < 3):
            raise InvalidInput(
                "mesh must be a DeviceMesh with one dimension (shard) or two (replicate x shard)."
            )
        path = os.fspath(self.disk_dir) if isinstance(self.disk_dir, os.PathLike) else self.disk_dir
        if self.disk_dir is not None and (not isinstance(path, str) or not path or "\0" in path):
            raise InvalidInput(f"disk_dir={self.disk_dir!r} is not a path. Give a folder.")
        self._freeze_ignore()

    def _freeze_ignore(self) -> None:
        # A tuple, because a generator such as ``head.parameters()`` can be read only once.
        alone = isinstance(self.ignore, Tensor | str) or not isinstance(self.ignore, Iterable)
        ignore = (self.ignore,) if alone else tuple(self.ignore)
        for item in ignore:
            if not isinstance(item, Tensor | str):
                raise InvalidInput(
                    f"ignore takes parameters or their names, not a {type(item).__name__}. "
                    "For a module, pass module.parameters()."
                )
        object.__setattr__(self, "ignore", ignore)

    def _bytes(self, field: str) -> int | None:
        size = getattr(self, field)
        return None if size is None else parse_size(size, field)

    def _disk_folder(self) -> Path | None:
        return None if self.disk_dir is None else Path(os.path.expanduser(self.disk_dir)).absolute()

    def _timeout_seconds(self) -> float:
        if isinstance(self.timeout, timedelta):
            return self.timeout.total_seconds()
        return float(self.timeout) if isinstance(self.timeout, int | float) else math.nan


# The values that each field accepts, for the fields that are annotated as a plain ``Literal``.
_CHOICES = {
    field: get_args(hint)
    for field, hint in get_type_hints(Config).items()
    if get_origin(hint) is Literal
}
