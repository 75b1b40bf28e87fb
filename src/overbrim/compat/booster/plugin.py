"""What all plugins share: their bases, and the wrappers that ``boost`` returns outside Gemini."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from overbrim.compat.booster import lora
from overbrim.compat.booster.boosted import no_sync
from overbrim.compat.booster.checkpoint_io import CheckpointIO
from overbrim.compat.booster.sync_batch_norm import synchronize_batch_norms
from overbrim.compat.devices import device_budget, get_current_device
from overbrim.compat.distributed.groups import UserGroup, launched_group
from overbrim.compat.distributed.initialize import OnAllRanks
from overbrim.compat.options import check_other_options
from overbrim.compat.utils import rank_sampler, seeded_loader
from overbrim.compat.wrappers import (
    DynamicScale,
    ModelWrapper,
    OptimizerWrapper,
    ScaledOptimizer,
    cast_buffers,
    cast_floats,
)
from overbrim.config import Config
from overbrim.engine import engine_of, prepare
from overbrim.errors import InvalidInput, Unsupported

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
SCALE_RULES = (
    *("min_scale", "growth_factor", "backoff_factor"),
    *("growth_interval", "hysteresis", "max_scale"),
)


class Plugin:
    """A way to train a model: a few fields of ``Config``, and the rules of a step.

    The plain one keeps the model in this process, and serves a ``Booster`` with no plugin. Each
    subclass sets the attributes below.

        isinstance(booster.plugin, Plugin)
    """

    def __init__(self) -> None:
        self.precision: str | None = None  # None leaves it to the Booster, or else to the model.
        self.max_norm, self.norm_type = 0.0, 2.0
        self.cast_inputs = self.broadcast_buffers = self.uses_up_grads = False
        self._buffer_dtype: torch.dtype | None = None  # None leaves the buffers as they are.
        self._scale = DynamicScale(2**16, growth_interval=2000)  # As torch's GradScaler.
        self._settings: dict[str, Any] = {}

    def support_no_sync(self) -> bool:
        return True

    def support_lora(self) -> bool:
        return True

    def control_precision(self) -> bool:
        return self.precision is not None

    def control_device(self) -> bool:
        return True

    def control_checkpoint_io(self) -> bool:
        return True

    def supported_devices(self) -> list[str]:
        return [get_current_device().type]

    def supported_precisions(self) -> list[str]:
        return list(DTYPES)

    def get_checkpoint_io(self) -> CheckpointIO:
        return CheckpointIO()

    enable_lora = staticmethod(lora.enable_lora)
    no_sync = staticmethod(no_sync)

    def wrap(
        self, model: nn.Module, optimizer: Optimizer | None, mixed_precision: str | None
    ) -> tuple[ModelWrapper, OptimizerWrapper | None]:
        """Prepare both, and return their wrappers. Collective."""
        if isinstance(model, ModelWrapper):
            if optimizer is None or isinstance(optimizer, OptimizerWrapper):
                return model, optimizer
            raise Unsupported(
                "This model is boosted already, so it cannot take a new optimizer. Give the model "
                "and its optimizer to one call of boost."
            )
        precision = self.precision or mixed_precision or _own_precision(model)
        model = self._convert(model)
        settings: dict[str, Any] = {"precision": precision, "device_memory": device_budget()}
        prepare(model, optimizer, Config(**settings, **self._settings_for(model)))
        if self._buffer_dtype is not None:
            cast_buffers(model, self._buffer_dtype)
        cast_to = DTYPES[precision] if self.cast_inputs and precision != "fp32" else None
        boosted = BoostedModel(model, cast_to, DTYPES[mixed_precision] if mixed_precision else None)
        if optimizer is None:
            return boosted, None
        return boosted, BoostedOptimizer(optimizer, boosted, replace(self._scale), self)

    def _settings_for(self, model: nn.Module) -> dict[str, Any]:
        """Return the fields of ``Config`` that this plugin and ``enable_lora`` ask for."""
        return self._settings | lora.quantization_settings(model) | {"mesh": self._mesh()}

    def _convert(self, model: nn.Module) -> nn.Module:
        return model

    def _mesh(self) -> DeviceMesh | None:
        if (world := launched_group()).size == 1:
            return None
        alone = dist.new_group([world.rank], use_local_synchronization=True)
        assert isinstance(alone, dist.ProcessGroup)
        return DeviceMesh.from_group(alone, get_current_device().type)


class DPPluginBase(Plugin, OnAllRanks):
    """The base of the plugins that train one model on all ranks, each with its own data.

    ``extra_dp_size`` is the number of replicas of each shard. If it does not divide the number of
    ranks, ``boost`` raises ``InvalidInput``. ``use_fp8`` is ``Config.fp8``.

        loader = plugin.prepare_dataloader(dataset, batch_size=8, shuffle=True)
    """

    def __init__(self, extra_dp_size: int = 1, use_fp8: bool = False, **options: Any) -> None:
        super().__init__()
        check_other_options(type(self).__name__, options)
        self.extra_dp_size = extra_dp_size
        self._replicated = False  # as under DistributedDataParallel
        if use_fp8:
            self._settings["fp8"] = True

    @property
    def dp_size(self) -> int:
        return self.world_size

    def prepare_dataloader(
        self,
        dataset: Dataset[Any],
        batch_size: int,
        shuffle: bool = False,
        seed: int = 1024,
        drop_last: bool = False,
        pin_memory: bool = False,
        num_workers: int = 0,
        distributed_sampler_cls: type | None = None,
        **options: Any,
    ) -> DataLoader[Any]:
        """Return a loader of this rank's part of the data.

        ``seed`` seeds the workers, and ``loader.sampler.set_epoch`` changes the order. The sampler
        is a ``DistributedSampler`` by default. The other arguments are ``DataLoader``'s.
        """
        options |= {"drop_last": drop_last, "pin_memory": pin_memory, "num_workers": num_workers}
        sampler = rank_sampler(dataset, shuffle, distributed_sampler_cls)
        return seeded_loader(dataset, seed, batch_size=batch_size, sampler=sampler, **options)

    def _set_precision(self, precision: str, choices: tuple[str, ...] = tuple(DTYPES)) -> None:
        if precision not in choices:
            raise InvalidInput(
                f"{type(self).__name__}'s precision is {' or '.join(map(repr, choices))}, not "
                f"{precision!r}."
            )
        self.precision = precision

    def _set_reduce_dtype(self, dtype: torch.dtype | None) -> None:
        if dtype == torch.float32:
            self._settings["gradients"] = "fp32"
        elif dtype is not None and dtype != DTYPES.get(self.precision or "fp32"):
            raise Unsupported(
                f"{type(self).__name__} reduces gradients in the working precision or in fp32, "
                f"not in {dtype}. Leave that dtype out."
            )

    def _mesh(self) -> DeviceMesh | None:
        ranks = self.world_size
        if self.extra_dp_size < 1 or ranks % self.extra_dp_size:
            raise InvalidInput(
                f"extra_dp_size={self.extra_dp_size} must divide the number of ranks, {ranks}."
            )
        if (replicas := ranks if self._replicated else self.extra_dp_size) == 1:
            return None
        return DeviceMesh(get_current_device().type, torch.arange(ranks).view(replicas, -1))

    def _convert(self, model: nn.Module) -> nn.Module:
        """Under ``DistributedDataParallel``, ColossalAI takes batch statistics over all ranks."""
        if not self._replicated or self.world_size == 1:
            return model
        return synchronize_batch_norms(model)


def _own_precision(model: nn.Module) -> str:
    """Return the dtype that most of the weights have: fp32, unless the program cast them."""
    numels = Counter({"fp32": 0})
    for name, dtype in DTYPES.items():
        numels[name] += sum(param.numel() for param in model.parameters() if param.dtype == dtype)
    return numels.most_common(1)[0][0]


class Autocast(nn.Module):
    """Calls a criterion under autocast."""

    def __init__(self, module: Callable[..., Any], dtype: torch.dtype) -> None:
        super().__init__()
        self.module, self._dtype = module, dtype

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(get_current_device().type, self._dtype):
            return self.module(*args, **kwargs)


class BoostedModel(ModelWrapper):
    """A prepared ``module``. Its inputs are cast to ``cast_to``, or it runs under ``autocast``."""

    def __init__(
        self, module: nn.Module, cast_to: torch.dtype | None, autocast: torch.dtype | None
    ) -> None:
        super().__init__(module)
        self.engine, self._cast_to, self._autocast = engine_of(module, "boost"), cast_to, autocast
        self.engine.grad_store.own.enabled = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._cast_to is not None:
            args, kwargs = cast_floats((args, kwargs), self._cast_to)
        if self._autocast is None:
            return self.module(*args, **kwargs)
        with torch.autocast(get_current_device().type, self._autocast):
            return self.module(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        """Keep gradients on this rank until a later backward. Until then ``.grad`` is its own."""
        return self.engine.no_sync()

    def update_master_params(self) -> None:
        """Programs call it after they edit weights. The engine finds such edits itself."""

    def broadcast_buffers(self) -> None:
        """Give every rank the buffers of rank 0. Collective."""
        by_dtype: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
        for buffer in self.module.buffers():
            # An expanded buffer cannot be written to, and so has not changed.
            if buffer.layout == torch.strided and buffer.numel() and 0 not in buffer.stride():
                by_dtype[buffer.dtype].append(buffer.data)
        for buffers in by_dtype.values():
            UserGroup(None).broadcast(flat := torch.cat([each.flatten() for each in buffers]))
            firsts = flat.split([buffer.numel() for buffer in buffers])
            for buffer, first in zip(buffers, firsts, strict=True):
                buffer.copy_(first.view(buffer.shape))


class BoostedOptimizer(ScaledOptimizer):
    """The prepared optimizer of ``model``. Every step notes the gradients' norm.

    With the plugin's ``uses_up_grads`` a step also clears them, as those of ColossalAI's ZeRO do.
    With its ``broadcast_buffers`` a step ends by giving all ranks the buffers of rank 0.
    """

    def __init__(
        self, optim: Optimizer, model: BoostedModel, scale: DynamicScale, plugin: Plugin
    ) -> None:
        super().__init__(optim, model.engine, scale, plugin.max_norm, plugin.norm_type)
        self.model, self._uses_up_grads = model, plugin.uses_up_grads
        self._broadcast_buffers = plugin.broadcast_buffers and launched_group().size > 1
        self._clipped = False

    def clip_grad_by_norm(self, max_norm: float, norm_type: float = 2.0, **options: Any) -> Tensor:
        """Call ``clip_grad_norm_`` on all groups, and return the norm from before."""
        self._clipped = True
        return super().clip_grad_by_norm(max_norm, norm_type, **options)

    def _update(self) -> None:
        self.engine.grad_store.own.end()  # A step clips and applies the ranks' mean.
        if not (self.max_norm or self._clipped):
            grads = [param.grad for param in self.parameters if param.grad is not None]
            self._grad_norm, self._grad_norm_type = nn.utils.get_total_norm(grads), 2.0
        super()._update()
        self._clipped = False
        if self._uses_up_grads:
            self.zero_grad()
        if self._broadcast_buffers:
            self.model.broadcast_buffers()
