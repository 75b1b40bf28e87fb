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
from overbrim.bench.models import random_tokens, stock_model
from overbrim.bench.workloads import Workload
from overbrim.forecast.machine import measure_rates
from overbrim.planner.profile.flops import flops_per_token

_LONG_CONTEXT = 1 << 16
Batch = dict[str, Tensor]
Tell = Callable[[dict[str, Any]], None]


def measure(name: str, workload: Workload, warmup: int, steps: int, tell: Tell) -> None:
    with built_contender(name, workload, tell) as contender:
        batches = training_batches(workload, bench_device(), contender.packs_sequences)
        _train(contender, batches, warmup, steps, tell)


@contextmanager
def built_contender(name: str, workload: Workload, tell: Tell) -> Iterator[Contender]:
    """Build a contender for the block to run, and tell its size and its peaks."""
    started = time.perf_counter()
    with capped_device(name, workload, tell) as device:
        is_long = workload.seq_len >= _LONG_CONTEXT
        if device.type == "cuda" and name.startswith("overbrim") and is_long:
            tell({"matrix_flops_per_second": measure_rates(device).half_flops_per_second})
            tell({"flops_per_step": flops_per_step(workload)})
            started = time.perf_counter()
        torch.manual_seed(0)
        contender = BUILDERS[name](workload, device)
        tell_ready(name, contender.model, started, tell)
        yield contender
        tell(stats_of(name, contender.model))


@contextmanager
def capped_device(name: str, workload: Workload, tell: Tell) -> Iterator[torch.device]:
    """Limit the allocator to the workload's cap, and tell the peaks however the block ends."""
    device = bench_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        tell({"gpu": describe_gpu()})
    # The ceiling is a bound on speed, not a way to train, and its gradients may not fit the cap.
    # bitsandbytes and Unsloth need the whole card.
    uncapped = name.endswith(("ceiling", "bitsandbytes", "unsloth"))
    cap = None if uncapped else cap_bytes(workload, device)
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
    tell(
        {
            "prepare_seconds": seconds,
            "parameters": sum(p.numel() for p in params),
            "trainable_parameters": sum(p.numel() for p in params if p.requires_grad),
            "prepare_gpu_peaks": gpu_peaks(),
            **stats_of(name, model),
        }
    )
    if bench_device().type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def flops_per_step(workload: Workload) -> float:
    """Count the FLOPs of a full fine-tune's matmuls and attention, with no recomputation."""
    with torch.device("meta"):
        model = stock_model(workload, torch.float32)
    length = workload.record_len or workload.seq_len
    return workload.tokens_per_step * flops_per_token([model], length)


def stats_of(name: str, model: nn.Module) -> dict[str, Any]:
    if not name.startswith("overbrim"):
        return {}
    return {"stats": asdict(overbrim.stats(model))}


def training_batches(workload: Workload, device: torch.device, packed: bool) -> list[Batch]:
    """Every step sees the same tokens, so the loss must fall though they are random."""
    tokens = random_tokens(workload).to(device)
    extra = {}
    if packed and workload.record_len:
        places = torch.arange(workload.seq_len, device=device) % workload.record_len
        extra["position_ids"] = places.repeat(workload.batch_size, 1)
    return [{"input_ids": each, "labels": each, **extra} for each in tokens]


def _train(contender: Contender, batches: list[Batch], warmup: int, steps: int, tell: Tell) -> None:
    """A timed step runs from one ``step()`` to the next.

    The forward in between needs every updated weight, so that span holds one whole update,
    however much of it runs in the background.
    """
    model, optimizer = contender.model, contender.optimizer
    device, started = batches[0]["labels"].device, time.perf_counter()
    stopwatch, start_up, losses = Stopwatch(device), Stopwatch(device), []
    start_up.record_event()
    for step in range(1, warmup + steps + 1):
        if step > 1 and optimizer is not None:
            optimizer.step()
            if contender.muon is not None:  # Second, so that it overlaps AdamW on the host.
                contender.muon.step()
                contender.muon.zero_grad()
        (optimizer or model).zero_grad()
        # With no update there is no plan to settle, so a short step warms everything up.
        taken = batches[:2] if optimizer is None and step <= warmup else batches
        losses.append(sum(forward_backward(contender, batch, len(taken)) for batch in taken))
        if step == 1:
            tell({"first_step_seconds": time.perf_counter() - started})
        if optimizer is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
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
    with torch.autocast(batch["labels"].device.type, torch.bfloat16, enabled=contender.autocast):
        loss = contender.model(**batch).loss / micro_batches
    loss.backward()
    return loss.detach()
