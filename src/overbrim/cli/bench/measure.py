"""Builds one contender, trains it, and tells what it measures as soon as it is known."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

import overbrim
from overbrim.cli.bench.contenders import BUILDERS, Contender, cap_bytes
from overbrim.cli.bench.laps import Stopwatch
from overbrim.cli.bench.machine import describe_gpu, gpu_peaks, peak_host_bytes
from overbrim.cli.bench.workloads import Workload

Tell = Callable[[dict[str, Any]], None]


def measure(name: str, workload: Workload, warmup: int, laps: int, tell: Tell) -> None:
    started = time.perf_counter()
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        tell({"gpu": describe_gpu()})
    # The ceiling is a bound on speed, not a way to train, and its gradients may not fit the cap.
    cap = None if name == "ceiling" else cap_bytes(workload, device)
    if cap is not None and device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / total_bytes), device)
    try:
        torch.manual_seed(0)
        contender = BUILDERS[name](workload, device)
        _drain(device)
        tell(
            {
                "prepare_seconds": time.perf_counter() - started,
                "parameters": sum(p.numel() for p in contender.model.parameters()),
                "prepare_gpu_peaks": gpu_peaks(),
                **_stats(name, contender),
            }
        )
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        _train(contender, _batches(workload, device), warmup, laps, tell)
        tell(_stats(name, contender))
    finally:
        tell({"peak_host_bytes": peak_host_bytes(), **gpu_peaks()})


def _stats(name: str, contender: Contender) -> dict[str, Any]:
    if name != "overbrim":
        return {}
    return {"stats": asdict(overbrim.stats(contender.model))}


def _drain(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _batches(workload: Workload, device: torch.device) -> Tensor:
    """Every step sees the same tokens, so the loss must fall though they are random."""
    size = workload.micro_batches, workload.batch_size, workload.seq_len
    generator = torch.Generator().manual_seed(0)
    return torch.randint(workload.shape.vocabulary, size, generator=generator).to(device)


def _train(contender: Contender, batches: Tensor, warmup: int, laps: int, tell: Tell) -> None:
    """A lap runs from one ``step()`` to the next.

    The forward in between needs every updated weight, so the lap holds one whole update,
    however much of it runs in the background.
    """
    model, optimizer = contender.model, contender.optimizer
    stopwatch, losses = Stopwatch(batches.device), []
    for step in range(1, warmup + laps + 1):
        if step > 1 and optimizer is not None:
            optimizer.step()
        (optimizer or model).zero_grad()
        losses.append(sum(_backward(contender, tokens, len(batches)) for tokens in batches))
        if optimizer is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if step == warmup:
            gc.collect()  # What building and compiling left would otherwise fall on some lap.
        if step >= warmup:
            stopwatch.record_event()
        tell({"steps_begun": step, "lap_seconds": stopwatch.lap_seconds()})
    _drain(batches.device)
    tell({"lap_seconds": stopwatch.lap_seconds(), "losses": [float(loss) for loss in losses]})


def _backward(contender: Contender, tokens: Tensor, micro_batches: int) -> Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=contender.autocast):
        loss = contender.model(input_ids=tokens, labels=tokens).loss / micro_batches
    loss.backward()
    return loss.detach()
