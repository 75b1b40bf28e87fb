"""The ways of training a workload that are compared. Each builds its model on the device."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import overbrim
from overbrim.bench import qlora, unsloth_peer
from overbrim.bench.models import stock_model, with_adapters, working_dtype
from overbrim.bench.workloads import Workload
from overbrim.ops.attention import varlen
from overbrim.ops.fused_loss import fuse_losses
from overbrim.ops.sliced_loss import slice_losses

_STATE_BYTES_PER_PARAMETER = 14


@dataclass(frozen=True)
class Contender:
    model: nn.Module
    optimizer: torch.optim.Optimizer | None  # Ceilings and stock samplers have none.
    autocast: bool = False
    packs_sequences: bool = True
    muon: torch.optim.Optimizer | None = None


def cap_bytes(workload: Workload, device: torch.device) -> int | None:
    return workload.gpu_cap_bytes if device.type == "cuda" else workload.cpu_cap_bytes


def config_for(workload: Workload, device: torch.device, **choices: Any) -> overbrim.Config:
    return overbrim.Config(
        device_memory=cap_bytes(workload, device),
        host_memory=workload.host_cap_bytes,
        moments=workload.moments,
        quantize=workload.quantize,
        **choices,
    )


def optimizers_for(workload: Workload, model: Any) -> list[torch.optim.Optimizer]:
    if not workload.muon:
        return [torch.optim.AdamW(model.parameters(), lr=workload.lr)]
    matrices = dict.fromkeys(p for p in model.model.layers.parameters() if p.dim() == 2)
    others = [param for param in model.parameters() if param not in matrices]
    muon = torch.optim.Muon(list(matrices), lr=workload.lr, adjust_lr_fn="match_rms_adamw")
    return [torch.optim.AdamW(others, lr=workload.lr), muon]


def trained_model(workload: Workload, device: torch.device) -> nn.Module:
    """Return the model that Overbrim is given. A frozen base needs no fp32 master."""
    dtype = torch.float32 if workload.lora_rank is None else working_dtype(device)
    return with_adapters(stock_model(workload, dtype), workload)


def _fused_adamw(workload: Workload, model: nn.Module) -> torch.optim.Optimizer:
    trained = [param for param in model.parameters() if param.requires_grad]
    return torch.optim.AdamW(trained, lr=workload.lr, fused=True)


def _recomputing(workload: Workload, dtype: torch.dtype) -> Any:
    model = stock_model(workload, dtype)
    if workload.recompute:
        # transformers renamed this method, and newer releases warn about the old name.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    return model


def _ceiling(workload: Workload, device: torch.device) -> Contender:
    with device:
        model = _recomputing(workload, working_dtype(device))
    if device.type == "cuda":  # The loss is then computed as Overbrim computes it.
        whole_bytes = torch.cuda.get_device_properties(device).total_memory
        state_bytes = _STATE_BYTES_PER_PARAMETER * model.num_parameters()
        slice_losses(model, "auto", (workload.gpu_cap_bytes or whole_bytes) - state_bytes)
    return Contender(model, None)


def _fused_ceiling(workload: Workload, device: torch.device) -> Contender:
    with device:
        model = stock_model(workload, working_dtype(device))
    for block in model.model.layers:
        block.compile()
    slice_losses(model, "auto", None)
    fuse_losses(model)
    return Contender(model, None)


def _pytorch(workload: Workload, device: torch.device) -> Contender:
    with device:
        model = with_adapters(_recomputing(workload, torch.float32), workload)
    return Contender(model, _fused_adamw(workload, model), autocast=device.type == "cuda")


def _overbrim(workload: Workload, device: torch.device, **choices: Any) -> Contender:
    with overbrim.lazy_init(), device:
        model = trained_model(workload, device)
    if workload.record_len:
        varlen.use_where_possible(model)
    optimizers = optimizers_for(workload, model)
    overbrim.prepare(model, optimizers, config_for(workload, device, **choices))
    return Contender(model, optimizers[0], muon=optimizers[1] if workload.muon else None)


def _bitsandbytes(workload: Workload, device: torch.device) -> Contender:
    with overbrim.lazy_init(), device:
        base = _recomputing(workload, working_dtype(device))
    qlora.load_in_four_bits(base, device)
    with device:
        model = with_adapters(base, workload)
    return Contender(model, _fused_adamw(workload, model), autocast=device.type == "cuda")


def _unsloth(workload: Workload, device: torch.device) -> Contender:
    model = unsloth_peer.load_with_adapters(workload, device)
    return Contender(model, _fused_adamw(workload, model), autocast=device.type == "cuda")


def _one_sequence(workload: Workload, device: torch.device) -> Contender:
    return replace(_overbrim(workload, device), packs_sequences=False)


def _sampler(workload: Workload, device: torch.device, cache: str | None = None) -> Contender:
    with device:
        base = stock_model(workload, working_dtype(device))
        model = with_adapters(base, workload)
    if workload.lora_rank is not None:
        base.disable_input_require_grads()  # Its hook would break the compiled graph.
    base.generation_config.update(use_cache=True, cache_implementation=cache)
    return Contender(model.eval(), None)


def _fsdp2(workload: Workload, device: torch.device, *, liger: bool = False) -> Contender:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    on_gpu = device.type == "cuda"
    # One rank needs no network. Gloo is there because offloaded gradients are clipped on the CPU.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    settings: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (1,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=working_dtype(device)),
        "offload_policy": CPUOffloadPolicy(pin_memory=on_gpu),
    }
    with device:
        model = _recomputing(workload, torch.float32)
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
    for module in (*model.model.layers, model):
        fully_shard(module, **settings)
    return Contender(model, _fused_adamw(workload, model))


BUILDERS: dict[str, Callable[[Workload, torch.device], Contender]] = {
    "ceiling": _ceiling,
    "pytorch": _pytorch,
    "bitsandbytes": _bitsandbytes,
    "unsloth": _unsloth,
    "overbrim": _overbrim,
    "one-sequence": _one_sequence,
    "training-only": _overbrim,
    "stock": _sampler,
    "static-cache": partial(_sampler, cache="static"),
    "fused-ceiling": _fused_ceiling,
    "overbrim-fp8": partial(_overbrim, fp8=True),
    "fsdp2": _fsdp2,
    "fsdp2-liger": partial(_fsdp2, liger=True),
}
