"""Replay recorded operators on a CPU as a GPU replays a graph, stale addresses and all."""

import ctypes
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from overbrim.engine.preparation.api import engine_of
from overbrim.kernels import cache_table
from overbrim.platform.devices import Device
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import internals


def _at(address, numel, dtype):
    """Return a tensor on memory that it does not keep alive."""
    raw = (ctypes.c_char * (numel * dtype.itemsize)).from_address(address)
    return torch.frombuffer(raw, dtype=dtype)


def _by_address(tensor):
    if not tensor.numel():
        return tensor.new_empty(tensor.shape)
    extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))  # noqa: B905
    return _at(tensor.data_ptr(), extent, tensor.dtype).as_strided(tensor.shape, tensor.stride())


@torch.library.custom_op("overbrim_tests::decode_attention", mutates_args=())
def decode_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
    table: torch.Tensor,
    entry: torch.Tensor,
    window: int,
    scale: float,
) -> torch.Tensor:
    """What the Triton kernel does, in torch's operators."""
    line, origin, rows = entry.tolist(), table.data_ptr(), len(query)
    capacity, count = line[cache_table.CAPACITY], line[cache_table.COUNT]
    seen = slice(max(0, count + 1 - window) if window else 0, count + 1)
    cached = []
    for new, column in ((key, cache_table.KEYS), (value, cache_table.VALUES)):
        whole = _at(origin + line[column], new.numel() * capacity, new.dtype)
        whole = whole.view(*new.shape[:2], capacity, -1)
        whole[:, :, count] = new[:, :, 0]
        used = whole[:, :, seen].to(query.dtype).float()
        cached.append(used.repeat_interleave(query.size(1) // new.size(1), 1))
    stride = line[cache_table.MASK_STRIDE]
    mask = _at(origin + line[cache_table.MASK], (rows - 1) * stride + count + 1, torch.bool)
    mask = mask.as_strided((rows, count + 1), (stride, 1))[:, None, None, seen]
    with torch.autocast("cpu", enabled=False):
        scores = (query.float() @ cached[0].mT * scale).masked_fill(~mask, -torch.inf)
        scores = F.pad(scores, (0, 1), value=-torch.inf)
        if sinks is not None:
            scores[..., 0, -1] = sinks
        return (scores.softmax(-1)[..., :-1] @ cached[1]).transpose(1, 2).to(query.dtype)


class _Made:
    def __init__(self, number):
        self.number = number


@internal
class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.made, self.numbers, self.outputs = [], [], {}, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.lift_fresh.default:  # Its operand was filled by the host.
            self.calls.append((torch.clone, (args[0].clone(),), {}))
        else:
            self.calls.append((op, *tree_map_only(torch.Tensor, self.stand_in, (args, kwargs))))
        for each in tree_leaves(result):
            self.numbers[id(each)] = len(self.made)
            self.made.append(each)
        return result

    def stand_in(self, tensor):
        if id(tensor) in self.numbers:
            return _Made(self.numbers[id(tensor)])
        with internals.plain_torch():
            return _by_address(tensor)

    def finish(self, result):
        tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.outputs = [(x.fill_(torch.nan), self.numbers[id(x)]) for x in tensors]
        self.made = self.numbers = None

    def replay(self):
        made = []

        def look_up(stand_in):
            return made[stand_in.number]

        with torch.autocast("cpu", enabled=False):
            for op, *arguments in self.calls:
                args, kwargs = tree_map_only(_Made, look_up, arguments)
                made += tree_leaves(op(*args, **(kwargs or {})))
        for output, number in self.outputs:
            output.copy_(made[number])


def _capture(device, work, beside):
    with RecordedGraph() as graph:
        result = work()
    graph.finish(result)
    return graph, result


@contextmanager
def replaying():
    """Inside, a model on a CPU replays its decode steps. On a GPU it does so anyway."""
    if torch.cuda.is_available():
        yield
        return
    with (
        mock.patch.multiple(Device, captures_graphs=True, capture=_capture),
        mock.patch("overbrim.ops.decoding.step.decode_attention", decode_attention),
    ):
        yield


def replayer_of(model):
    return engine_of(model, "").replayer
