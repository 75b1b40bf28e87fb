"""``ZeroDDP`` and its later spelling, ``GeminiDDP``: a prepared model with Gemini's interface."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim import lazy
from overbrim.chunks.storage_format import master_dtype
from overbrim.compat.devices import DeviceLike, device_budget
from overbrim.compat.distributed.groups import UserGroup
from overbrim.compat.gemini.chunks import ChunkConfig, ChunkManager, init_chunk_manager
from overbrim.compat.gemini.data_parallel import ColoDDP, is_ignored
from overbrim.compat.gemini.params_as_grads import ParamsAsGrads
from overbrim.compat.gemini.policies import GeminiManager
from overbrim.compat.options import check_other_options, refuse_unless_neutral, take
from overbrim.compat.wrappers import ModelWrapper, cast_buffers, cast_floats, scaled_backward
from overbrim.config import Config
from overbrim.engine import (
    PreparedOptimizer,
    deferred_master,
    engine_of,
    prepare_with,
    swap_optimizer,
)
from overbrim.errors import InvalidInput
from overbrim.platform.torch_private import internals


class ZeroDDP(ColoDDP):
    """Prepare ``module`` in ``mixed_precision``, placed as ``gemini_manager`` says. Collective.

    Floating inputs and buffers are cast to that precision, and with ``force_outputs_fp32`` outputs
    to fp32. ``pin_memory`` changes nothing, since transfers always use pinned memory.
    ``settings`` are fields of ``Config``, which replace those chosen here. The plan is for
    ``optimizer``, or else for an AdamW. A placement that is too large raises ``DoesNotFit``. Only
    the training thread calls it.

        model = ZeroDDP(module, GeminiManager("cpu", init_chunk_manager(module)))
    """

    def __init__(
        self,
        module: nn.Module,
        gemini_manager: GeminiManager,
        pin_memory: bool = False,
        force_outputs_fp32: bool = False,
        *,
        mixed_precision: torch.dtype = torch.float16,
        settings: Mapping[str, Any] | None = None,
        optimizer: Optimizer | None = None,
        **options: Any,
    ) -> None:
        ModelWrapper.__init__(self, module)  # The engine does the averaging.
        check_other_options(type(self).__name__, options)
        if mixed_precision not in (torch.float16, torch.bfloat16):
            raise InvalidInput(f"mixed_precision is float16 or bfloat16, not {mixed_precision}.")
        self.gemini_manager, self.chunk_manager = gemini_manager, gemini_manager.chunk_manager
        self.mixed_precision, self.force_outputs_fp32 = mixed_precision, force_outputs_fp32
        self._planning_optimizer = self._prepare(settings or {}, optimizer)
        self.engine = engine_of(module, type(self).__name__)
        self.as_grads = ParamsAsGrads(self.engine)
        self.chunk_manager.attach(self.engine, self.as_grads, keeps_idle=gemini_manager.keeps_idle)
        # On the module, so that `model.module.generate(...)` computes with weights too.
        internals.add_first_pre_hook(module, self.as_grads.suspend)
        module.register_forward_hook(self.as_grads.resume, always_call=True)

    def _prepare(
        self, settings: Mapping[str, Any], optimizer: Optimizer | None
    ) -> Optimizer | None:
        ranks, params = UserGroup(None).size, list(self.module.parameters())
        numel, keep_gathered = self.chunk_manager.settings(ranks)
        config = Config(
            precision="fp16" if self.mixed_precision == torch.float16 else "bf16",
            weights="streamed" if ranks > 1 else "auto",
            activations="keep",
            chunk_size=max(numel, 1) * self.mixed_precision.itemsize,
            ignore=[param for param in params if is_ignored(param)],
            device_memory=device_budget(),
        )
        # Chunks that are kept gathered stay so under any policy.
        kept = {"weights": "resident"} if keep_gathered else {}
        config = replace(config, **{**settings, **kept})
        if optimizer is None and any(param.requires_grad for param in params):
            optimizer = torch.optim.AdamW(params)
        planner = self.gemini_manager.planner(ranks, keep_gathered)
        prepare_with(self.module, optimizer, config, planner, cast=True)
        cast_buffers(self.module, self.mixed_precision)
        return optimizer

    def attach(self, optimizer: Optimizer) -> None:
        """Give the model the program's optimizer, in place of the one that it was planned for."""
        if not isinstance(self._planning_optimizer, PreparedOptimizer):
            raise InvalidInput(
                "This model is frozen, or has its optimizer already. Give it one optimizer, "
                "with parameter groups for different settings."
            )
        if optimizer is not self._planning_optimizer:
            swap_optimizer(self._planning_optimizer.optimizer_step, optimizer)
        self._planning_optimizer = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast_floats((args, kwargs), self.mixed_precision)
        output = self.module(*args, **kwargs)
        if not torch.is_grad_enabled():
            self.chunk_manager.evict_idle()
        if self.force_outputs_fp32:
            return internals.tree_map_only(Tensor, _to_fp32, output)
        return output

    def backward(self, loss: Tensor) -> None:
        """Run backward. Until the step, each parameter reads as its mean gradient. Collective."""
        self.scaled_backward(loss, 1.0)
        chunks = dict.fromkeys(slot.chunk for slot in self.engine.all_slots())
        self.as_grads.gather(chunk for chunk in chunks if chunk.resident)

    def scaled_backward(self, loss: Tensor, scale: float, **options: Any) -> None:
        """Run backward from ``loss * scale``. ``options`` are ``Tensor.backward``'s."""
        self.end_reading()
        scaled_backward(self.engine, loss, scale, **options)
        self.chunk_manager.evict_idle()
        self.as_grads.open()

    def end_reading(self) -> None:
        """Make parameters read as weights again, and release the accessed chunks."""
        self.as_grads.close()
        self.chunk_manager.release_all()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and make parameters read as weights again."""
        self.as_grads.close()
        self.module.zero_grad(set_to_none)

    def state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        only_rank_0: bool = True,
        dtype: torch.dtype | None = None,
    ) -> Any:
        """Return copies of the fp32 masters on the CPU; other ranks get nothing by default."""
        refuse_unless_neutral("state_dict", {"keep_vars": keep_vars}, {"keep_vars": False})
        state: dict[str, Any] = OrderedDict()
        if not only_rank_0 or self.engine.rank == 0:
            with self.as_grads.suspended():
                state = self.module.state_dict(prefix=prefix, keep_vars=True)
                copies = {id(x): self._copy_of(x) for x in state.values() if isinstance(x, Tensor)}
            state.update({key: copies.get(id(value), value) for key, value in state.items()})
        if dtype is not None:
            state.update(cast_floats(dict(state), dtype))
        if destination is None:
            return state
        destination.update(state)
        return destination

    def _copy_of(self, tensor: Tensor) -> Tensor:
        if (slot := self.engine.slot_of(tensor)) is not None:
            return lazy.compute(deferred_master(self.engine, slot, master_dtype(slot.dtype)))
        local = self.engine.locals.get(id(tensor))
        return (tensor.detach() if local is None else local.master()).to("cpu", copy=True)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """Load whole weights, as torch does. Parameters then read as weights. Collective."""
        self.as_grads.close()
        return super().load_state_dict(state_dict, strict, assign)


def _to_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


CHUNK_SIZES = ("search_range_m", "search_range_mb", "min_chunk_size_m", "min_chunk_size_mb")
SEARCH_OPTIONS = (*CHUNK_SIZES, "hidden_dim", "verbose")


class GeminiDDP(ZeroDDP):
    """A ``ZeroDDP`` that takes the arguments of ``ChunkManager`` and ``GeminiManager`` itself.

    Without ``chunk_config_dict`` it searches for a chunk size. ``device`` is the earlier name of
    ``chunk_init_device``. An option that cannot be honoured raises ``Unsupported``.

        model = GeminiDDP(module, placement_policy="auto")
    """

    def __init__(
        self,
        module: nn.Module,
        chunk_config_dict: ChunkConfig | None = None,
        chunk_init_device: DeviceLike | None = None,
        placement_policy: str = "static",
        *,
        shard_param_frac: float = 1.0,
        offload_optim_frac: float = 0.0,
        offload_param_frac: float = 0.0,
        pin_memory: bool = False,
        force_outputs_fp32: bool = False,
        mixed_precision: torch.dtype = torch.float16,
        device: DeviceLike | None = None,
        settings: Mapping[str, Any] | None = None,
        optimizer: Optimizer | None = None,
        **options: Any,
    ) -> None:
        search = take(options, *SEARCH_OPTIONS)
        if options.pop("use_fp8", False):
            settings = {"fp8": True, **(settings or {})}
        init_device = chunk_init_device if device is None else device
        if chunk_config_dict is None:
            chunks = init_chunk_manager(module, init_device, **search)
        elif isinstance(chunk_config_dict, dict):
            chunks = ChunkManager(chunk_config_dict, init_device)
        else:
            raise InvalidInput("chunk_config_dict is a dict. Pass a device as chunk_init_device=.")
        manager = GeminiManager(
            placement_policy,
            chunks,
            shard_param_frac=shard_param_frac,
            offload_optim_frac=offload_optim_frac,
            offload_param_frac=offload_param_frac,
        )
        super().__init__(
            module,
            manager,
            pin_memory,
            force_outputs_fp32,
            mixed_precision=mixed_precision,
            settings=settings,
            optimizer=optimizer,
            **options,
        )
