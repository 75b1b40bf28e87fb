"""The ways of training a workload that are compared. Each builds its model on the device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import overbrim
from overbrim.bench import qlora, sharded_peers, unsloth_peer
from overbrim.bench.models import recomputing_model, stock_model, with_adapters, working_dtype
from overbrim.bench.workloads import CLIP_NORM, Workload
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

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def clip_gradients(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP_NORM)

    def update(self) -> None:
        """Apply the step's gradients, and clear them."""
        assert self.optimizer is not None
        self.optimizer.step()
        if self.muon is not None:  # Second, so that it overlaps AdamW on the host.
            self.muon.step()
            self.muon.zero_grad()
        self.optimizer.zero_grad()

    def final_facts(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class _DeepSpeed(Contender):
    """``model`` is the engine. It wants a ``step()`` after every micro-batch; a step's last one
    clips, updates and clears the gradients."""

    model: Any
    grad_norms: list[Any] = field(default_factory=list)

    def backward(self, loss: Tensor) -> None:
        self.model.backward(loss, scale_wrt_gas=False)
        if not self.model.is_gradient_accumulation_boundary():
            self.model.step()

    def clip_gradients(self) -> None:
        pass

    def update(self) -> None:
        self.model.step()
        self.grad_norms.append(self.model.get_global_grad_norm())

    def final_facts(self) -> dict[str, Any]:
        """Count the steps that clipped, for which Reflow computes the new weights twice."""
        return {"clipped_steps": sum(float(norm) > CLIP_NORM for norm in self.grad_norms)}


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


def _given_dtype(workload: Workload, device: torch.device) -> torch.dtype:
    """A frozen base needs no fp32 master."""
    return torch.float32 if workload.lora_rank is None else working_dtype(device)


def trained_model(workload: Workload, device: torch.device) -> nn.Module:
    """Return the model that Overbrim is given."""
    return with_adapters(stock_model(workload, _given_dtype(workload, device)), workload)


def _fused_adamw(workload: Workload, model: nn.Module) -> torch.optim.Optimizer:
    trained = [param for param in model.parameters() if param.requires_grad]
    return torch.optim.AdamW(trained, lr=workload.lr, fused=True)


def _ceiling(workload: Workload, device: torch.device) -> Contender:
    with device:
        model = recomputing_model(workload, working_dtype(device))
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
        model = with_adapters(recomputing_model(workload, torch.float32), workload)
    return Contender(model, _fused_adamw(workload, model), autocast=device.type == "cuda")


def _peft(workload: Workload, device: torch.device) -> Contender:
    with device:
        model = with_adapters(recomputing_model(workload, working_dtype(device)), workload)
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
        base = recomputing_model(workload, working_dtype(device))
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


def _peer_model(
    workload: Workload, device: torch.device, dtype: torch.dtype, liger: bool
) -> tuple[nn.Module, nn.ModuleList]:
    """Return the model that FSDP2 or DeepSpeed is given, and its blocks."""
    if workload.lora_rank is not None and not liger:
        # What stock kernels save for backward would not fit beside the weights.
        workload = replace(workload, recompute=True)
    with device:
        base = recomputing_model(workload, dtype)
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=base)
    with device:
        return with_adapters(base, workload), base.model.layers


def _fsdp2(workload: Workload, device: torch.device, *, liger: bool = False) -> Contender:
    model, blocks = _peer_model(workload, device, _given_dtype(workload, device), liger)
    sharded_peers.shard_with_fsdp2(model, blocks, device)
    return Contender(model, _fused_adamw(workload, model))


def _deepspeed(workload: Workload, device: torch.device, *, liger: bool = False) -> Contender:
    model, _ = _peer_model(workload, device, torch.bfloat16, liger)
    engine = sharded_peers.start_deepspeed(model, workload, device)
    return _DeepSpeed(engine, engine.optimizer)


BUILDERS: dict[str, Callable[[Workload, torch.device], Contender]] = {
    "ceiling": _ceiling,
    "pytorch": _pytorch,
    "peft": _peft,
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
    "deepspeed": _deepspeed,
    "deepspeed-liger": partial(_deepspeed, liger=True),
}
