"""FSDP2 and DeepSpeed on one rank, with no launcher and no network.

Both offload a full fine-tune to the host. Adapters' state is small, so it stays on the GPU.
"""

from __future__ import annotations

import importlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from overbrim.bench.models import working_dtype
from overbrim.bench.workloads import CLIP_NORM, Workload

_WEIGHT_DECAY = 0.01  # torch's default for AdamW, which the other contenders have


def _start_one_rank(backend: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def shard_with_fsdp2(model: nn.Module, blocks: nn.ModuleList, device: torch.device) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    on_gpu = device.type == "cuda"
    # Gloo is there because offloaded gradients are clipped on the CPU.
    _start_one_rank("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    settings: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (1,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=working_dtype(device)),
    }
    if all(param.requires_grad for param in model.parameters()):
        settings["offload_policy"] = CPUOffloadPolicy(pin_memory=on_gpu)
    else:
        settings["reshard_after_forward"] = False
    for module in (*blocks, model):
        fully_shard(module, **settings)


def deepspeed_config(workload: Workload, parameters: int) -> dict[str, Any]:
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": workload.batch_size,
        "gradient_accumulation_steps": workload.micro_batches,
        "gradient_clipping": CLIP_NORM,
        "bf16": {"enabled": True},
        "timers": {"throughput": {"enabled": False}},  # They would synchronize each step.
    }
    adamw = {"lr": workload.lr, "weight_decay": _WEIGHT_DECAY}
    host = {"device": "cpu", "pin_memory": True}
    zero: dict[str, Any] = {"stage": 3, "offload_optimizer": host, "reflow": {}}
    if workload.lora_rank is not None:
        # Reflow needs offload, and on one GPU ZeRO-3 would only add its gathers.
        zero, adamw = {"stage": 2}, adamw | {"torch_adam": True}
    elif workload.gpu_cap_bytes and 2 * parameters > workload.gpu_cap_bytes // 2:
        zero["offload_param"] = host  # The other half is for activations and ZeRO's buffers.
    return config | {"optimizer": {"type": "AdamW", "params": adamw}, "zero_optimization": zero}


def start_deepspeed(model: nn.Module, workload: Workload, device: torch.device) -> Any:
    """Return DeepSpeed's engine for a bf16 model."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    _start_one_rank("nccl" if device.type == "cuda" else "gloo")
    engine, *_ = importlib.import_module("deepspeed").initialize(
        model=model,
        model_parameters=[param for param in model.parameters() if param.requires_grad],
        config=deepspeed_config(workload, sum(param.numel() for param in model.parameters())),
    )
    return engine
