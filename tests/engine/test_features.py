"""Ignored parameters, meshes, adapters, generation, compilation and long runs."""

import copy
import gc
import threading
import time
import weakref

import peft
import psutil
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import overbrim
from tests.support.models import language_loss, llama, tokens
from tests.support.training import PLANS, STREAMED, Loop, adamw, check, on_ranks, place, prepare
from tests.support.training_cases import CASES, WIDTH, Case, device

pytestmark = pytest.mark.any_device
CASES = {case.name: case for case in CASES}


def check_ignored():
    rank, count = place()
    torch.manual_seed(rank)
    model = nn.Linear(3, 2)
    bias = model.bias.detach().clone()
    _, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 1.0), ignore=[model.bias])
    weight = model.state_dict()["weight"].clone()
    (model(torch.ones(3, device=device())).sum() * (rank + 1)).backward()
    assert type(model.bias.grad) is torch.Tensor
    assert model.bias.grad.tolist() == [rank + 1] * 2
    optimizer.step()
    expected = {"weight": weight - (count + 1) / 2, "bias": bias - (rank + 1)}
    torch.testing.assert_close(model.state_dict(), expected)


@pytest.mark.parametrize("count", [1, 2])
def test_ignored_parameter_stays_local_and_is_stepped(ranks, count):
    on_ranks(ranks, count, check_ignored)


def check_mesh(shape):
    mesh = init_device_mesh("cpu", shape)
    for name in ("rank_experts", "inplace_weight"):
        check(CASES[name], PLANS["device-resident"] | {"mesh": mesh}, Loop(steps=2))
        stats = check(CASES[name], STREAMED | {"mesh": mesh}, Loop(steps=2)).stats
    return stats.host_parameters


@pytest.mark.parametrize("shape", [(2, 1), (2, 2)], ids=["data-parallel", "replicate-x-shard"])
def test_mesh(ranks, shape):
    held = ranks(shape[0] * shape[1]).run(check_mesh, shape)
    assert sum(held) == shape[0] * 3 * (WIDTH + 1) * WIDTH


def state_bytes(state):
    model = nn.Sequential(*(nn.Linear(96, 96, bias=False) for _ in range(24)))
    options = {"state": state, "weights": "streamed", "precision": "bf16", "chunk_size": "18KiB"}
    _, optimizer = prepare(model, adamw(model), **options)
    model(torch.ones(96, device=device())).sum().backward()
    optimizer.step()
    stats = overbrim.stats(model)
    return (stats.host_bytes + stats.device_bytes) / (24 * 96 * 96)


@pytest.mark.parametrize("state", ["device", "host"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_state_falls_with_the_number_of_ranks(ranks, count, state):
    for bytes_each in on_ranks(ranks, count, state_bytes, state):
        assert 14 / count <= bytes_each <= 14 / count + 0.3


def with_lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def check_lora():
    check(Case("lora", "", with_lora, language_loss), STREAMED, Loop(steps=3))


@pytest.mark.parametrize("count", [1, 2])
def test_lora(ranks, count):
    on_ranks(ranks, count, check_lora)


def test_frozen_weights_take_two_bytes_each():
    model = with_lora().bfloat16().float()
    frozen = sum(p.numel() for p in model.parameters() if not p.requires_grad)
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    _, optimizer = prepare(model, adamw(model), precision="bf16", **STREAMED)
    language_loss(model, torch.Generator(), 0, 0).backward()
    optimizer.step()
    assert overbrim.stats(model).host_bytes == 2 * frozen + 14 * trained


def check_policy_and_reference():
    rank, count = place()
    torch.manual_seed(0)
    plain = llama().to(device())
    plain_reference, policy, reference = (copy.deepcopy(plain) for _ in range(3))
    plain_optimizer = adamw(plain)
    _, optimizer = prepare(policy, adamw(policy), **STREAMED)
    assert prepare(reference, weights="streamed") == (reference, None)

    def loss(policy, reference, player):
        prompt = tokens(torch.Generator().manual_seed(player), 3)
        length = {"min_new_tokens": 2 + 3 * player, "max_new_tokens": 2 + 3 * player}
        ids = policy.generate(prompt, **length, do_sample=False, use_cache=True, pad_token_id=0)
        output = policy(ids, labels=ids)
        return output.loss + (output.logits - reference(ids).logits).square().mean()

    for _ in range(2):
        loss(policy, reference, rank).backward()
        (sum(loss(plain, plain_reference, player) for player in range(count)) / count).backward()
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad()
    torch.testing.assert_close(policy.state_dict(), plain.state_dict(), check_device=False)


@pytest.mark.parametrize("count", [1, 2])
def test_policy_and_reference_with_generation(ranks, count):
    on_ranks(ranks, count, check_policy_and_reference)


def compile_blocks(model, how, backend):
    options = {"backend": backend, "fullgraph": how != "whole"}
    if how == "whole":
        return torch.compile(model, **options)
    for index, block in enumerate(model):
        if how == "in_place":
            block.compile(**options)
        elif how == "wrapped":
            model[index] = torch.compile(block, **options)
        else:
            block.forward = torch.compile(block.forward, **options)
    return model


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


@pytest.mark.parametrize("plan", ["device-resident", "host-resident", "host-streamed"])
@pytest.mark.parametrize("how", ["in_place", "wrapped", "forward", "whole"])
def test_compiled_blocks(how, plan):
    """More blocks than dynamo would compile apart, and ``fullgraph`` refuses any break."""
    torch.compiler.reset()
    torch.manual_seed(0)
    plain = nn.Sequential(*(Block() for _ in range(10))).to(device())
    model = copy.deepcopy(plain)
    _, optimizer = prepare(model, adamw(model), chunk_size=600, **PLANS[plan])
    compiled = compile_blocks(model, how, "inductor" if device().type == "cuda" else "aot_eager")
    for each, its_optimizer in ((plain, adamw(plain)), (compiled, optimizer)):
        for step in range(3):
            each(
                torch.arange(16.0, device=device()).view(2, 8).roll(step)
            ).square().mean().backward()
            its_optimizer.step()
            its_optimizer.zero_grad()
    ours, theirs = list(model.state_dict().values()), list(plain.state_dict().values())
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5, check_device=False)


class Scaling:
    factor = 1

    def __call__(self, module, args):
        return args[0] * self.factor


@pytest.mark.parametrize("plan", ["device-resident", "host-streamed"])
def test_a_compiled_model_follows_hooks_that_came_before_ours(plan):
    torch.compiler.reset()
    plain, scaling = nn.Sequential(Block(), Block()).to(device()), Scaling()
    model, x = copy.deepcopy(plain), torch.randn(2, 8, device=device())
    for module in (plain, plain[1].up, model, model[1].up):
        module.register_forward_pre_hook(scaling)
    prepare(model, adamw(model), **PLANS[plan])
    compiled = torch.compile(model, backend="aot_eager")
    for scaling.factor in (2, 3):
        torch.testing.assert_close(compiled(x), plain(x))


def test_views_of_all_weights_pass_the_budget_with_a_warning():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(16)))
    expected = [param.detach().clone() for param in model.parameters()]
    prepare(model, adamw(model), device_memory=30_000)
    with pytest.warns(UserWarning, match="holds views"):
        views = [param.detach() for param in model.parameters()]
    torch.testing.assert_close(views, expected, check_device=False)


def memory_over_steps(steps):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    _, optimizer = prepare(model, adamw(model), chunk_size="17KiB", **STREAMED)
    samples = []
    for step in range(1, steps + 1):
        model(torch.ones(64, device=device())).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in (steps // 10, steps):
            optimizer.state_dict()  # It waits for the update.
            gc.collect()
            allocated = torch.cuda.memory_allocated() if torch.cuda.is_available() else 0
            objects = len(gc.get_objects())  # First, since the list takes megabytes itself.
            rss = psutil.Process().memory_info().rss
            samples.append((overbrim.stats(model), allocated, objects, rss))
    return samples


@pytest.mark.parametrize("count", [1, 2])
def test_no_growth_in_2000_steps(ranks, count):
    for early, late in ranks(count).run(memory_over_steps, 2000):
        assert late[0] == early[0] and late[1] <= early[1]
        assert late[2] - early[2] < 200  # One object leaked in each step would be 1,800.
        assert late[3] - early[3] < 4 << 20  # One chunk leaked in each step would be 29 MiB.


def check_dropping():
    gc.collect()
    before = set(threading.enumerate())
    model = llama()
    _, optimizer = prepare(model, adamw(model), **STREAMED)
    language_loss(model, torch.Generator(), 0, 0).backward()
    optimizer.step()
    chunks = optimizer.optimizer_step.engine.chunks
    stored = [weakref.ref(chunk.shard.weights.untyped_storage()) for chunk in chunks]
    kept = model.lm_head.weight
    assert set(threading.enumerate()) - before
    del model, optimizer, chunks, _
    gc.collect()
    deadline = time.monotonic() + 30
    while set(threading.enumerate()) - before and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not (left := set(threading.enumerate()) - before), left
    assert not any(reference() is not None for reference in stored)
    with pytest.raises(overbrim.OverbrimError, match="went away"):
        kept.sum()


@pytest.mark.parametrize("count", [1, 2])
def test_dropping_a_model_frees_its_memory_and_threads(ranks, count):
    on_ranks(ranks, count, check_dropping)
