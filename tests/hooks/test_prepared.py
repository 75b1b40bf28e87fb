"""The hooks give a prepared model the same calls and the same training as a plain one."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import overbrim
from overbrim import hooks
from tests.hooks.test_modules import record
from tests.support.training_cases import CASES, device

NAMES = ["tied_embedding", "checkpoint_reentrant", "side_loss", "frozen_adapter", "weight_penalty"]
PLANS = [("device", "resident"), ("host", "streamed")]


def train(name, config, hook_first):
    (case,) = (each for each in CASES if each.name == name)
    torch.manual_seed(0)
    model = case.build().to(device())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    names, gradients, norms = {id(p): n for n, p in model.named_parameters()}, [], []

    def reshape(parameter, gradient):
        gradients.append({names[id(parameter)]: gradient.clone()})
        return 2 * gradient + 0.1

    def hook():
        hooks.on_gradient(model, reshape)
        return record(model)[0]

    log = hook() if hook_first else None
    if config is not None:
        model, optimizer = overbrim.prepare(model, optimizer, config=config)
    log = log if hook_first else hook()
    generator = torch.Generator().manual_seed(1)
    for step in range(3):
        for _ in range(2):
            case.loss(model, generator, step, 0).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        model.zero_grad()
    return log, (gradients, norms, dict(model.state_dict()))


def compare(name, state, weights, hook_first):
    config = overbrim.Config(precision="fp32", state=state, weights=weights, chunk_size=256)
    log, numbers = train(name, config, hook_first)
    plain_log, plain_numbers = train(name, None, hook_first)
    assert log == plain_log
    assert_close(numbers, plain_numbers, atol=1e-5, rtol=1e-5, check_device=False)
    return dist.is_initialized() and dist.get_world_size()


@pytest.mark.parametrize("hook_first", [False, True])
@pytest.mark.parametrize(("state", "weights"), PLANS)
@pytest.mark.parametrize("name", NAMES)
def test_one_process(name, state, weights, hook_first):
    compare(name, state, weights, hook_first)


@pytest.mark.parametrize(("state", "weights"), PLANS)
@pytest.mark.parametrize("name", NAMES[:2])
def test_two_ranks(ranks, name, state, weights):
    assert ranks(2).run(compare, name, state, weights, False) == [2, 2]


def test_hooks_on_a_lazy_model_see_the_parameters_dtype():
    with overbrim.lazy_init():
        model = torch.nn.Linear(4, 4)
    seen = []
    hooks.on_gradient(model, lambda parameter, gradient: seen.append(gradient.dtype))
    optimizer = torch.optim.AdamW(model.parameters())
    overbrim.prepare(model, optimizer, config=overbrim.Config(precision="bf16"))
    model(torch.ones(2, 4, device=device())).sum().backward()
    assert seen == [torch.float32] * 2
