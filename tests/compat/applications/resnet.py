"""A ResNet that trains one epoch, saves unsharded files, and resumes from them."""

import colossalai
import torch
from colossalai.cluster import DistCoordinator
from colossalai.nn import CheckpointModule
from colossalai.utils import get_current_device, set_seed
from torch import nn
from torch.utils.data import TensorDataset

from tests.compat.applications import arguments

BATCH, LR = 8, 0.1


class Block(CheckpointModule):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)

    def _forward(self, x):
        return (x + self.norm(self.conv(x))).tanh()


def build(checkpoint=True):
    set_seed(0)
    blocks = nn.Sequential(Block(checkpoint), Block(checkpoint))
    return nn.Sequential(nn.Conv2d(3, 4, 3), blocks, nn.Flatten(), nn.Linear(36, 3))


def dataset(ranks):
    images = torch.randn(2 * BATCH * ranks, 3, 5, 5, generator=torch.Generator().manual_seed(1))
    return TensorDataset(images, images.mean((2, 3)).argmax(1))


def main(argv=None):
    args = arguments.parser().parse_args(argv)
    booster, device = arguments.make_booster(args), get_current_device()
    data = dataset(DistCoordinator().world_size)
    loader = booster.plugin.prepare_dataloader(data, BATCH, shuffle=True)
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), LR, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], 0.5)
    model, optimizer, criterion, _, scheduler = booster.boost(
        model, optimizer, criterion=nn.CrossEntropyLoss(), lr_scheduler=scheduler
    )
    if args.load:
        booster.load_model(model, f"{args.load}/model.pt")
        booster.load_optimizer(optimizer, f"{args.load}/optimizer.pt")
        booster.load_lr_scheduler(scheduler, f"{args.load}/scheduler.pt")
    loader.sampler.set_epoch(scheduler.last_epoch)
    for images, labels in loader:
        booster.backward(criterion(model(images.to(device)), labels.to(device)), optimizer)
        arguments.step(booster, optimizer)
    scheduler.step()
    booster.save_model(model, f"{args.save}/model.pt")
    booster.save_optimizer(optimizer, f"{args.save}/optimizer.pt")
    booster.save_lr_scheduler(scheduler, f"{args.save}/scheduler.pt")


if __name__ == "__main__":
    colossalai.launch_from_torch()
    main()
