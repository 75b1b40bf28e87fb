"""``GeminiPlugin``: settings for a ``GeminiDDP`` and its optimizer."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from overbrim.compat.devices import DeviceLike
from overbrim.compat.gemini import gemini_ddp
from overbrim.compat.gemini.chunk_search import ChunkConfig
from overbrim.compat.gemini.gemini_ddp import GeminiDDP
from overbrim.compat.gemini.optimizer import GeminiOptimizer
from overbrim.compat.options import refuse_unless_neutral
from overbrim.distributed.user_group import UserGroup
from overbrim.errors import InvalidInput

_PRECISIONS = {"fp16": torch.float16, "bf16": torch.bfloat16}
_FOR_MODEL = (
    *("shard_param_frac", "offload_optim_frac", "offload_param_frac"),
    *("pin_memory", "force_outputs_fp32", "device"),
    *gemini_ddp.SEARCH_OPTIONS,
    *gemini_ddp.ALWAYS_ON,
)
_FOR_OPTIMIZER = (
    *("gpu_margin_mem_ratio", "initial_scale", "min_scale", "growth_factor", "backoff_factor"),
    *("growth_interval", "hysteresis", "max_scale", "max_norm", "norm_type"),
)
_NEUTRAL = gemini_ddp.NEUTRAL | {
    "tp_size": 1,
    "extra_dp_size": 1,
    "enable_all_optimization": False,
    "enable_fused_normalization": False,
    "enable_flash_attention": False,
    "enable_sequence_parallelism": False,
    "enable_sequence_overlap": False,
    "enable_jit_fused": False,
}


class GeminiPlugin:
    """Takes the arguments of ``GeminiDDP`` and ``GeminiOptimizer``, for ``Booster.boost``.

    ``precision`` is "fp16" or "bf16", and ``initial_scale`` defaults to 2**16. An option that
    cannot be honoured, such as ``tp_size=2``, raises ``Unsupported``.

        booster = Booster(plugin=GeminiPlugin(placement_policy="auto", precision="bf16"))
    """

    def __init__(
        self,
        chunk_config_dict: ChunkConfig | None = None,
        chunk_init_device: DeviceLike | None = None,
        placement_policy: str = "static",
        *,
        precision: str = "fp16",
        **options: Any,
    ) -> None:
        if precision not in _PRECISIONS:
            raise InvalidInput(f"GeminiPlugin's precision is 'fp16' or 'bf16', not {precision!r}.")

        def take(names: tuple[str, ...]) -> dict[str, Any]:
            return {name: options.pop(name) for name in names if name in options}

        self._for_model: dict[str, Any] = take(_FOR_MODEL) | {
            "chunk_config_dict": chunk_config_dict,
            "chunk_init_device": chunk_init_device,
            "placement_policy": placement_policy,
            "mixed_precision": _PRECISIONS[precision],
        }
        self._for_optimizer = {"initial_scale": 2**16} | take(_FOR_OPTIMIZER)
        refuse_unless_neutral("GeminiPlugin", options, _NEUTRAL)

    def wrap(
        self, model: nn.Module, optimizer: Optimizer | None
    ) -> tuple[GeminiDDP, GeminiOptimizer | None]:
        if not isinstance(model, GeminiDDP):
            model = GeminiDDP(model, **self._for_model)
        if optimizer is None or isinstance(optimizer, GeminiOptimizer):
            return model, optimizer
        return model, GeminiOptimizer(optimizer, model, **self._for_optimizer)

    def prepare_dataloader(
        self,
        dataset: Dataset[Any],
        batch_size: int,
        shuffle: bool = False,
        seed: int = 1024,
        drop_last: bool = False,
        **options: Any,
    ) -> DataLoader[Any]:
        """Return a loader of this rank's share of the data."""
        world = UserGroup(None)
        sampler = DistributedSampler[Any](dataset, world.size, world.rank, shuffle, seed)
        return DataLoader(dataset, batch_size, sampler=sampler, drop_last=drop_last, **options)
