"""Capture CUDA graphs, and find out beforehand whether some code can be captured."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor

from overbrim.platform import resources
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import internals

# The allocator cannot free its cache during a capture, so this much must be free before.
_LEAST_UNCACHED_BYTES = 2 << 30
_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)


class Graph(Protocol):
    def replay(self) -> None: ...


def capture(work: Callable[[], Any], stream: torch.cuda.Stream, beside: Any) -> tuple[Graph, Any]:
    """Record the kernels that ``work`` launches, and return its result, which a replay fills.

    The graph shares its memory with the graph ``beside``, so they must not run at the same time.
    ``torch.cuda.graph`` would also synchronize the device and empty the allocator's cache.
    """
    graph, where = torch.cuda.CUDAGraph(), stream.device
    cached_bytes = torch.cuda.memory_reserved(where) - torch.cuda.memory_allocated(where)
    if resources.free_gpu_bytes(where) - cached_bytes < _LEAST_UNCACHED_BYTES:
        torch.cuda.empty_cache()
    stream.wait_stream(torch.cuda.current_stream(where))
    with ExitStack() as stack:
        if gc.isenabled():  # A finalizer that frees pinned memory would abort the capture.
            stack.callback(gc.enable)
            gc.disable()
        stack.callback(torch.cuda.current_stream(where).wait_stream, stream)
        stack.enter_context(torch.cuda.stream(stream))
        with torch.inference_mode(False):  # It makes the generator's state, which outlives it.
            graph.capture_begin(beside and beside.pool(), capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        return graph, work()


@internal
class _RefusingHostWork(internals.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if op.overloadpacket in _INDEXING:
            reads_values = any(x is not None and x.dtype == torch.bool for x in args[1])
        elif op.overloadpacket is _aten.is_nonzero:  # Under inference mode, it stays whole.
            reads_values = True
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            reads_values = not tags.isdisjoint(op.tags) and "output_size" not in (kwargs or ())
        result = None if reads_values else op(*args, **(kwargs or {}))
        made = [x for x in internals.tree_leaves(result) if isinstance(x, Tensor)]
        # An elementwise kernel takes a number from the host as an argument, and copies nothing.
        takes_numbers = torch.Tag.pointwise in op.tags
        devices = {x.device for x in (*tensors, *made) if x.dim() or x.is_cuda or not takes_numbers}
        copies = len(devices) > 1 or (op is _aten.lift_fresh.default and tensors[0].is_cuda)
        if reads_values or (copies and op.namespace == "aten"):
            raise RuntimeError(f"{op} needs the host")
        return result


def refusing_host_work() -> Any:
    """Return a mode in which an operator raises if it reads a value on the host, or copies one.

    A capture that fails on such an operator can leave CUDA's generator unusable.
    """
    return _RefusingHostWork()
