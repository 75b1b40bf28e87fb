"""Builds one contender, trains it, and tells what it measures as soon as it is known."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

import overbrim
from overbrim.bench.contenders import BUILDERS, Contender, cap_bytes
from overbrim.bench.machine import (
    Stopwatch,
    bench_device,
    describe_gpu,
    gpu_peaks,
    peak_host_bytes,
    synchronized_time,
)
from overbrim.bench.models import Batch, loss_of, training_batches
from overbrim.bench.workloads import Workload

# A ceiling is a bound on speed, not a way to train, and its gradients may not fit the cap. The
# others need the whole card.
_UNCAPPED = ("ceiling", "peft", "bitsandbytes", "unsloth")
Tell = Callable[[dict[str, Any]], None]


def measure(name: str, workload: Workload, warmup: int, steps: int, tell: Tell) -> None:
    with built_contender(name, workload, tell) as contender:
        batches = training_batches(workload, bench_device(), contender.packs_sequences)
        with _attention_for(workload):
            _train(contender, batches, warmup, steps, tell)


@contextmanager
def _attention_for(workload: Workload) -> Iterator[None]:
    """Turn cuDNN's attention off for Flux: on torch 2.11, its backward makes an illegal access."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(enabled and not workload.shape.is_flux)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


@contextmanager
def built_contender(name: str, workload: Workload, tell: Tell) -> Iterator[Contender]:
    """Build a contender for the block to run, and tell its size and its peaks."""
    started = time.perf_counter()
    with capped_device(name, workload, tell) as device:
        torch.manual_seed(0)
        contender = BUILDERS[name](workload, device)
        tell_ready(name, contender.model, started, tell)
        yield contender
        tell(stats_of(name, contender.model) | contender.final_facts())


@contextmanager
def capped_device(name: str, workload: Workload, tell: Tell) -> Iterator[torch.device]:
    """Limit the allocator to the workload's cap, and tell the peaks however the block ends."""
    device = bench_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        tell({"gpu": describe_gpu()})
    cap = None if name.endswith(_UNCAPPED) else cap_bytes(workload, device)
    if cap is not None and device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / total_bytes), device)
    try:
        yield device
    finally:
        tell({"peak_host_bytes": peak_host_bytes(), **gpu_peaks()})


def tell_ready(name: str, model: nn.Module, started: float, tell: Tell) -> None:
    """Tell the model's size and what building it took, and reset the GPU's peaks."""
    seconds, params = synchronized_time() - started, list(model.parameters())
    # ZeRO-3 leaves a parameter empty between its uses.
    sizes = [(getattr(p, "ds_numel", p.numel()), p.requires_grad) for p in params]
    tell(
        {
            "prepare_seconds": seconds,
            "parameters": sum(numel for numel, _ in sizes),
            "trainable_parameters": sum(numel for numel, trained in sizes if trained),
            "prepare_gpu_peaks": gpu_peaks(),
            **stats_of(name, model),
        }
    )
    if bench_device().type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def stats_of(name: str, model: nn.Module) -> dict[str, Any]:
    if not name.startswith("overbrim"):
        return {}
    return {"stats": asdict(overbrim.stats(model))}


def _train(contender: Contender, batches: list[Batch], warmup: int, steps: int, tell: Tell) -> None:
    """A timed step runs from one ``step()`` to the next.

    The forward in between needs every updated weight, so that span holds one whole update,
    however much of it runs in the background.
    """
    trains = contender.optimizer is not None
    device, started = bench_device(), time.perf_counter()
    stopwatch, start_up, losses = Stopwatch(device), Stopwatch(device), []
    start_up.record_event()
    for step in range(1, warmup + steps + 1):
        if not trains:
            contender.model.zero_grad()
        elif step > 1:
            contender.update()
        # With no update there is no plan to settle, so a short step warms everything up.
        taken = batches[:2] if not trains and step <= warmup else batches
        losses.append(sum(forward_backward(contender, batch, len(taken)) for batch in taken))
        if step == 1:
            tell({"first_step_seconds": time.perf_counter() - started})
        if trains:
            contender.clip_gradients()
        if step == 2:
            start_up.record_event()
        if step == warmup:
            gc.collect()  # What building and compiling left would otherwise fall in a timed step.
        if step >= warmup:
            stopwatch.record_event()
        tell({"steps_begun": step, "lap_seconds": stopwatch.lap_seconds()})
    torch.get_device_module(device).synchronize(device)
    tell({"lap_seconds": stopwatch.lap_seconds(), "losses": [float(loss) for loss in losses]})
    for seconds in start_up.lap_seconds():
        tell({"two_steps_seconds": seconds})


def forward_backward(contender: Contender, batch: Batch, micro_batches: int) -> Tensor:
    with torch.autocast(bench_device().type, torch.bfloat16, enabled=contender.autocast):
        loss = loss_of(contender.model, batch) / micro_batches
    contender.backward(loss)
    return loss.detach()
