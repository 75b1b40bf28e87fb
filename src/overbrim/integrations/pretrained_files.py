"""Finds the weight files of a Hugging Face model, and presents their tensors as lazy ones."""

import ctypes
import json
import math
import os
import struct
import sys
import weakref
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from overbrim.checkpoints.shards import read_index
from overbrim.checkpoints.tensorfile import FORMAT_CODES
from overbrim.errors import InvalidInput, Unsupported
from overbrim.lazy import compute, deferred
from overbrim.lazy.storage import lazy_storage_of
from overbrim.memory.arrays import blocks
from overbrim.platform.torch_private.dispatch import archive_offset
from overbrim.platform.torch_private.internals import plain_torch

_DTYPES = {code: dtype for dtype, code in FORMAT_CODES.items()} | {"F8_E8M0": torch.float8_e8m0fnu}
_BYTE_ORDER = sys.byteorder.encode()
_ZIP_HEADER = struct.Struct("<26xHH")  # It ends in the lengths of the two fields that follow it.
_FETCH_AGAIN = "Download or copy the model again."
_SAVE_AGAIN = (
    " Or it has the format from before torch 1.6, which recent torch refuses. If you trust it, "
    "convert it: torch.save(torch.load(path, weights_only=False), path)."
)


def file_names(variant: str | None, use_safetensors: bool | None) -> list[str]:
    """Where weights may be, in the order in which the stock loader looks."""
    infix = f".{variant}" if variant else ""
    names = []
    if use_safetensors is not False:
        names += [f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"]
    if not use_safetensors:
        names += [f"pytorch_model{infix}.bin", f"pytorch_model.bin.index{infix}.json"]
    return names


def fetch_file(source: str, name: str, hub: dict[str, Any]) -> str | None:
    """Return the local path of a model's file, downloaded if need be, or None if it has none."""
    from transformers.utils import cached_file

    try:
        return cached_file(source, name, **hub, _raise_exceptions_for_missing_entries=False)
    except OSError as error:
        raise InvalidInput(f"Cannot fetch {name} of {source}: {error}") from error


def lazy_state_dict(
    source: str, names: list[str], fetch: Callable[[str], str | None], weights_only: bool = True
) -> dict[str, Tensor]:
    """``fetch`` gives the local path of one of the model's files, or None if it has none such."""
    path = next(filter(None, map(fetch, names)), None)
    if path is None:
        raise InvalidInput(
            f"{source} has no weights: looked for {', '.join(names)}. Give a folder that "
            "save_pretrained or overbrim.export wrote, or the name of a model on the Hub."
        )
    if not path.endswith(".json"):
        return open_weights(path, weights_only)

    shard_of, _ = read_index(Path(path))
    tensors: dict[str, Tensor] = {}
    for shard in sorted(set(shard_of.values())):
        found = fetch(shard)
        if found is None:
            raise InvalidInput(f"{path} lists {shard}, which is missing. {_FETCH_AGAIN}")
        tensors |= open_weights(found, weights_only)
    for key in sorted(shard_of.keys() - tensors.keys()):
        raise InvalidInput(f"{path} puts {key} in {shard_of[key]}, which lacks it. {_FETCH_AGAIN}")
    return tensors


def open_weights(path: str, weights_only: bool = True) -> dict[str, Tensor]:
    """As in ``torch.load``, a pickle may run code only with ``weights_only=False``."""
    try:
        if path.endswith(".safetensors"):
            return _open_safetensors(path)
        return _open_pickle(path, weights_only)
    except (OSError, zipfile.BadZipFile, struct.error) as error:
        raise InvalidInput(f"Cannot read {path}: {error}. {_FETCH_AGAIN}") from error


class _WeightFile:
    """Read and not mapped, since mapped pages would count as this process's memory.

    It stays open, so it may be deleted or replaced before its tensors are needed.
    """

    def __init__(self, path: str) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._present_stamp()

    def _present_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer and (count := os.preadv(self._descriptor, [buffer], offset)):
            buffer, offset = buffer[count:], offset + count
        if buffer or self._present_stamp() != self._stamp:
            raise InvalidInput(
                f"{self._path} changed after from_pretrained opened it, and before its weights "
                "were read. Call from_pretrained again, or prepare the model before writing there."
            )

    def read(self, offset: int, numel: int, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(numel, dtype=dtype)
        if numel:
            # Not tensor.numpy(), which would forbid resizing the storage for good.
            raw = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
            self.read_into(memoryview(raw), offset)
        return tensor

    def defer(self, offset: int, numel: int, dtype: torch.dtype) -> Tensor:
        return deferred(_Stretch(self, offset, numel, dtype), (numel,), dtype)


@dataclass(frozen=True)
class _Stretch:
    """The loader of a flat tensor in a file."""

    file: _WeightFile
    offset: int
    numel: int
    dtype: torch.dtype

    def __call__(self) -> Tensor:
        return self.file.read(self.offset, self.numel, self.dtype)

    def read_parts(self) -> Iterator[Tensor]:
        for part in blocks(slice(0, self.numel)):
            offset = self.offset + part.start * self.dtype.itemsize
            yield self.file.read(offset, part.stop - part.start, self.dtype)


def read_part(view: Tensor) -> Tensor:
    """Compute a lazy view of a file's tensor. If it is contiguous, only its own bytes are read."""
    version = lazy_storage_of(view).version
    stretch = None if version is None else version.recorded.function
    if not (isinstance(stretch, _Stretch) and view.is_contiguous()):
        return compute(view)
    offset = stretch.offset + int(view.storage_offset()) * view.element_size()
    return stretch.file.read(offset, view.numel(), view.dtype).view(view.shape)


def _open_safetensors(path: str) -> dict[str, Tensor]:
    try:
        with safe_open(path, framework="pt"):  # Checks the header against the file's size.
            pass
    except SafetensorError as error:
        raise InvalidInput(
            f"{path} is truncated or is not a safetensors file: {error}. {_FETCH_AGAIN}"
        ) from None
    with open(path, "rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    file, tensors = _WeightFile(path), {}
    for key, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise Unsupported(
                f"{key} in {path} has the dtype {entry['dtype']}, which cannot be trained. "
                "Use an unquantized checkpoint."
            )
        offset, shape = start + entry["data_offsets"][0], entry["shape"]
        tensors[key] = file.defer(offset, math.prod(shape), _DTYPES[entry["dtype"]]).view(shape)
    return tensors


def _stored_offsets(path: str) -> set[int]:
    """Return where those records of a zip file begin that can be read as they lie."""
    offsets = set()
    with zipfile.ZipFile(path) as archive, open(path, "rb") as stream:
        for record in archive.infolist():
            if record.filename.endswith("/byteorder") and archive.read(record) != _BYTE_ORDER:
                return set()
            if record.compress_type == zipfile.ZIP_STORED:
                stream.seek(record.header_offset)
                name_bytes, extra_bytes = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
                offsets.add(stream.tell() + name_bytes + extra_bytes)
    return offsets


def _unpickle(path: str, device: str, weights_only: bool) -> dict[str, Tensor]:
    try:
        with plain_torch(dispatch_subclasses=True):
            loaded = torch.load(path, map_location=device, weights_only=weights_only)
    except Exception as error:  # Unpickling damaged bytes can raise almost anything.
        raise InvalidInput(
            f"{path} is truncated, or holds something other than tensors "
            f"({type(error).__name__}). {_FETCH_AGAIN}"
            + ("" if zipfile.is_zipfile(path) else _SAVE_AGAIN)
        ) from error
    if not isinstance(loaded, dict) or not all(isinstance(t, Tensor) for t in loaded.values()):
        raise InvalidInput(f"{path} is not a state dict. Save model.state_dict() there, alone.")
    for kind in {type(tensor) for tensor in loaded.values()}:
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:  # Its storage is empty.
            raise InvalidInput(
                f"{path} holds a {kind.__name__}, which is not a whole, ordinary tensor. "
                "Accelerate 1.11 writes one rank's shards of an adapter so. Use another file."
            )
    return loaded


def _open_pickle(path: str, weights_only: bool) -> dict[str, Tensor]:
    # The format from before torch 1.6 has no table of contents, so it is read whole.
    if zipfile.is_zipfile(path) and (offsets := _stored_offsets(path)):
        loaded = _unpickle(path, "meta", weights_only)
        # So is an archive that was packed again: torch works offsets out from its own layout.
        if all(archive_offset(like) in offsets for like in loaded.values() if like.numel()):
            return _read_in_place(path, loaded)
    loaded = _unpickle(path, "cpu", weights_only)
    return {key: deferred(t.detach().clone, t.shape, t.dtype) for key, t in loaded.items()}


def _read_in_place(path: str, loaded: dict[str, Tensor]) -> dict[str, Tensor]:
    file, tensors = _WeightFile(path), {}
    for key, like in loaded.items():
        # Many tensors may lie in one storage, so take only the stretch that this one spans.
        steps = zip(like.shape, like.stride(), strict=True)
        span = like.numel() and 1 + sum((size - 1) * stride for size, stride in steps)
        offset = archive_offset(like) + int(like.storage_offset()) * like.element_size()
        tensors[key] = file.defer(offset, span, like.dtype).as_strided(like.shape, like.stride())
    return tensors
