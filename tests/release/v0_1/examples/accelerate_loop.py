"""A hand-written Accelerate loop, which resumes if OUTPUT holds a checkpoint.

python examples/accelerate_loop.py OUTPUT [EPOCHS]        (or: accelerate launch ...)

Accelerate splits the data and counts micro-batches. Overbrim takes the model and the optimizer.
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import overbrim


def build() -> tuple[nn.Module, torch.optim.Optimizer, DataLoader]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 2))
    inputs = torch.randn(128, 16)
    loader = DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=8)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2), loader


def train_epoch(
    accelerator: Accelerator, model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader
) -> None:
    """Nothing here knows of Overbrim."""
    for inputs, labels in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.cross_entropy(model(inputs).float(), labels)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()


def main(output: str, epochs: str = "2") -> None:
    # Choose the precision in the Config: Accelerate's fp16 scaler does not know of the shards.
    accelerator = Accelerator(
        gradient_accumulation_steps=2, mixed_precision="no", cpu=not torch.cuda.is_available()
    )
    model, optimizer, loader = build()
    model, optimizer = overbrim.prepare(model, optimizer, overbrim.Config(precision="fp32"))
    # Not accelerator.prepare(model), which would move it whole and wrap it in DDP.
    stepping = accelerator.prepare_optimizer(optimizer, device_placement=False)
    loader = accelerator.prepare(loader)

    checkpoint = Path(output, "checkpoint")
    done = overbrim.load(checkpoint, model, optimizer)["epochs"] if checkpoint.exists() else 0
    for epoch in range(done, int(epochs)):
        train_epoch(accelerator, model, stepping, loader)
        overbrim.save(checkpoint, model, optimizer, extra={"epochs": epoch + 1})
        accelerator.print(f"finished epoch {epoch + 1}")
    overbrim.export(output, model)


if __name__ == "__main__":
    main(*sys.argv[1:])
