"""Training gives each release's numbers, from the start and from that release's checkpoints.

Bits depend on the processor and on torch's build. So they must be equal where plain PyTorch
computes as it did for the record, and elsewhere they may differ by rounding.
"""

import functools
import warnings

import pytest
import torch
from safetensors.torch import load_file

from tests.release import HERE, in_every_release, read, training
from tests.release.record import differences

fingerprint = functools.cache(training.fingerprint)


def recorded(release, file, prefix):
    tensors = load_file(HERE / release / f"{file}.safetensors").items()
    return {key.rpartition("/")[2]: value for key, value in tensors if key.startswith(f"{prefix}/")}


def tolerance(config):
    # One unit in the last place of a 16-bit number near 1.
    bound = max(1e-5, torch.finfo(training.DTYPES[config["precision"]]).eps)
    # A moment that rounds the other way moves by up to an eighth, and so does its step.
    return max(bound, training.LR / 8) if config["moments"] == "int8" else bound


def assert_same(release, config, old, new):
    precision = config["precision"]
    if fingerprint(precision) == read(release, "origin")["fingerprints"][precision]:
        found = list(differences(old, new))
        assert not found, "\n".join(found)
    else:
        message = f"PyTorch's {precision} is not that of {release}'s record: bits are not compared."
        warnings.warn(message, stacklevel=1)
        torch.testing.assert_close(new, old, rtol=tolerance(config), atol=tolerance(config))


@pytest.mark.parametrize(("release", "name"), in_every_release("plans"))
def test_plan(ranks, release, name):
    plan = read(release, "plans")[name]
    new = training.on_ranks(ranks, plan["ranks"], training.train, plan)
    assert_same(release, plan["config"], recorded(release, "plans", name), new)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("release", "name"), in_every_release("checkpoints"))
def test_checkpoint(ranks, release, name, count):
    plan, path = read(release, "checkpoints")[name], HERE / release / "checkpoints" / name
    new = training.on_ranks(ranks, count, training.resume, plan, path)
    saved = recorded(release, "checkpoints", f"{name}/saved")
    assert torch.equal(new.pop("loaded"), saved["weights"])  # Exact on any machine.
    old = recorded(release, "checkpoints", f"{name}/resumed-on-{count}")
    assert_same(release, plan["config"], old, new)
