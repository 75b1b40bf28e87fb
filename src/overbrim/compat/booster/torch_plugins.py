"""``TorchDDPPlugin`` and ``TorchFSDPPlugin``, as plans of the engine."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from overbrim.compat.booster.plugin import DTYPES, DPPluginBase
from overbrim.compat.devices import get_current_device
from overbrim.errors import Unsupported


class TorchDDPPlugin(DPPluginBase):
    """Data parallel: every rank has all weights and state. The Booster chooses the precision.

    Unused parameters are always found. With ``broadcast_buffers``, each step ends by giving all
    ranks the buffers of rank 0. An option that cannot be honoured raises ``Unsupported``.

        booster = Booster(plugin=TorchDDPPlugin(), mixed_precision="bf16")
    """

    def __init__(
        self,
        find_unused_parameters: bool = False,
        *,
        broadcast_buffers: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._settings["weights"] = "resident"
        self._replicated, self.broadcast_buffers = True, broadcast_buffers


class TorchFSDPPlugin(DPPluginBase):
    """ZeRO-3 over ``process_group``. The arguments are ``FullyShardedDataParallel``'s.

    A ``sharding_strategy`` that keeps whole weights does so here. ``mixed_precision`` gives the
    precision, or else the Booster does; buffers keep their dtype. An option that cannot be honoured
    raises ``Unsupported``.

        booster = Booster(plugin=TorchFSDPPlugin(cpu_offload=CPUOffload(offload_params=True)))
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        sharding_strategy: Any = None,
        cpu_offload: Any = None,
        *,
        mixed_precision: Any = None,
        ignored_modules: Iterable[nn.Module] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not isinstance(process_group, dist.ProcessGroup | None):
            raise Unsupported(
                "TorchFSDPPlugin takes one process_group. For replicas, give extra_dp_size."
            )
        self._process_group = process_group
        strategy = "FULL_SHARD" if sharding_strategy is None else sharding_strategy.name
        offload = getattr(cpu_offload, "offload_params", cpu_offload)
        if strategy not in ("FULL_SHARD", "HYBRID_SHARD"):
            self._settings["weights"] = "resident"
        elif offload or self.world_size > 1:
            self._settings["weights"] = "streamed"
        self._settings["state"] = "host" if offload else "auto"
        self._settings["ignore"] = [p for m in ignored_modules or () for p in m.parameters()]
        if mixed_precision is not None:
            if (dtype := mixed_precision.param_dtype) is not None:
                self._set_precision({d: name for name, d in DTYPES.items()}.get(dtype, dtype))
                self.cast_inputs = mixed_precision.cast_root_forward_inputs
            self._set_reduce_dtype(mixed_precision.reduce_dtype)

    def _mesh(self) -> DeviceMesh | None:
        if self._process_group is None:
            return super()._mesh()
        if self.extra_dp_size != 1:
            raise Unsupported("Give TorchFSDPPlugin a process_group or extra_dp_size, not both.")
        return DeviceMesh.from_group(self._process_group, get_current_device().type)
