"""``ShardedTensor`` and ``ShardedParamV2``: the state that op hooks work on, and its size."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from overbrim.compat.devices import DeviceLike, means_device_tier, resolve
from overbrim.compat.options import later_keywords
from overbrim.errors import InvalidInput

live_params = weakref.WeakSet["ShardedParamV2"]()


def placeholder(dtype: torch.dtype, where: torch.device) -> Tensor:
    """One element that stands in for ``param.data`` while the payload holds the values."""
    return torch.full((), float("nan") if dtype.is_floating_point else 0, dtype=dtype, device=where)


class ShardedTensor:
    """A tensor's data as ``payload``: whole at first, and this rank's shard while ``is_sharded``.

    Op hooks replace the payload, from the training thread or from autograd's, never at once.
    ``origin_shape`` and ``origin_numel`` always describe the whole. ``device``, ``dtype`` and
    ``shape`` describe the payload. ``process_group`` is the strategies' default for it.

        data = ShardedTensor(torch.ones(5))
        TensorShardStrategy().shard([data])  # On two ranks, data.shape is now (3,).
    """

    def __init__(self, tensor: Tensor, process_group: dist.ProcessGroup | None = None) -> None:
        self._payload, self.process_group = tensor.detach(), process_group
        self.origin_shape, self.origin_numel = tensor.shape, tensor.numel()
        self.origin_dtype, self.is_sharded = tensor.dtype, False
        self.in_device_tier = tensor.is_cuda  # Without a GPU, the tensor itself cannot tell.

    @property
    def payload(self) -> Tensor:
        return self._payload

    @property
    def device(self) -> torch.device:
        return self._payload.device

    @property
    def dtype(self) -> torch.dtype:
        return self._payload.dtype

    @property
    def shape(self) -> torch.Size:
        return self._payload.shape

    def reset_payload(self, tensor: Tensor) -> None:
        """Make ``tensor`` the payload, without a copy. The caller updates ``is_sharded``."""
        self._payload = tensor.detach()

    def copy_payload(self, tensor: Tensor) -> None:
        """Overwrite the payload's values. Another number of elements raises ``InvalidInput``."""
        if tensor.numel() != self._payload.numel():
            raise InvalidInput(
                f"The payload has {self._payload.numel()} elements, not {tensor.numel()}."
            )
        self._payload.copy_(tensor.detach().reshape(self.shape))


class ShardedParamV2:
    """A parameter's ``ShardedTensor`` and gradient state. It sets itself as ``param.col_attr``.

    The same threads touch it as touch its ``ShardedTensor``.

        ShardedParamV2(param)
        strategy.shard([param.col_attr.sharded_data_tensor])
        param.col_attr.remove_torch_payload()
    """

    @later_keywords(neutral={"set_data_none": False})
    def __init__(self, param: nn.Parameter, process_group: dist.ProcessGroup | None = None):
        self.param, self.process_group = param, process_group
        self.fp16_grad: Tensor | None = None  # this backward's shard of the mean
        self.fp32_grad: Tensor | None = None  # earlier passes', stashed during a backward
        self.bwd_count = 0
        self._data: ShardedTensor | Callable[[], ShardedTensor]
        self._data = ShardedTensor(param.data, process_group)
        vars(param)["col_attr"] = self
        live_params.add(self)

    def defer(self, make: Callable[[], ShardedTensor]) -> None:
        """The parameter has no values yet. ``make`` is called when they are first needed."""
        self._data = make

    @property
    def is_deferred(self) -> bool:
        return not isinstance(self._data, ShardedTensor)

    @property
    def sharded_data_tensor(self) -> ShardedTensor:
        if not isinstance(self._data, ShardedTensor):
            self._data = self._data()
        return self._data

    @property
    def param_is_sharded(self) -> bool:
        return self.sharded_data_tensor.is_sharded

    def remove_torch_payload(self) -> None:
        """Point ``param.data`` at a placeholder of one element."""
        data = self.sharded_data_tensor
        # A change of device or dtype would give the parameter a new place in the graph.
        self.param.data = placeholder(data.dtype, self.param.device)

    def get_memory_usage(self) -> tuple[int, int]:
        """Return the (device, host) bytes of its data and gradients, each tensor once."""
        data, usage = self.sharded_data_tensor, [0, 0]
        held = data.payload, self.fp16_grad, self.fp32_grad, self.param.data, self.param.grad
        tensors = {(t.device, t.data_ptr()): t for t in reversed(held) if t is not None}
        for tensor in tensors.values():
            on_device = tensor.is_cuda or (data.in_device_tier and not torch.cuda.is_available())
            usage[0 if on_device else 1] += tensor.nbytes
        return usage[0], usage[1]


def col_attr(param: Tensor) -> ShardedParamV2:
    if (found := getattr(param, "col_attr", None)) is None:
        raise InvalidInput(
            "A parameter has no col_attr. Build the model inside ZeroInitContext, or set "
            "param.col_attr = ShardedParamV2(param)."
        )
    return found


def data_of(params: Iterable[Tensor]) -> list[ShardedTensor]:
    return [col_attr(param).sharded_data_tensor for param in params]


@later_keywords(target_device="device")
def colo_model_data_tensor_move_inline(t: Tensor | ShardedTensor, device: DeviceLike) -> None:
    """Move a tensor's data, or a ``ShardedTensor``'s payload, to ``device`` in place."""
    if isinstance(t, ShardedTensor):
        t.reset_payload(t.payload.to(resolve(device)))
        t.in_device_tier = means_device_tier(device)
    else:
        t.data = t.data.to(resolve(device))


class MemStatsCollector:
    """Lists of device bytes, with one entry for each ``sample_memstats`` during a collection.

    Model data is what all ``col_attr`` hold. Without a GPU, nothing else can be measured. Op hooks
    sample from the training thread and from autograd's, never at once.

        collector.start_collection()
        collector.sample_memstats()
        peak_bytes = max(collector.overall_cuda)
    """

    @later_keywords("memstats")
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Empty the lists, and end any collection."""
        self.model_data_cuda: list[int] = []
        self.overall_cuda: list[int] = []
        self.non_model_data_cuda: list[int] = []
        self._collecting = False

    def start_collection(self) -> None:
        self._collecting = True

    def finish_collection(self) -> None:
        self._collecting = False

    def sample_memstats(self) -> None:
        """Add an entry to each list. Outside a collection it does nothing."""
        if not self._collecting:
            return
        model = sum(each.get_memory_usage()[0] for each in live_params if not each.is_deferred)
        overall = torch.cuda.memory_allocated() if torch.cuda.is_available() else model
        self.model_data_cuda.append(model)
        self.overall_cuda.append(overall)
        self.non_model_data_cuda.append(overall - model)
