"""A hand-written Accelerate loop, which resumes if OUTPUT holds a checkpoint.

python examples/accelerate_loop.py OUTPUT [EPOCHS]        (or: accelerate launch ...)

Only the import is Overbrim's. Under `overbrim run`, that of Accelerate would do as well.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from overbrim.integrations.accelerate import Accelerator


def build() -> tuple[nn.Module, torch.optim.Optimizer, DataLoader]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 2))
    inputs = torch.randn(128, 16)
    loader = DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=8)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2), loader


def train_epoch(
    accelerator: Accelerator, model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader
) -> None:
    for inputs, labels in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.cross_entropy(model(inputs), labels)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()


def main(output: str, epochs: str = "2") -> None:
    accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.cuda.is_available())
    model, optimizer, loader = accelerator.prepare(*build())

    done = len(list(Path(output).glob("epoch-*")))
    if done:
        accelerator.load_state(f"{output}/epoch-{done}")
    for epoch in range(done + 1, int(epochs) + 1):
        train_epoch(accelerator, model, optimizer, loader)
        accelerator.save_state(f"{output}/epoch-{epoch}")
        accelerator.print(f"finished epoch {epoch}")
    accelerator.save_model(model, output)
    accelerator.wait_for_everyone()


if __name__ == "__main__":
    main(*sys.argv[1:])
