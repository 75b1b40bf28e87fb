"""Time a step with an optimizer of each path, on a Llama whose state overflows a capped GPU.

The layers are those of the 8B model, and a quarter as many under a quarter of an H100's memory.

    python benchmarks/optimizers.py [NAME...]
"""

import gc
import sys
import time
from dataclasses import replace

import torch
from transformers.optimization import Adafactor

import overbrim
from overbrim.bench.contenders import config_for, optimizers_for
from overbrim.bench.models import stock_model
from overbrim.bench.workloads import WORKLOADS, Shape

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
QUARTER = replace(
    WORKLOADS["overflow"],
    shape=Shape.of("llama", (4096, 14336, 8, 32, 8, 32000)),
    gpu_cap_bytes=20 << 30,
)
WORKLOAD = QUARTER if ON_GPU else WORKLOADS["tiny"]
WARMUP, LAPS = 2, 3
OPTIMIZERS = {
    "adamw": lambda model: optimizers_for(WORKLOAD, model),
    "muon": lambda model: optimizers_for(replace(WORKLOAD, muon=True), model),
    "adafactor": lambda model: [Adafactor(model.parameters())],  # Transformers': the generic path
}


def now() -> float:
    if ON_GPU:
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def measure(name: str) -> None:
    torch.manual_seed(0)
    with overbrim.lazy_init(), DEVICE:
        model = stock_model(WORKLOAD, torch.float32)
    optimizers = OPTIMIZERS[name](model)
    overbrim.prepare(model, optimizers, config_for(WORKLOAD, DEVICE, compile=False))
    size = WORKLOAD.batch_size, WORKLOAD.seq_len
    tokens = torch.randint(WORKLOAD.shape.vocabulary, size, device=DEVICE)
    starts, waits, losses = [], [], []
    for _ in range(WARMUP + LAPS + 1):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        starts.append(now())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        waits.append(now() - starts[-1])
        losses.append(loss.item())
    stats = overbrim.stats(model)
    print(
        f"{name:10} {(starts[-1] - starts[WARMUP]) / LAPS:.3f} s a step, "
        f"{sum(waits[WARMUP:-1]) / LAPS:.3f} s of it in step(); "
        f"state {stats.device_bytes / 2**30:.1f} GiB on the device, "
        f"{stats.host_bytes / 2**30:.1f} GiB on the host; loss {losses[0]:.2f} to {losses[-1]:.2f}",
        flush=True,
    )


if __name__ == "__main__":
    for each in sys.argv[1:] or OPTIMIZERS:
        measure(each)
        gc.collect()
