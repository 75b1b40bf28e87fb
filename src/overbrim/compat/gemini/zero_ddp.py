"""``ZeroDDP``: a prepared model with the old habits."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim.compat.gemini.colo_ddp import ColoDDP, is_ignored
from overbrim.compat.gemini.params_as_grads import GradientView
from overbrim.compat.gemini.policies import GeminiManager
from overbrim.compat.options import refuse_unless_neutral
from overbrim.compat.wrappers import ModelWrapper, cast_floats
from overbrim.config import Config
from overbrim.distributed.user_group import UserGroup
from overbrim.engine.init.optimizer_swap import swap_optimizer
from overbrim.engine.init.prepare import engine_of, prepare_with
from overbrim.engine.optimizer import PreparedOptimizer
from overbrim.errors import InvalidInput
from overbrim.platform.torch_private import internals

_NEUTRAL = {"strict_ddp_mode": False, "scatter_after_inference": True}


class ZeroDDP(ColoDDP):
    def __init__(
        self,
        module: nn.Module,
        gemini_manager: GeminiManager,
        pin_memory: bool = False,
        force_outputs_fp32: bool = False,
        *,
        mixed_precision: torch.dtype = torch.float16,
        **options: Any,
    ) -> None:
        """What travels is always pinned, so ``pin_memory`` has nothing to add."""
        ModelWrapper.__init__(self, module)  # The engine does the averaging.
        refuse_unless_neutral(type(self).__name__, options, _NEUTRAL)
        if mixed_precision not in (torch.float16, torch.bfloat16):
            raise InvalidInput(f"mixed_precision is float16 or bfloat16, not {mixed_precision}.")
        self.gemini_manager, self.chunk_manager = gemini_manager, gemini_manager.chunk_manager
        self.mixed_precision, self.force_outputs_fp32 = mixed_precision, force_outputs_fp32
        self._stand_in = self._prepare()
        self.engine = engine_of(module, type(self).__name__)
        self.gradient_view = view = GradientView(self.engine)
        self.chunk_manager.serve(self.engine, view, keeps_idle=gemini_manager.keeps_idle)
        # On the module, so that `model.module.generate(...)` computes with weights too.
        internals.add_first_pre_hook(module, view.suspend)
        module.register_forward_hook(view.resume, always_call=True)

    def _prepare(self) -> Optimizer | None:
        """Plan for AdamW, since the program's optimizer does not exist yet."""
        ranks, params = UserGroup(None).size, list(self.module.parameters())
        numel, keep_gathered = self.chunk_manager.settings(ranks)
        config = Config(
            precision="fp16" if self.mixed_precision == torch.float16 else "bf16",
            weights="resident" if keep_gathered else "streamed" if ranks > 1 else "auto",
            activations="keep",
            chunk_size=max(numel, 1) * self.mixed_precision.itemsize,
            ignore=[param for param in params if is_ignored(param)],
        )
        stand_in = torch.optim.AdamW(params) if any(p.requires_grad for p in params) else None
        prepare_with(
            self.module, stand_in, config, self.gemini_manager.planner(ranks, keep_gathered)
        )
        return stand_in

    def attach(self, optimizer: Optimizer) -> None:
        if not isinstance(self._stand_in, PreparedOptimizer):
            raise InvalidInput(
                "This model is frozen, or has its optimizer already. Give it one optimizer, "
                "with parameter groups for different settings."
            )
        swap_optimizer(self._stand_in.optimizer_step, optimizer)
        self._stand_in = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast_floats((args, kwargs), self.mixed_precision)
        output = self.module(*args, **kwargs)
        if not torch.is_grad_enabled():
            self.chunk_manager.evict_idle()
        if self.force_outputs_fp32:
            return internals.tree_map_only(Tensor, _to_fp32, output)
        return output

    def backward(self, loss: Tensor) -> None:
        self.scaled_backward(loss, 1.0)
        self.gradient_view.gather(chunk for chunk in self.engine.chunks if chunk.resident)

    def scaled_backward(self, loss: Tensor, scale: float, **options: Any) -> None:
        self.end_reading()
        if self.engine.scale is not None:
            self.engine.scale.value = scale
        with self.engine.scaled_backward():
            (loss if scale == 1 else loss.float() * scale).backward(**options)
        self.chunk_manager.evict_idle()
        self.gradient_view.open()

    def end_reading(self) -> None:
        self.gradient_view.close()
        self.chunk_manager.release_all()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.gradient_view.close()
        self.module.zero_grad(set_to_none)

    def state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        only_rank_0: bool = True,
        dtype: torch.dtype | None = None,
    ) -> Any:
        """Return the fp32 masters on the CPU; other ranks get nothing by default. Collective."""
        refuse_unless_neutral("state_dict", {"keep_vars": keep_vars}, {"keep_vars": False})
        with self.gradient_view.suspended():
            state = self.module.state_dict(prefix=prefix)
        if only_rank_0 and self.engine.rank != 0:
            state = OrderedDict()
        if dtype is not None:
            state.update(cast_floats(dict(state), dtype))
        if destination is None:
            return state
        destination.update(state)
        return destination

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        self.gradient_view.close()
        return super().load_state_dict(state_dict, strict, assign)


def _to_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
