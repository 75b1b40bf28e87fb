"""Lightning. Only the strategy changes.

python examples/lightning_strategy.py OUTPUT [DEVICES]
"""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import overbrim
from overbrim.integrations.lightning import OverbrimStrategy


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 2))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, labels = batch
        return nn.functional.cross_entropy(self.layers(inputs), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main(output: str, devices: str = "1") -> None:
    torch.manual_seed(0)
    inputs = torch.randn(128, 16)
    data = DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=16)
    with overbrim.lazy_init():
        model = Classifier()
    trainer = lightning.Trainer(
        strategy=OverbrimStrategy(overbrim.Config(state="host")),  # The config is optional.
        devices=int(devices),
        max_epochs=4,
        gradient_clip_val=1.0,
        default_root_dir=output,
        logger=False,
    )
    trainer.fit(model, data)
    overbrim.export(output, model)


if __name__ == "__main__":
    main(*sys.argv[1:])
