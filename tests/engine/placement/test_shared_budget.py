"""Models in one process keep to one budget together."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import overbrim
from overbrim.memory.runtime import runtime_for
from tests.support.late import late_transfers
from tests.support.metered import on_cpu, small_gpu
from tests.support.training import adamw, on_ranks, prepare

pytestmark = on_cpu
WIDTH = 64


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(16)))


WEIGHT_BYTES = sum(param.nbytes for param in network(0).parameters())


def train_pair(setup, training=nullcontext):
    """Each model learns from the other. The first has trained before the second is prepared."""
    models, optimizers = [], []
    for seed in range(2):
        models.append(network(seed))
        optimizers.append(adamw(models[-1]))
        setup(models[-1], optimizers[-1])
        for _ in range(2):
            batch = torch.randn(4, WIDTH)
            with training():
                (models[0](batch) - models[-1](batch.flip(0))).square().mean().backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
    return models


def assert_plain(models):
    for ours, plain in zip(models, train_pair(lambda *_: None), strict=True):
        torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)


def keeps_to(budget):
    with late_transfers():
        options = {"device_memory": budget, "chunk_size": "17KiB"}
        models = train_pair(lambda *pair: prepare(*pair, **options))
        assert runtime_for(torch.device("cpu")).on_device.peak_bytes <= budget
    assert sum(overbrim.stats(model).device_bytes for model in models) <= budget
    assert_plain(models)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("weights", [1.5, 4.5, 6])
def test_two_models_keep_to_one_device_budget(ranks, count, weights):
    on_ranks(ranks, count, keeps_to, int(weights * WEIGHT_BYTES))


def test_two_models_fit_a_gpu_that_either_would_fill():
    config = overbrim.Config(precision="fp32", device_memory=6 * WEIGHT_BYTES, chunk_size="17KiB")
    with small_gpu(6 * WEIGHT_BYTES) as allocator:
        models = train_pair(lambda *pair: overbrim.prepare(*pair, config), lambda: allocator)
    assert allocator.failures == 0
    assert_plain(models)


def test_a_dropped_model_leaves_its_budget_to_the_next():
    options = {"device_memory": 5 * WEIGHT_BYTES, "chunk_size": "17KiB"}
    with late_transfers():
        for seed in range(2):
            model = network(seed)
            prepare(model, adamw(model), **options)
            assert overbrim.stats(model).host_bytes == 0
            del model
        gc.collect()
        assert runtime_for(torch.device("cpu")).on_device.used_bytes == 0


def test_a_host_budget_that_two_cannot_share_warns():
    options = {"state": "host", "host_memory": 5 * WEIGHT_BYTES}
    first, second = network(0), network(1)
    with late_transfers():
        prepare(first, adamw(first), **options)
        with pytest.warns(UserWarning, match="cannot keep to one budget"):
            prepare(second, adamw(second), **options)
