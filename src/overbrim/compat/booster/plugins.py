"""The five plugins, each as settings of the engine."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from overbrim.compat.booster.plugin import DTYPES, SCALE_RULES, DPPluginBase
from overbrim.compat.devices import DeviceLike, get_current_device
from overbrim.compat.gemini.chunks import ChunkConfig
from overbrim.compat.gemini.model import CHUNK_SIZES, SEARCH_OPTIONS, GeminiDDP
from overbrim.compat.gemini.optimizer import GeminiOptimizer
from overbrim.compat.gemini.policies import Fractions
from overbrim.compat.options import take
from overbrim.compat.wrappers import DynamicScale, check_max_norm
from overbrim.errors import InvalidInput, Unsupported

_FRACTIONS = ("shard_param_frac", "offload_optim_frac", "offload_param_frac")
_FOR_MODEL = (*SEARCH_OPTIONS, "force_outputs_fp32", "device")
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
        if chunk_config_dict is None and self._for_model.keys().isdisjoint(CHUNK_SIZES):
            self._settings["chunk_size"] = None
        self._for_model |= {
            "chunk_config_dict": chunk_config_dict,
            "chunk_init_device": chunk_init_device,
            "mixed_precision": DTYPES[precision],
        }

    def wrap(
        self, model: nn.Module, optimizer: Optimizer | None, mixed_precision: str | None
    ) -> tuple[GeminiDDP, GeminiOptimizer | None]:
        if not isinstance(model, GeminiDDP):
            placement, limits = self._placement()
            settings = self._settings_for(model) | limits
            model = GeminiDDP(
                model, **self._for_model, **placement, settings=settings, optimizer=optimizer
            )
        if optimizer is None or isinstance(optimizer, GeminiOptimizer):
            return model, optimizer
        return model, GeminiOptimizer(optimizer, model, **self._for_optimizer)

    def supported_precisions(self) -> list[str]:
        return ["fp16", "bf16"]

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


class _ZeroPlugin(DPPluginBase):
    """Keeps whole weights beside sharded state, with a loss scale and clipping."""

    def __init__(
        self,
        precision: str,
        initial_scale: float,
        max_norm: float,
        cpu_offload: bool,
        **options: Any,
    ) -> None:
        rules = {"hysteresis": 2} | take(options, *SCALE_RULES)
        super().__init__(**options)
        self._set_precision(precision)
        self._buffer_dtype = None if precision == "fp32" else DTYPES[precision]
        self._scale = DynamicScale(initial_scale, **rules)
        self.max_norm, self.cpu_offload = check_max_norm(max_norm), cpu_offload
        self._settings |= {"weights": "resident", "state": "host" if cpu_offload else "auto"}


class LowLevelZeroPlugin(_ZeroPlugin):
    """ZeRO-1 or ZeRO-2, which are one plan here. ``cpu_offload`` keeps the state on the host.

    ``precision`` is "fp16", "bf16" or "fp32", and with ``cast_inputs`` the inputs are cast to it.
    The loss scale's arguments are ``GeminiOptimizer``'s, and ``max_norm`` clips before each step. A
    wrong value raises ``InvalidInput``, and an option that cannot be honoured ``Unsupported``.

        booster = Booster(plugin=LowLevelZeroPlugin(stage=2, precision="bf16", max_norm=1.0))
    """

    def __init__(
        self,
        stage: int = 1,
        precision: str = "fp16",
        initial_scale: float = 2**32,
        *,
        max_norm: float = 0.0,
        norm_type: float = 2.0,
        cpu_offload: bool = False,
        cast_inputs: bool = True,
        communication_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(precision, initial_scale, max_norm, cpu_offload, **options)
        if stage not in (1, 2):
            raise InvalidInput(f"stage is 1 or 2, not {stage!r}. For ZeRO-3, use GeminiPlugin.")
        self._set_reduce_dtype(communication_dtype)
        self.stage, self.norm_type = stage, norm_type
        self.cast_inputs, self.uses_up_grads = cast_inputs, True


class HybridParallelPlugin(_ZeroPlugin):
    """Data parallel with ``zero_stage=0``, and else like ``LowLevelZeroPlugin``.

    A ``tp_size``, ``pp_size`` or ``sp_size`` other than 1 raises ``Unsupported``.

        booster = Booster(plugin=HybridParallelPlugin(1, 1, precision="bf16", zero_stage=1))
    """

    tp_size = pp_size = sp_size = 1
    stage_manager = None
    enable_pipeline_parallelism = False

    def __init__(
        self,
        tp_size: int,
        pp_size: int,
        precision: str = "fp16",
        zero_stage: int = 0,
        *,
        initial_scale: float = 2**16,
        cpu_offload: bool = False,
        max_norm: float = 0.0,
        broadcast_buffers: bool = True,
        communication_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            precision,
            initial_scale,
            max_norm,
            cpu_offload,
            tp_size=tp_size,
            pp_size=pp_size,
            **options,
        )
        if zero_stage not in (0, 1, 2):
            raise InvalidInput(
                f"zero_stage is 0, 1 or 2, not {zero_stage!r}. For ZeRO-3, use GeminiPlugin."
            )
        self._set_reduce_dtype(communication_dtype)
        self.zero_stage, self.cast_inputs = zero_stage, True
        self._replicated = zero_stage == 0
        self.broadcast_buffers = broadcast_buffers and self._replicated
        self.uses_up_grads = zero_stage > 0 or precision != "fp32"

    @property
    def dp_group(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD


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
    precision, or else the Booster does, and the buffers' dtype. An option that cannot be honoured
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
            self._buffer_dtype = mixed_precision.buffer_dtype

    def _mesh(self) -> DeviceMesh | None:
        if self._process_group is None:
            return super()._mesh()
        if self.extra_dp_size != 1:
            raise Unsupported("Give TorchFSDPPlugin a process_group or extra_dp_size, not both.")
        return DeviceMesh.from_group(self._process_group, get_current_device().type)
