"""Trains with its state on disk: ``python -m tests.engine.placement.spilling WHAT FOLDER``."""

import json
import os
import signal
import sys
import time

import psutil
import torch
from torch import nn

import overbrim

WIDTH = 1024


def prepared(layers, **options):
    torch.manual_seed(0)
    with overbrim.lazy_init():
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    config = overbrim.Config(**{"precision": "fp32", "chunk_size": "4MiB"} | options)
    return overbrim.prepare(model, torch.optim.AdamW(model.parameters()), config)


def step(model, optimizer):
    model(torch.ones(2, WIDTH)).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def memory(folder):
    """Print how far resident memory rises above that of a process that has trained a little."""
    budgets = {"host_memory": 160 << 20, "device_memory": 24 << 20}
    small = prepared(1, disk_dir=folder, state="disk", host_memory="1MiB")
    step(*small)
    overbrim.save(f"{folder}/small", *small)
    before = psutil.Process().memory_info().rss
    model, optimizer = prepared(40, disk_dir=folder, **budgets)
    for _ in range(2):
        step(model, optimizer)
    model(torch.ones(2, WIDTH))
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    figures = {"growth": peak - before, "state": 16 * sum(p.numel() for p in model.parameters())}
    print(json.dumps(budgets | figures))


def slow_update(folder):
    """Say so, and wait, in the middle of an update that would take ten minutes."""
    model, optimizer = prepared(4, disk_dir=folder, state="disk", host_memory="1MiB")
    model(torch.ones(2, WIDTH)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    sys.modules["tabulate"] = None  # torch imports it at exit, which turns the status into 1.
    write = os.pwritev
    os.pwritev = lambda *arguments: (time.sleep(1), write(*arguments))[1]
    optimizer.step()
    print("updating", flush=True)
    model(torch.ones(2, WIDTH))


if __name__ == "__main__":
    {"memory": memory, "slow_update": slow_update}[sys.argv[1]](sys.argv[2])
