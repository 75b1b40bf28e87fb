"""Let the GPU take slices of the host's Adam update, over PCIe, which is almost idle then.

Its threads draw on the same queue as the host's, so each side does as much as it can. The two
kernels round alike, so the result does not depend on which one takes a slice.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from overbrim.kernels import kernels_for
from overbrim.kernels.codes import Blocks
from overbrim.kernels.coefficients import AdamCoefficients
from overbrim.memory.thread_pool import ThreadPool
from overbrim.memory.tiers import Tiers
from overbrim.optim import host_update
from overbrim.optim.host_update import GpuKernel, SliceQueue
from overbrim.platform.devices import Device, Event, Stream

# One slice is uploaded while another is downloaded. More would only delay the weights' uploads.
_STREAMS = 2
_MOST_ITEMSIZE, _ALIGNMENT, _ARRAYS = 16, 256, 6
# The host steps a smaller run sooner than it could be sent.
_LEAST_NUMEL = 1 << 21


def is_gpu(device: Device) -> bool:
    return device.where.type == "cuda"


def _buffer_bytes() -> int:
    """Return the size of a device buffer that holds all the arrays of one slice."""
    return host_update.TASK_NUMEL * _MOST_ITEMSIZE + _ARRAYS * _ALIGNMENT


class GpuAssistedUpdate:
    """Steps host slices on the GPU, in buffers from the budget of gradients in transit.

    That budget is free until backward. The thread that runs the model calls this class. From
    ``join`` until ``close``, two pool threads copy and update slices, each on its own stream, and
    finish each slice before they report it.
    """

    def __init__(self, tiers: Tiers, *, alone: bool) -> None:
        self._tiers, self._device = tiers, tiers.device
        # With several ranks, a slice could queue behind a collective that is waiting for it.
        self._usable = alone and is_gpu(tiers.device)
        self.allowance_bytes = 0
        self._threads: ThreadPool | None = None
        self._streams: list[Stream] = []
        self._pipeline: _Pipeline | None = None
        self._running: list[Future[None]] = []

    def gpu_kernel(
        self,
        tensors: Sequence[Tensor | None],
        coefficients: AdamCoefficients,
        blocks: Blocks | None,
    ) -> GpuKernel | None:
        """Pin these host tensors, and return a function that steps a slice of them on the GPU.

        Return None if the GPU cannot help, or the run is too small. Nothing may be using the
        tensors.
        """
        present = [tensor for tensor in tensors if tensor is not None]
        worthwhile = len(present[0]) >= _LEAST_NUMEL and self.allowance_bytes >= _buffer_bytes()
        if not (self._usable and worthwhile):
            return None
        if not all(self._tiers.runtime.pinned.pin_in_place(tensor, self) for tensor in present):
            self._usable = False
            return None
        return partial(_step_in_buffer, tensors, coefficients, blocks)

    def join(self, queue: SliceQueue) -> None:
        """Start the GPU's threads on a queue of slices that the host's threads also draw on."""
        if self._threads is None:
            self._streams = [self._device.new_stream() for _ in range(_STREAMS)]
            self._threads = self._tiers.runtime.thread_pool("gpu-update", _STREAMS)
        if self._pipeline is None:
            self._pipeline = _Pipeline(self._streams, self._borrow(), self._device.record_event())
        serve = partial(self._pipeline.serve, queue)
        self._running.append(self._threads.submit(serve, len(self._pipeline.buffers)))

    def _borrow(self) -> list[Tensor]:
        """Allocate a device buffer for each stream, as far as the allowance and memory permit."""
        nbytes, buffers = _buffer_bytes(), []
        with contextlib.suppress(torch.OutOfMemoryError):
            for _ in range(min(_STREAMS, self.allowance_bytes // nbytes)):
                if self._tiers.on_device.fits(nbytes):
                    buffers.append(self._tiers.borrow(nbytes, torch.uint8))
        return buffers

    def close(self) -> bool:
        """Wait for the GPU's current slices, and leave the rest to the host.

        Return whether that freed any device buffer.
        """
        buffers: Sequence[Tensor] = ()
        if self._pipeline is not None:
            self._pipeline.closing = True
            wait(self._running)
            buffers, self._pipeline, self._running = self._pipeline.buffers, None, []
        for buffer in buffers:
            self._tiers.give_back(buffer)
        if not self._usable:  # Pinning was refused, so leave pinned memory to the weights.
            self._tiers.runtime.pinned.unpin(self)
        return bool(buffers)


class _Pipeline:
    """Pairs of a stream and a device buffer. Each pair serves one thread at a time."""

    def __init__(
        self, streams: Sequence[Stream], buffers: Sequence[Tensor], allocated: Event
    ) -> None:
        self.buffers, self._allocated, self.closing = buffers, allocated, False
        self._free = SimpleQueue[tuple[Stream, Tensor]]()
        for pair in zip(streams, buffers, strict=False):
            self._free.put(pair)

    def serve(self, queue: SliceQueue, *_: int) -> None:
        """On a pool thread, step slices from ``queue`` until it is empty or the pipeline closes.

        A slice without a GPU kernel runs on the host, in this thread.
        """
        pair = self._free.get()
        try:
            while not self.closing and (task := next(queue, None)):
                update, start = task
                update.run(
                    start, update.gpu_kernel and partial(self._run, *pair, update.gpu_kernel)
                )
        finally:
            self._free.put(pair)

    def _run(self, stream: Stream, buffer: Tensor, gpu_kernel: GpuKernel, part: slice) -> None:
        """Step one slice on ``stream``, and block until its results are back on the host."""
        try:
            stream.run(partial(gpu_kernel, buffer, part), [self._allocated])
        finally:
            stream.synchronize()


def _step_in_buffer(
    tensors: Sequence[Tensor | None],
    coefficients: AdamCoefficients,
    blocks: Blocks | None,
    buffer: Tensor,
    part: slice,
) -> None:
    """Upload ``part`` of Adam's host arrays into ``buffer``, step it, and download the results.

    All is queued on the current stream, with no sync.
    """
    if blocks is not None:
        part, blocks = blocks.within(part)
    on_host = [None if tensor is None else tensor[part] for tensor in tensors]
    on_host.append(None if blocks is None else blocks.bases)
    copies: list[Tensor | None] = []
    start = 0
    for original in on_host:
        if original is None:
            copies.append(None)
            continue
        place = buffer[start : start + original.nbytes].view(original.dtype).view(original.shape)
        copies.append(place.copy_(original, non_blocking=True))
        start += -(-original.nbytes // _ALIGNMENT) * _ALIGNMENT
    *arrays, bases = copies
    if blocks is not None and bases is not None:
        blocks = blocks._replace(bases=bases)
    kernels_for(buffer).adam(*arrays, coefficients, blocks)
    del on_host[2], copies[2]  # The gradient was only read.
    for original, copy in zip(on_host, copies, strict=True):
        if original is not None and copy is not None:
            original.copy_(copy, non_blocking=True)
