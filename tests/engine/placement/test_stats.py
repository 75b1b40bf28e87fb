"""``stats(model).plan``: the plan in force."""

import dataclasses

import pytest
import torch

import overbrim
from overbrim.config import format_size
from overbrim.engine import swap_optimizer
from tests.engine.placement.test_replanning import WIDTH, network, prepared_within
from tests.support.metered import on_cpu
from tests.support.training import adamw

NUMEL = sum(param.numel() for param in network().parameters())


def test_the_plan_prints_as_one_line():
    model = network()
    config = overbrim.Config(
        state="host", weights="streamed", precision="bf16", activations="recompute"
    )
    overbrim.prepare(model, adamw(model), config)
    found = overbrim.stats(model)
    tiers = {"device": found.device_bytes, "host": found.host_bytes}
    sizes = ", ".join(f"{format_size(size)} {tier}" for tier, size in tiers.items() if size)
    assert str(found.plan) == (
        f"Sequential, {NUMEL:,} parameters in bf16, trained by AdamW: {sizes}; "
        "100% of the weights streamed"
    )
    assert found.plan.host_parameters == found.plan.streamed_parameters == NUMEL
    assert (found.plan.kept_blocks, found.plan.recomputed_blocks) == (0, 12)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.plan.ranks = 2


def test_a_model_without_an_optimizer_is_frozen():
    model, _ = overbrim.prepare(network(), config=overbrim.Config(precision="fp32"))
    line = str(overbrim.stats(model).plan)
    assert "in fp32, frozen: " in line and line.endswith(" device; 0% of the weights streamed")


def test_the_plan_names_the_optimizers_that_train_now():
    model = network()
    first, second = adamw(model[:6]), torch.optim.Adam(model[6:].parameters())
    overbrim.prepare(model, [first, second])
    assert "trained by AdamW and Adam:" in str(overbrim.stats(model).plan)
    swap_optimizer(first.optimizer_step, torch.optim.SGD(model[:6].parameters()))
    assert overbrim.stats(model).plan.optimizers == ("SGD", "Adam")


@on_cpu
def test_the_plan_follows_replanning():
    with prepared_within(1.2) as (model, optimizer, allocator):
        plans = [overbrim.stats(model).plan]
        for height in 2, 256:
            with allocator:
                model(torch.ones(height, WIDTH)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            plans.append(overbrim.stats(model).plan)
    untraced, small, large = plans
    assert untraced.kept_blocks + untraced.recomputed_blocks + untraced.offloaded_blocks == 0
    assert (small.kept_blocks, small.host_parameters) == (12, 0)
    assert large.kept_blocks < 12 and large.host_parameters > 0
    assert large.kept_blocks + large.recomputed_blocks + large.offloaded_blocks == 12
