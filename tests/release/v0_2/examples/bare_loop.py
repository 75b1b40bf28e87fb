"""Your own loop, on a model that overflows its budget.

python examples/bare_loop.py OUTPUT        (or: torchrun --nproc-per-node 2 ...)
"""

import os
import sys

import torch
from torch import nn

import overbrim


def main(output: str) -> None:
    torch.manual_seed(0)
    with overbrim.lazy_init():
        layers = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(4)]
        model = nn.Sequential(*layers, nn.Linear(64, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    # A large model needs no config. This one is small, so it is told to act like a large one.
    config = overbrim.Config(state="host", weights="streamed")
    model, optimizer = overbrim.prepare(model, optimizer, config)

    rank = int(os.environ.get("RANK", 0))
    inputs = torch.randn(32, 64, generator=torch.Generator().manual_seed(rank))
    for step in range(20):
        logits = model(inputs)
        labels = (inputs[:, 0] > 0).long().to(logits.device)
        loss = nn.functional.cross_entropy(logits.float(), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % 5 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    overbrim.save(f"{output}/checkpoint", model, optimizer, extra={"step": 20})
    overbrim.export(output, model)


if __name__ == "__main__":
    main(sys.argv[1])
