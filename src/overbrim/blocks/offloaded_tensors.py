"""Copy activations to pinned memory or a disk in forward, and back to the device in backward."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from overbrim.errors import DiskError
from overbrim.memory.activation_store import store_in_use
from overbrim.memory.disk import DiskArray
from overbrim.memory.runtime import Runtime, runtime_for
from overbrim.platform.devices import Event
from overbrim.platform.forks import never_free_in_children
from overbrim.platform.torch_private import internals

# Kernels are chosen by alignment, so a tensor must come back aligned as it left.
_ALIGNMENT_BYTES = 64
_SMALL_BYTES = 256 << 10


def can_offload(tensor: Tensor) -> bool:
    """Is this a plain strided tensor, which a copy of its bytes reproduces exactly?"""
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and internals.storage_id_of(tensor) is not None
        and tensor.numel() > 0
    )


def is_small(tensor: Tensor) -> bool:
    """Is the tensor so small that a copy, to protect it from edits, costs next to nothing?"""
    return can_offload(tensor) and _span_bytes(tensor) <= _SMALL_BYTES


def _span_bytes(tensor: Tensor) -> int:
    start, stop = _span(tensor)
    return stop - start


def _span(tensor: Tensor) -> tuple[int, int]:
    """Return the range of bytes of its storage that a tensor reaches."""
    first = int(tensor.storage_offset())
    last = first + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    start = first * tensor.itemsize
    return start - start % _ALIGNMENT_BYTES, (last + 1) * tensor.itemsize


def _bytes_of(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Return a range of the tensor's storage as a uint8 view."""
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return raw.set_(tensor.untyped_storage(), start, (stop - start,), (1,))


def _view(buffer: Tensor, offset_bytes: int, like: Tensor) -> Tensor:
    """Return a view into a byte buffer, with the dtype, shape and strides of ``like``."""
    offset = (int(buffer.storage_offset()) + offset_bytes) // like.itemsize
    view = torch.empty(0, dtype=like.dtype, device=buffer.device)
    return view.set_(buffer.untyped_storage(), offset, like.shape, like.stride())


def duplicate(tensor: Tensor) -> Tensor:
    """Copy a tensor with its strides, which ``clone`` keeps only for dense ones."""
    with internals.plain_torch():
        start, stop = _span(tensor)
        offset_bytes = int(tensor.storage_offset()) * tensor.itemsize - start
        return _view(_bytes_of(tensor, start, stop).clone(), offset_bytes, tensor)


_newest = weakref.WeakKeyDictionary[Runtime, weakref.ref["OffloadedTensors"]]()


def prefetch_when_backward_starts(args: Any, output: Any) -> None:
    """Hook a model's output to prefetch the latest offload, which backward needs first."""
    waiting = [ref for ref in _newest.values() if ref() is not None]

    def prefetch(grad: Tensor) -> None:
        while waiting:
            if (group := waiting.pop()()) is not None:
                group.prefetch()

    for value in internals.tree_leaves(output) if waiting else ():
        if isinstance(value, Tensor) and value.grad_fn is not None:
            with internals.no_subclasses():  # Or lazy logits would compute their whole gradient.
                value.register_hook(prefetch)


class OffloadedTensors:
    """Tensors of one device, packed into one host buffer. The copy starts in the constructor.

    The thread that runs forward makes it and calls ``release_originals``. Autograd's thread calls
    ``prefetch`` and ``fetch`` later, and any thread may finalize it. Copies run on the runtime's
    offload and reload streams, or the disk's,
    behind the work queued on the current stream.

    Between calls, ``_last`` is the event of the latest copy that uses the host buffer.
    ``_originals`` and ``_prefetched`` keep device memory alive while a copy may still use it.
    """

    _host: Tensor | DiskArray | None = None
    _originals: list[Tensor] | None = None
    _prefetched: Tensor | None = None

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._runtime = runtime = runtime_for(tensors[0].device)
        self._entries: list[tuple[int, Tensor]] = []  # an offset in bytes, and a meta tensor
        self._nbytes = 0
        never_free_in_children(self)
        with internals.plain_torch():
            pieces = self._lay_out(tensors)
            store = store_in_use(runtime)
            host: Tensor | DiskArray | None = store.place(self._nbytes) if store else None
            self._last = Event()
            if host is None:
                host, self._last = runtime.pinned.borrow(self._nbytes)
            self._host, self._originals = host, list(pieces.values())

            def copy_out() -> None:
                for offset, piece in pieces.items():
                    if isinstance(host, DiskArray):
                        host.disk.write(host, offset, piece)
                    else:
                        host[offset : offset + len(piece)].copy_(piece, non_blocking=True)

            stream = host.disk.download if isinstance(host, DiskArray) else runtime.offload_stream
            self._last = stream.run(copy_out, [runtime.device.record_event(), self._last])
        self._previous, _newest[runtime] = _newest.get(runtime), weakref.ref(self)

    def _lay_out(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        """Assign offsets in the host buffer, and return the bytes to copy to each."""
        offsets: dict[tuple[int | None, int, int], int] = {}
        pieces = {}
        for tensor in tensors:
            start, stop = _span(tensor)
            if (key := (internals.storage_id_of(tensor), start, stop)) not in offsets:
                offsets[key] = self._nbytes + -self._nbytes % _ALIGNMENT_BYTES
                pieces[offsets[key]] = _bytes_of(tensor, start, stop)
                self._nbytes = offsets[key] + stop - start
            like = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )
            inset = int(tensor.storage_offset()) * tensor.itemsize - start
            self._entries.append((offsets[key] + inset, like))
        return pieces

    def release_originals(self) -> None:
        """Order later work behind the copy, so that it may overwrite or free the originals."""
        if self._originals is not None:
            self._last.wait()
            self._originals = None

    def prefetch(self) -> None:
        """Start the copy back, unless it has started or the originals are still held."""
        if self._prefetched is not None or self._originals is not None:
            return
        assert self._host is not None
        device = self._runtime.device
        with internals.plain_torch():
            host, self._prefetched = self._host, (buffer := device.empty(self._nbytes, torch.uint8))

            def copy_in() -> None:
                if isinstance(host, DiskArray):
                    host.disk.read(host, 0, buffer)
                else:
                    buffer.copy_(host[: len(buffer)], non_blocking=True)

            on_disk = isinstance(host, DiskArray)
            stream = (
                host.disk.upload if isinstance(host, DiskArray) else self._runtime.reload_stream
            )
            # A write has ended by now, since the originals are released.
            after = [device.record_event(), *[self._last] * (not on_disk)]
            self._last = stream.run(copy_in, after)

    def fetch(self) -> list[Tensor]:
        """Return device copies, and prefetch the previous offload, which backward needs next."""
        self.prefetch()
        buffer, self._prefetched = self._prefetched, None
        assert buffer is not None
        self._last.wait()
        if self._previous is not None and (previous := self._previous()) is not None:
            previous.prefetch()
        with internals.plain_torch():
            return [_view(buffer, offset, like) for offset, like in self._entries]

    def __del__(self) -> None:
        """Wait for a copy that still uses device memory, and return the host buffer to its pool."""
        if self._host is None:
            return
        if self._prefetched is not None or self._originals is not None:
            with suppress(DiskError):  # Device memory that a copy still uses is about to be freed.
                self._last.synchronize()
        if isinstance(self._host, Tensor):
            self._runtime.pinned.give_back(self._host, self._last)


class MultiDeviceOffload:
    """Offloads a list of tensors, with one ``OffloadedTensors`` for each of their devices."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._devices = [tensor.device for tensor in tensors]
        self._by_device = {
            where: OffloadedTensors([tensor for tensor in tensors if tensor.device == where])
            for where in dict.fromkeys(self._devices)
        }

    def release_originals(self) -> None:
        for group in self._by_device.values():
            group.release_originals()

    def fetch(self) -> list[Tensor]:
        fetched = {where: iter(group.fetch()) for where, group in self._by_device.items()}
        return [next(fetched[where]) for where in self._devices]
