"""``ShardedOptimizerV2``: the program's optimizer, stepping fp32 masters of this rank's shards.

The engine's updates read masters from chunks, hide ``optimizer.state`` and refuse a ``step`` that
is not torch's. Programs here read that state and bring their own optimizers, so the optimizer's own
``step`` runs, once, on all the masters.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from overbrim.compat.devices import get_current_device
from overbrim.compat.legacy_zero.model import ShardedModelV2
from overbrim.compat.legacy_zero.strategies import all_gather, shard_of
from overbrim.compat.legacy_zero.tensors import col_attr
from overbrim.compat.options import later_keywords
from overbrim.compat.wrappers import DynamicScale, OptimizerWrapper
from overbrim.errors import InvalidInput, Unsupported
from overbrim.optim.support import is_elementwise


class ShardedOptimizerV2(OptimizerWrapper):
    """Step ``optimizer`` on fp32 masters of the shards of ``model``, under a dynamic loss scale.

    ``cpu_offload`` keeps masters and state on the host. ``scale_rules`` are ``DynamicScale``'s
    settings. A torch optimizer that needs whole parameters raises ``Unsupported``. Only the
    training thread uses it, and parameters point at their masters only inside its calls.

        optimizer = ShardedOptimizerV2(model, CPUAdam(model.parameters()))
        optimizer.backward(loss)
        optimizer.step()
    """

    @later_keywords(
        "gpu_margin_mem_ratio",
        "verbose",
        neutral={"dp_process_group": None, "mp_process_group": None},
        sharded_model="model",
    )
    def __init__(
        self,
        model: ShardedModelV2,
        optimizer: Optimizer,
        cpu_offload: bool = False,
        initial_scale: float = 2**32,
        **scale_rules: Any,
    ) -> None:
        if not isinstance(model, ShardedModelV2):
            raise InvalidInput("ShardedOptimizerV2 takes a ShardedModelV2, then an optimizer.")
        super().__init__(optimizer, DynamicScale(initial_scale, **scale_rules))
        if type(optimizer).__module__.startswith("torch.") and not is_elementwise(optimizer):
            raise Unsupported(
                f"{type(optimizer).__name__} needs whole parameters, and would get flat shards. "
                "Use an elementwise optimizer, such as Adam."
            )
        self.model = model
        self._where = torch.device("cpu") if cpu_offload else get_current_device()
        self.master_params: dict[Tensor, Tensor] = {}
        # Adagrad makes its state at once, in the shape of the placeholder.
        for param, state in optimizer.state.items():
            if isinstance(optimizer, torch.optim.Adagrad) and not state["step"]:
                start = optimizer.defaults["initial_accumulator_value"]
                state["sum"] = torch.full_like(self._master(param), start)

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Run the model's ``backward`` under the loss scale. Collective."""
        self.model.backward(loss.float() * self.loss_scale, **options)

    def _master(self, param: Tensor) -> Tensor:
        """Return the master, after taking in any edit of the working weight."""
        data = col_attr(param).sharded_data_tensor
        working = data.payload
        if not data.is_sharded:
            working = shard_of(working, self.model.group)
        working = working.to(self._where)
        master = working.to(torch.promote_types(working.dtype, torch.float32))
        if (earlier := self.master_params.get(param)) is not None and master is not working:
            master = torch.where(earlier.to(working.dtype) == working, earlier, master)
        self.master_params[param] = master
        return master

    @contextmanager
    def _as_masters(self, params: list[Tensor]) -> Iterator[None]:
        before = [param.data for param in params]
        try:
            for param in params:
                param.data = self._master(param)
            yield
        finally:
            for param, data in zip(params, before, strict=True):
                param.data = data

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """It uses the gradients up. After an overflow on any rank, every rank skips."""
        assert self._scale is not None
        with torch.enable_grad():
            loss = None if closure is None else closure()
        grads = {param: param.grad for param in self.parameters if param.grad is not None}
        finite = [grad.isfinite().all().to(self._where) for grad in grads.values()]
        overflowed = self.model.group.any(bool(finite) and not torch.stack(finite).all())
        if not overflowed:
            for grad in grads.values():
                grad.data = grad.to(self._where) / self.loss_scale
            with self._as_masters(list(grads)):
                self.optim.step()
            for param in grads:
                self._write_back(param)
        self._scale.update(overflowed)
        self.zero_grad()
        return loss

    def _write_back(self, param: Tensor) -> None:
        data = col_attr(param).sharded_data_tensor
        working = self.master_params[param].to(data.device, data.dtype)
        if not data.is_sharded:
            working = all_gather([working], self.model.group)[0][: data.origin_numel]
        data.copy_payload(working)

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's part of the state, with its masters."""
        masters = {i: self._master(p).clone() for i, p in enumerate(self.parameters)}
        return super().state_dict() | {"masters": masters}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what ``state_dict`` returned on this rank."""
        params = self.parameters
        with self._as_masters(params):  # torch casts the state to be like its parameter.
            super().load_state_dict(state_dict)
        for index, master in state_dict.get("masters", {}).items():
            self.master_params[params[index]] = master.to(self._where, copy=True)
