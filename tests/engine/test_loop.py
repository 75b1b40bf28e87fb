"""The user's loop, in the forms that people write it."""

import collections
import copy
import gc
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import overbrim
from tests.support.training import (
    ALL_ON_DISK,
    PLANS,
    STREAMED,
    Loop,
    check,
    on_ranks,
    place,
    prepare,
)
from tests.support.training_cases import CASES, WIDTH, Recomputed, device

pytestmark = pytest.mark.any_device
CASES = {case.name: case for case in CASES}
TWO_PLANS = [PLANS["device-resident"], STREAMED]
THREE_PLANS = [*TWO_PLANS, ALL_ON_DISK]


class Pair:
    """A prepared model and its plain twin, which sees every rank's batch."""

    def __init__(self, options, optimizer=None, build=CASES["plain"].build):
        make = optimizer or (lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
        torch.manual_seed(0)
        self.plain = build().to(device())
        self.ours = copy.deepcopy(self.plain)
        self.plain_optimizer = make(self.plain)
        _, self.optimizer = prepare(self.ours, make(self.ours), **{"chunk_size": 300} | options)
        self.batches = 0

    def backward(self, ranks=None):
        rank, count = place()
        self.batches += 1
        for player in range(count) if ranks is None else ranks:
            x = self.batch(player)
            (self.plain(x).square().mean() / count).backward()
            if player == rank:
                self.ours(x).square().mean().backward()

    def batch(self, player):
        generator = torch.Generator().manual_seed(10 * self.batches + player)
        return torch.randn(5, WIDTH, generator=generator).to(device())

    def both(self, function):
        """Run ``function(model, optimizer)`` on each, and compare what it returns."""
        ours, plain = (
            function(self.ours, self.optimizer),
            function(self.plain, self.plain_optimizer),
        )
        torch.testing.assert_close(ours, plain, rtol=1e-5, atol=1e-5, check_device=False)

    def step(self):
        self.both(lambda model, optimizer: (optimizer.step(), optimizer.zero_grad()))
        self.both(lambda model, optimizer: model.state_dict())


def check_zero_grad():
    for options in TWO_PLANS:
        for through_model in (False, True):
            loop = Loop(zero_through_model=through_model, set_to_none=not through_model)
            check(CASES["step_branch"], options | {"chunk_size": 500}, loop)
        check(CASES["plain"], options, Loop(zero_through_model=True, max_norm=None))


def each_grad(function):
    return lambda model, _: [function(param) for param in model.parameters()]


def assign(param):
    param.grad = param.grad * 2 + 1


def assign_data(param):
    param.grad.data = param.grad.data.sign()


def edit_part(param):
    param.grad.view(-1)[:3] = 0.5


def clip(*args, **kwargs):
    return lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), *args, **kwargs)


def average_by_hand(model, optimizer):
    """On the plain twin, which already has the mean, this is no change."""
    for param in model.parameters() if dist.is_initialized() else ():
        dist.all_reduce(param.grad)
        param.grad /= dist.get_world_size()


USES_OF_GRAD = [
    average_by_hand,
    each_grad(lambda p: p.grad.zero_().mul_(3).sum()),
    lambda _, optimizer: optimizer.state.clear(),
    lambda _, optimizer: setattr(optimizer, "state", collections.defaultdict(dict)),
    each_grad(lambda p: (p.grad.shape, p.grad.clone(), p.grad.abs().max(), p.grad.tolist())),
    each_grad(lambda p: (p.grad.data.norm(2), p.grad.detach().norm(), p.grad[1:].norm())),
    each_grad(lambda p: p.grad.div_(3).mul_(torch.tensor(-2.0)).norm()),
    each_grad(lambda p: p.grad.add_(p.detach(), alpha=0.1).sum()),
    each_grad(assign),
    each_grad(assign_data),
    each_grad(edit_part),
    clip(0.01, norm_type=float("inf")),
    clip(0.01, foreach=True),
    lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    lambda model, _: nn.utils.clip_grad_norm_(model[0].parameters(), 0.01),
    lambda model, _: model[1].zero_grad(),
    lambda model, _: model[1].zero_grad(set_to_none=False),
    lambda model, _: model.zero_grad(),
]


def check_uses_of_grad():
    for options in TWO_PLANS if dist.is_initialized() else THREE_PLANS:
        pair = Pair(options)
        for use in USES_OF_GRAD:
            for backward_again in (False, True):
                pair.backward()
                pair.both(use)
                if backward_again:
                    pair.backward()
                pair.step()


def check_gradients_outlive_step():
    pair = Pair(STREAMED)
    for _ in range(3):
        pair.backward()
        pair.both(clip(0.05))
        pair.both(lambda model, optimizer: optimizer.step())
    pair.step()


def check_groups_and_schedulers():
    schedulers = []

    def make(model):
        groups = [
            {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.3},
            {"params": [model[0][0].bias], "lr": torch.tensor(0.05), "betas": (0.5, 0.9)},
        ]
        optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.0, eps=1e-4)
        schedulers.append(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
        return optimizer

    pair = Pair(STREAMED | {"chunk_size": 4096}, make)
    for optimizer in (pair.plain_optimizer, pair.optimizer):
        schedulers.append(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
    for _ in range(4):
        pair.backward()
        pair.both(clip(0.05))  # Also counts the gradients that no optimizer ever clears.
        pair.step()
        for scheduler in schedulers:
            scheduler.step()


def check_freezing_later():
    pair = Pair(STREAMED)
    for trainable in (False, True, False):
        for model in (pair.ours, pair.plain):
            model[1].requires_grad_(trainable)
        pair.backward()
        pair.step()


def check_retry():
    def fail(*_):
        raise torch.OutOfMemoryError("pretend")

    for options in THREE_PLANS:
        pair = Pair(options)
        layer = pair.ours[1][0]
        for register in (layer.register_forward_hook, layer.register_full_backward_hook):
            with register(fail), pytest.raises(torch.OutOfMemoryError):
                pair.ours(pair.batch(7)).sum().backward()
            pair.optimizer.zero_grad()
            pair.backward()
            pair.step()


def check_state_dicts():
    for options in THREE_PLANS:
        pair = Pair(options, lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4))
        pair.backward()
        pair.step()
        saved = copy.deepcopy((pair.plain.state_dict(), pair.plain_optimizer.state_dict()))
        pair.both(lambda model, optimizer: optimizer.state_dict()["state"])
        pair.backward()
        pair.step()
        pair.both(lambda model, _, saved=saved: model.load_state_dict(saved[0]))
        pair.both(lambda _, opt, saved=saved: opt.load_state_dict(copy.deepcopy(saved[1])))
        pair.backward()
        pair.step()


def check_non_finite_gradient_skips():
    pair = Pair(STREAMED)
    last = place()[0] == place()[1] - 1
    (pair.ours(pair.batch(0)).sum() * (float("inf") if last else 1)).backward()
    nn.utils.clip_grad_norm_(pair.ours.parameters(), 1.0)
    with pytest.warns(RuntimeWarning, match="not finite"):
        pair.step()
    pair.backward()
    pair.step()


def check_grad_scaler():
    pair = Pair(STREAMED, lambda model: torch.optim.SGD(model.parameters(), 0.1, fused=True))
    scaler = torch.amp.GradScaler(device().type)
    scaler.scale(pair.ours(pair.batch(0)).square().mean()).backward()
    scaler.step(pair.optimizer)
    pair.plain(pair.batch(0)).square().mean().backward()
    pair.plain_optimizer.step()
    pair.both(lambda model, _: model.state_dict())


def check_hooks_on_accumulated_gradients():
    seen = {}

    def look_and_drop(param):
        seen[id(param)] = param.grad.clone()
        param.grad = None

    pair = Pair(STREAMED)
    for model in (pair.plain, pair.ours):
        model[2].weight.register_post_accumulate_grad_hook(look_and_drop)
    for _ in range(2):
        for model in (pair.plain, pair.ours):
            model(pair.batch(0)).sum().backward()
        pair.both(lambda model, _: seen[id(model[2].weight)])
    pair.step()


def check_no_sync():
    pair = Pair(PLANS["device-resident"])
    for _ in range(2):
        with pair.ours.no_sync():
            pair.backward()
            pair.backward()
        pair.backward()
        pair.step()
    with pair.ours.no_sync():
        pair.backward()
    pair.step()


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "scenario",
    [
        check_zero_grad,
        check_uses_of_grad,
        check_gradients_outlive_step,
        check_groups_and_schedulers,
        check_freezing_later,
        check_retry,
        check_state_dicts,
        check_non_finite_gradient_skips,
        check_no_sync,
        check_grad_scaler,
        check_hooks_on_accumulated_gradients,
    ],
)
def test_loop_matches_plain_pytorch(ranks, count, scenario):
    on_ranks(ranks, count, scenario)


def check_uneven_micro_batches():
    for options in THREE_PLANS:
        pair = Pair(options | {"timeout": 20})
        for step in range(2):
            pair.backward()
            pair.backward(ranks=[step])
            pair.both(clip(0.05))
            pair.step()
        pair.backward(ranks=[0])
        dist.barrier()
        pair.step()


def check_generation_beside_a_barrier():
    pair = Pair(STREAMED)
    with torch.no_grad():
        for _ in range(1 + 5 * place()[0]):
            torch.testing.assert_close(pair.ours(pair.batch(0)), pair.plain(pair.batch(0)))
    dist.all_reduce(torch.zeros(1, device=device()))
    dist.barrier()
    pair.backward()
    pair.step()


def check_one_rank_retries_its_forward():
    pair = Pair(STREAMED)
    for _ in range(2):
        if place()[0] == 1:
            with pytest.raises(RuntimeError, match="shapes"):
                pair.ours(torch.zeros(2, WIDTH + 1, device=device()))
            pair.optimizer.zero_grad()
        pair.backward()
        pair.step()


def check_edit_on_one_rank():
    for options in THREE_PLANS:
        pair = Pair(options)
        pair.plain[2].weight.data[0] = 0.5
        if place()[0] == 1:
            pair.ours[2].weight.data[0] = 0.5
        pair.step()
        pair.backward()
        pair.step()


def check_late_rank_with_a_thrown_away_backward():
    pair = Pair(STREAMED | {"timeout": 8})
    for late_seconds in (0, 2.5):  # Long enough for the other rank to reduce alone.
        time.sleep(late_seconds * place()[0])
        pair.backward()
        pair.both(lambda model, _: model.zero_grad())
        pair.backward()
        pair.step()


def check_all_retry_after_one_forward_failed():
    pair = Pair(STREAMED | {"timeout": 8})
    if place()[0] == 1:
        with pytest.raises(RuntimeError, match="shapes"):
            pair.ours(torch.zeros(2, WIDTH + 1, device=device()))
    else:
        pair.ours(pair.batch(5)).sum().backward()
    dist.barrier()
    pair.optimizer.zero_grad()
    pair.backward()
    pair.step()


def check_loading_takes_rank_0s_values():
    pair = Pair(STREAMED)
    pair.ours.load_state_dict({k: v + place()[0] for k, v in pair.plain.state_dict().items()})
    pair.step()


def check_added_module_is_refused():
    pair = Pair(STREAMED)
    pair.ours.append(nn.Linear(WIDTH, 1))
    with pytest.raises(overbrim.Unsupported, match=r"3\.weight"):
        torch.optim.SGD(pair.ours[3].parameters()).step()


@pytest.mark.parametrize(
    "scenario",
    [
        check_late_rank_with_a_thrown_away_backward,
        check_all_retry_after_one_forward_failed,
        check_loading_takes_rank_0s_values,
        check_added_module_is_refused,
        check_uneven_micro_batches,
        check_generation_beside_a_barrier,
        check_one_rank_retries_its_forward,
        check_edit_on_one_rank,
    ],
)
def test_ranks_that_differ(ranks, scenario):
    ranks(2).run(scenario)


@pytest.mark.parametrize("options", PLANS.values(), ids=PLANS)
def test_step_between_forward_and_backward_raises_as_in_pytorch(options):
    pair = Pair(options)
    pair.backward()
    loss = pair.ours(pair.batch(0)).sum()
    pair.optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_activation_edited_in_place_raises_as_in_pytorch():
    model, _ = prepare(
        m := nn.Sequential(nn.Linear(3, 3), nn.Sigmoid()),
        torch.optim.SGD(m.parameters()),
        **STREAMED,
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(torch.ones(3, device=device())).add_(1).sum().backward()


def test_gradient_kept_past_zero_grad_is_refused_not_wrong():
    pair = Pair(STREAMED)
    pair.backward()
    kept = pair.ours[2].weight.grad
    pair.step()
    pair.backward()
    with pytest.raises(overbrim.OverbrimError, match=r"p\.grad\.clone"):
        kept.sum()


def test_model_keeps_its_identity():
    model = CASES["tied_embedding"].build()
    before = {name: (param, param.shape) for name, param in model.named_parameters()}
    optimizer = torch.optim.AdamW(model.parameters())
    assert prepare(model, optimizer, **STREAMED) == (model, optimizer)
    assert isinstance(optimizer, torch.optim.AdamW)
    for name, param in model.named_parameters():
        assert param is before[name][0] and param.shape == before[name][1]
    state = model.state_dict()
    assert state["head.weight"].is_set_to(state["embed.weight"])
    assert model.to(device()) is model
    assert torch.equal(copy.deepcopy(model.head.weight).cpu(), state["head.weight"])
    assert repr(model.head.weight).startswith("Parameter containing")


def test_training_goes_on_after_ctrl_c_in_a_checkpointed_forward():
    def interrupt(*_):
        raise KeyboardInterrupt

    pair = Pair(STREAMED, build=lambda: Recomputed(nn.Linear(WIDTH, WIDTH), reentrant=False))
    with pair.ours.inner.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        pair.ours(pair.batch(0))
    gc.collect()  # torch's own checkpoint lets go only with the traceback.
    pair.ours(pair.batch(0))
    pair.backward()
    pair.step()
    assert overbrim.stats(pair.ours).device_bytes == 0
    assert torch.func.grad(torch.sin)(torch.zeros(())) == 1  # It refuses under leftover hooks.


def test_module_that_saves_itself_its_own_way():
    class Doubling(nn.Linear):
        def _save_to_state_dict(self, state, prefix, keep_vars):
            super()._save_to_state_dict(state, prefix, keep_vars)
            state[prefix + "weight"] = 2 * state[prefix + "weight"]

    Pair(STREAMED, build=lambda: Doubling(WIDTH, WIDTH)).step()


def test_clipping_launches_no_kernel_for_each_gradient():
    pair = Pair({}, build=lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(20))))
    pair.backward()
    norm = nn.utils.get_total_norm([param.grad for param in pair.ours.parameters()])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        nn.utils.clip_grads_with_norm_(pair.ours.parameters(), 0.01, norm)
    names = [event.name for event in profile.events()]
    assert "aten::clamp" in names and names.count("aten::copy_") < 5
    nn.utils.clip_grad_norm_(pair.plain.parameters(), 0.01)
    pair.step()
