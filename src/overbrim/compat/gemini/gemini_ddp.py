"""``GeminiDDP``: the later spelling, which makes its own managers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from overbrim.compat.devices import DeviceLike
from overbrim.compat.gemini.chunk_manager import ChunkManager, init_chunk_manager
from overbrim.compat.gemini.chunk_search import ChunkConfig
from overbrim.compat.gemini.policies import GeminiManager
from overbrim.compat.gemini.zero_ddp import ZeroDDP
from overbrim.compat.options import refuse_unless_neutral
from overbrim.errors import InvalidInput

SEARCH_OPTIONS = (
    *("hidden_dim", "search_range_m", "search_range_mb"),
    *("min_chunk_size_m", "min_chunk_size_mb", "verbose"),
)
NEUTRAL = {
    "warmup_non_model_data_ratio": 0.8,
    "steady_cuda_cap_ratio": 0.9,
    "strict_ddp_mode": False,
    "scatter_after_inference": True,
    "master_weights": True,
    "memstats": None,
    "zero_group": None,
    "extra_dp_group": None,
    "fp8_communication": False,
    "use_fp8": False,
}
# These asked for what the engine always does, and never changed a result.
ALWAYS_ON = ("enable_gradient_accumulation", "enable_async_reduce", "max_prefetch")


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
        search = {name: options.pop(name) for name in SEARCH_OPTIONS if name in options}
        options = {name: value for name, value in options.items() if name not in ALWAYS_ON}
        refuse_unless_neutral("GeminiDDP", options, NEUTRAL)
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
        )
