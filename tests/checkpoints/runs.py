"""A model with every kind of state, and a run that can be saved, resumed and compared."""

import copy
import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import overbrim
from overbrim.checkpoints import tensorfile, writer
from overbrim.optim import moments, stock
from tests.support.training import adamw, place, prepare
from tests.support.training_cases import device

EXACT = {"rtol": 0, "atol": 0}


class Tally(nn.Module):
    """Extra state that changes the output."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls / 50)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Net(nn.Module):
    def __init__(self, noisy=False, width=7):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.conv = nn.Conv1d(width, width, 3, padding=1)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.sometimes = nn.Linear(width, width)
        self.never = nn.Linear(width, 2)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(width))
        self.noise = nn.Sequential(*([nn.BatchNorm1d(5), nn.Dropout(0.3), Tally()] * noisy))

    def forward(self, tokens, use_optional):
        x = self.conv(self.embed(tokens).transpose(1, 2)).transpose(1, 2).tanh()
        x = self.frozen(self.noise(x) + self.shift)
        return self.head((self.sometimes(x) if use_optional else x) * self.gain)


def seed_everything(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


class Run:
    """With ``options=None`` it is plain PyTorch. Only a noisy run differs between ranks."""

    def __init__(self, options, *, seed=0, noisy=False, optimizer=adamw, width=7):
        seed_everything(seed)
        self.model, self.noisy, self.step = Net(noisy, width), noisy, 0
        if options is None:
            torch.backends.cudnn.allow_tf32 = False
            self.model.to(device())
        self.optimizer = optimizer(self.model)
        if options is not None:
            prepare(self.model, self.optimizer, **options)
        self.optimizers = self.optimizer if isinstance(self.optimizer, list) else [self.optimizer]
        self.schedulers = [torch.optim.lr_scheduler.StepLR(o, 2, 0.7) for o in self.optimizers]
        seed_everything(seed + 1 + place()[0])

    def train(self, steps):
        losses = []
        for _ in range(steps):
            generator = None if self.noisy else torch.Generator().manual_seed(self.step)
            tokens = torch.randint(11, (4, 5), generator=generator).to(device())
            logits = self.model(tokens, use_optional=self.step % 2).float()
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1).flatten())
            if self.noisy:
                loss = loss * (1 + random.random() + np.random.normal() / 10)
            getattr(self.optimizers[0], "backward", torch.Tensor.backward)(loss)
            for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
                optimizer.step()
                scheduler.step()
            self.model.zero_grad()
            self.step += 1
            losses.append(loss.item())
        return losses

    def save(self, path, **options):
        extra = {"step": self.step, "schedulers": [s.state_dict() for s in self.schedulers]}
        return overbrim.save(path, self.model, self.optimizer, extra, **options)

    def load(self, path):
        extra = overbrim.load(path, self.model, self.optimizer)
        self.step = extra["step"]
        for scheduler, state in zip(self.schedulers, extra["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        return self

    def state(self):
        """A copy of all the numbers, on the CPU."""
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return on_cpu(
            {
                "model": dict(self.model.state_dict()),
                "state": [each["state"] for each in optimizers],
                "lr": [[group["lr"] for group in each["param_groups"]] for each in optimizers],
            }
        )


def with_mesh(options):
    if "mesh" not in options:
        return options
    grid = torch.arange(place()[1]).view(options["mesh"])
    return options | {"mesh": DeviceMesh(device().type, grid)}


def on_cpu(value):
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    if isinstance(value, list):
        return [on_cpu(item) for item in value]
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, **EXACT)


@contextmanager
def tiny_blocks():
    """Make small tensors take the paths of large ones."""
    with (
        mock.patch.object(tensorfile, "BLOCK_BYTES", 48),
        mock.patch.object(moments, "STATE_BLOCK_NUMEL", 12),
        mock.patch.object(stock, "STATE_BLOCK_NUMEL", 12),
        mock.patch.object(writer, "CHECKSUM_BYTES", 1000),
    ):
        yield


def listing(folder):
    """The names in a folder, without the random part of a data folder's."""
    return sorted(
        p.name[:13] if p.name.startswith("overbrim-data") else p.name for p in folder.iterdir()
    )


CLEAN = ["overbrim-checkpoint.json", "overbrim-data"]
