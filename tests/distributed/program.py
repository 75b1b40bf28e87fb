"""A training program that can be made to go wrong on its last rank."""

import os
import signal
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

import overbrim

TIMEOUT = 4


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9))


def batch(step, rank):
    return torch.randn(4, 9, generator=torch.Generator().manual_seed(10 * step + rank))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), eps=1e-4)


def misbehave(fault, model, optimizer):
    if fault == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "freezes":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault in ("sleeps", "interrupted"):
        time.sleep(600)
    elif fault == "raises":
        raise ValueError("a bug in the program")
    elif fault == "leaves":
        sys.exit(0)
    elif fault == "saves_alone":
        optimizer.state_dict()
    elif fault == "disk_fails":
        os.pwritev = lambda *_: os.write(-1, b"")
    elif fault == "retries_alone":
        model(batch(0, 0)).sum().backward()
        optimizer.zero_grad()


def main(fault, output=None, timeout=TIMEOUT):
    rank, last = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1
    model = network()
    optimizer = adamw(model)
    if fault != "launched":
        dist.init_process_group("gloo")
    if fault == "never_prepares" and rank == last:
        time.sleep(600)
    disk = {"state": "disk", "disk_dir": tempfile.gettempdir(), "host_memory": "40KiB"}
    options = {"weights": "streamed", "chunk_size": 400} | (disk if "disk" in fault else {})
    config = overbrim.Config(**options, timeout=float(timeout))
    overbrim.prepare(model, optimizer, config)
    for step in range(3 if output or fault == "lingers" else 10**9):
        if step == 1:
            print("training", flush=True)
            if rank == last:
                misbehave(fault, model, optimizer)
        model(batch(step, rank)).square().mean().backward()
        if fault == "slow_disk":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            os.pwritev = lambda *_: time.sleep(600)
        optimizer.step()
        if fault != "keeps_gradients" or rank != last:
            optimizer.zero_grad()
    if output:
        torch.save(model.state_dict(), f"{output}.{rank}")
    elif rank == 0:
        dist.destroy_process_group()
        time.sleep(0.5)  # The others have reached the end of their program.
        print("evaluated", model(batch(0, 0)).isfinite().all().item())


if __name__ == "__main__":
    main(*sys.argv[1:])
