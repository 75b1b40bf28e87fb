"""Train through every kernel. Print the number of warnings about Triton, and the weights' hash."""

import hashlib
import itertools
import warnings

import torch
from torch import nn

import overbrim


def train(precision, moments, state):
    torch.manual_seed(0)
    # Large enough for several slices, and for the GPU to share the host's update.
    model = nn.Sequential(nn.Linear(2048, 2051), nn.Tanh(), nn.Linear(2051, 8))
    optimizer = torch.optim.AdamW(model.parameters())
    config = overbrim.Config(precision=precision, moments=moments, state=state)
    overbrim.prepare(model, optimizer, config)
    for _ in range(3):
        model(torch.randn(4, 2048).to(model[0].bias.device)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        model[0].weight.data.clamp_(-0.02, 0.02)  # Only a fingerprint shows this.
    return model.state_dict().values()


if __name__ == "__main__":
    digest = hashlib.sha256()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for settings in itertools.product(("fp32", "bf16"), ("fp32", "int8"), ("device", "host")):
            for tensor in train(*settings):
                digest.update(tensor.float().cpu().numpy().tobytes())
    print(sum("Triton" in str(each.message) for each in caught), digest.hexdigest())
