"""``GeminiPlugin``: settings for a ``GeminiDDP`` and its optimizer."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.optim import Optimizer

from overbrim.compat.booster.plugin import DTYPES, SCALE_RULES, DPPluginBase, take
from overbrim.compat.devices import DeviceLike
from overbrim.compat.gemini.chunk_search import ChunkConfig
from overbrim.compat.gemini.gemini_ddp import GeminiDDP
from overbrim.compat.gemini.optimizer import GeminiOptimizer
from overbrim.compat.gemini.policies import Fractions
from overbrim.compat.loss_scale import DynamicScale
from overbrim.compat.scaled_optimizer import check_max_norm

_FRACTIONS = ("shard_param_frac", "offload_optim_frac", "offload_param_frac")
_CHUNK_SIZES = ("search_range_m", "search_range_mb", "min_chunk_size_m", "min_chunk_size_mb")
_FOR_MODEL = (*_CHUNK_SIZES, "hidden_dim", "verbose", "force_outputs_fp32", "device")
_FOR_OPTIMIZER = (*SCALE_RULES, "gpu_margin_mem_ratio", "initial_scale", "max_norm", "norm_type")


class GeminiPlugin(DPPluginBase):
    """Takes the arguments of ``GeminiDDP`` and ``GeminiOptimizer``, for ``Booster.boost``.

    ``precision`` is "fp16" or "bf16", and ``initial_scale`` defaults to 2**16. An option that
    cannot be honoured, such as ``tp_size=2``, raises ``Unsupported``.

        booster = Booster(plugin=GeminiPlugin(placement_policy="auto", precision="bf16"))
    """

    tp_size = 1

    def __init__(
        self,
        chunk_config_dict: ChunkConfig | None = None,
        chunk_init_device: DeviceLike | None = None,
        placement_policy: str = "static",
        *,
        precision: str = "fp16",
        **options: Any,
    ) -> None:
        self._fractions = Fractions(**take(options, *_FRACTIONS))
        self._for_model = take(options, *_FOR_MODEL)
        self._for_optimizer = {"initial_scale": 2**16} | take(options, *_FOR_OPTIMIZER)
        super().__init__(**options)
        self._set_precision(precision, ("fp16", "bf16"))
        # Bad values raise now, and not once the model has been prepared.
        self._scale = DynamicScale(
            self._for_optimizer["initial_scale"], **take(dict(self._for_optimizer), *SCALE_RULES)
        )
        self.max_norm = check_max_norm(self._for_optimizer.get("max_norm"))
        self._policy, self._settings["activations"] = placement_policy, "auto"
        if chunk_config_dict is None and self._for_model.keys().isdisjoint(_CHUNK_SIZES):
            self._settings["chunk_size"] = None
        self._for_model |= {
            "chunk_config_dict": chunk_config_dict,
            "chunk_init_device": chunk_init_device,
            "mixed_precision": DTYPES[precision],
        }

    def wrap(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        mixed_precision: str | None = None,
        **settings: Any,
    ) -> tuple[GeminiDDP, GeminiOptimizer | None]:
        if not isinstance(model, GeminiDDP):
            placement, limits = self._placement()
            settings = self._settings | limits | settings | {"mesh": self._mesh()}
            model = GeminiDDP(
                model, **self._for_model, **placement, settings=settings, optimizer=optimizer
            )
        if optimizer is None or isinstance(optimizer, GeminiOptimizer):
            return model, optimizer
        return model, GeminiOptimizer(optimizer, model, **self._for_optimizer)

    def _placement(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Return ``GeminiDDP``'s arguments, and fields of ``Config``.

        A dictated plan cannot follow activations or accumulation. So wherever ``Config`` can say
        what the fractions say, the engine plans within that.
        """
        if self._policy == "auto":
            return {"placement_policy": "auto"}, {"weights": "auto"}
        if self._policy != "static":
            return {"placement_policy": self._policy}, {}
        hosted, sharded = self._fractions.shares(self.world_size)
        if not {hosted, sharded} <= {0, 1}:
            return {"placement_policy": "static", **vars(self._fractions)}, {}
        limits = {
            "state": "host" if hosted else "auto",
            "weights": "streamed" if sharded else "auto",
        }
        return {"placement_policy": "auto"}, limits
