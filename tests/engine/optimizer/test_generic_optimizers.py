"""Optimizers whose own step runs on paged tensors, against plain PyTorch."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import overbrim
from tests.support.optimizers import OPTIMIZERS, Averaging, Base
from tests.support.training import ALL_ON_DISK, PLANS, STREAMED, on_ranks, place, prepare
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device
CLOSE = {"rtol": 1e-5, "atol": 1e-5, "check_device": False}
# So little of the device that pages are evicted within a step.
TIGHT = (
    STREAMED | {"chunk_size": 600} | ({} if torch.cuda.is_available() else {"device_memory": 4800})
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.rare, self.last = nn.Linear(9, 19), nn.Linear(19, 7), nn.Linear(19, 7)
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x, step):
        hidden = self.first(x).tanh()
        return (self.last(hidden) + (self.rare(hidden) if step % 3 == 1 else 0)) * self.gain


def backward(model, step, players):
    for player in players:
        x = torch.randn(4, 9, generator=torch.Generator().manual_seed(10 * step + player))
        loss = (model(x.to(device()), step).float() - 1).square().mean()
        (loss / len(players)).backward()


def train(model, optimizer, steps, players=None):
    """Train, and return the weights that the optimizer would evaluate with."""
    for step in steps:
        getattr(optimizer, "train", str)()
        backward(model, step, players or [place()[0]])
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    getattr(optimizer, "eval", str)()
    return copy.deepcopy(dict(model.state_dict()))


def build(kind, options=None):
    model = Net() if options else Net().to(device())
    optimizer = (OPTIMIZERS[kind] if isinstance(kind, str) else kind)(model.parameters())
    return prepare(model, optimizer, **options) if options else (model, optimizer)


def first_half(name, folder):
    plain, ours = build(name), build(name, TIGHT)
    expected = train(*plain, range(3), range(place()[1]))
    torch.testing.assert_close(train(*ours, range(3)), expected, **CLOSE)
    overbrim.save(folder, *ours)
    assert overbrim.stats(ours[0]).peak_device_bytes <= TIGHT.get("device_memory", 1 << 30)


def second_half(name, folder, saved_ranks, options):
    plain, ours = build(name), build(name, options)
    train(*plain, range(3), range(saved_ranks))
    overbrim.load(folder, *ours)
    expected = train(*plain, range(3, 6), range(place()[1]))
    torch.testing.assert_close(train(*ours, range(3, 6)), expected, **CLOSE)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_matches_plain_pytorch_across_a_resume_on_other_ranks(ranks, tmp_path, name):
    moves = [(2, 1, TIGHT)]
    if name in ("Prodigy", "Outside", "Changing"):
        moves = [(2, 1, PLANS["device-resident"]), (1, 2, PLANS["device-streamed"])]
    for saved, loaded, options in moves:
        on_ranks(ranks, saved, first_half, name, tmp_path / str(saved))
        on_ranks(ranks, loaded, second_half, name, tmp_path / str(saved), saved, options)


@pytest.mark.parametrize("name", ["Prodigy", "Changing"])
def test_state_lives_on_disk_and_loads_over_later_state(tmp_path, name):
    plain, ours = build(name), build(name, ALL_ON_DISK)
    train(*plain, range(2)), train(*ours, range(2))
    overbrim.save(tmp_path, *ours, wait=False).result()
    train(*ours, range(2, 5))
    overbrim.load(tmp_path, *ours)
    torch.testing.assert_close(train(*ours, range(2, 5)), train(*plain, range(2, 5)), **CLOSE)
    assert overbrim.stats(ours[0]).host_bytes <= 40 << 10


def check_state_dicts(name):
    players = range(place()[1])
    plain, ours = build(name), build(name, TIGHT)
    weights = train(*plain, range(2), players)
    train(*ours, range(2))
    states = [pair[1].state_dict()["state"] for pair in (ours, plain)]
    torch.testing.assert_close(*states, **CLOSE)
    fresh = build(name, STREAMED)
    fresh[0].load_state_dict(weights)
    fresh[1].load_state_dict(plain[1].state_dict())
    expected = train(*plain, range(2, 4), players)
    torch.testing.assert_close(train(*fresh, range(2, 4)), expected, **CLOSE)


@pytest.mark.parametrize(("name", "count"), [("Adafactor", 1), ("AdamWScheduleFree", 2)])
def test_state_dicts_are_those_of_the_plain_optimizer(ranks, name, count):
    on_ranks(ranks, count, check_state_dicts, name)


def test_state_reads_and_takes_edits_between_steps():
    results = []
    for model, optimizer in (build(Averaging), build(Averaging, TIGHT)):
        train(model, optimizer, range(2))
        average = optimizer.state[model.first.weight]["average"]
        average[2:5].mul_(0.5)
        optimizer.train()
        with optimizer.averaged():
            inside = copy.deepcopy(dict(model.state_dict()))
        average = optimizer.state[model.first.weight]["average"]
        results.append((average.tolist(), inside, train(model, optimizer, range(2, 4))))
    torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "name", ["Centralized", "Lookahead", "AdamWScheduleFree", "GloballyScaled"]
)
def test_half_precision_steps_fp32_masters(name, precision):
    """The plain optimizer is given the very gradients that the half-precision model made."""
    plain, (model, optimizer) = build(name), build(name, TIGHT | {"precision": precision})
    optimizer.engine.set_loss_scale(64.0)
    for step in range(3):
        x = torch.randn(4, 9, generator=torch.Generator().manual_seed(step)).to(device())
        for each in (plain[1], optimizer):
            getattr(each, "train", str)()
        optimizer.backward(model(x, 1).float().square().mean())
        for theirs, ours in zip(plain[0].parameters(), model.parameters(), strict=True):
            theirs.grad = ours.grad.clone()
        for each in (plain[1], optimizer):
            each.step()
            each.zero_grad()
    # Edited gradients return to their shards, in the working precision, if they are evicted.
    edits = name == "GloballyScaled" and precision == "bf16"
    close = CLOSE | ({"atol": 2**-9 * 0.3} if edits else {})
    torch.testing.assert_close(dict(model.state_dict()), dict(plain[0].state_dict()), **close)


class Hoarding(Base):
    def update(self, p, state, lr):
        state["copies"] = state.get("copies") or [torch.zeros_like(p) for _ in range(5)]
        p -= lr * p.grad


@pytest.mark.parametrize("state", ["device", "host"])
def test_measured_state_replaces_the_estimate_on_the_ledger_and_in_the_plan(state):
    sizes = {}
    for kind in (Hoarding, OPTIMIZERS["Noisy"]):
        model, optimizer = build(kind, {"state": state})
        train(model, optimizer, [1, 1])
        planned = getattr(optimizer.engine.migrator.plan, f"{state}_bytes")
        sizes[kind] = getattr(overbrim.stats(model), f"{state}_bytes"), planned
    paged_bytes = sum(4 * p.numel() for p in model.parameters() if p.numel() > 16)
    assert [a - b for a, b in zip(*sizes.values(), strict=True)] == [5 * paged_bytes] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's budget includes activations")
def test_state_beyond_the_estimate_keeps_to_the_device_budget_and_warns_of_the_hosts():
    model, optimizer = build(Hoarding, {"device_memory": 12_000, "host_memory": 4000})
    with pytest.warns(UserWarning, match="more tensors than the plan expected"):
        weights = train(model, optimizer, [1, 1])
    assert overbrim.stats(model).peak_device_bytes <= 12_000
    torch.testing.assert_close(weights, train(*build(Hoarding), [1, 1]), **CLOSE)


class Polyak(Base):
    def step(self, closure, *, scale):
        self.param_groups[0]["lr"] = scale * float(loss := closure())
        super().step()
        self.zero_grad()
        return loss


class Sharpness(Base):
    def step(self, closure):
        torch.stack([p.grad.norm() for p in self.params() if p.grad is not None])
        return closure()


def test_a_closure_gives_its_loss_and_cannot_run_in_the_middle():
    results = []
    for model, optimizer in (build(lambda p: Polyak(p)), build(lambda p: Polyak(p), TIGHT)):
        optimizer.update = lambda p, state, lr: p.sub_(lr * p.grad)
        for step in range(2):
            loss = optimizer.step(lambda: backward(model, step, [0]) or 2.0, scale=0.1)  # noqa: B023
        assert loss == 2.0 and all(p.grad is None for p in model.parameters())
        results.append(dict(model.state_dict()))
    torch.testing.assert_close(*results, **CLOSE)
    model, optimizer = build(Sharpness, TIGHT)
    with pytest.raises(overbrim.Unsupported, match="Sharpness needs its closure"):
        optimizer.step(lambda: backward(model, 0, [0]))


def test_an_error_before_any_change_leaves_the_model_usable_and_a_later_one_does_not():
    model, optimizer = build("AdamWScheduleFree", TIGHT)
    backward(model, 0, [0])
    with pytest.raises(Exception, match="not in train mode"):
        optimizer.step()
    optimizer.zero_grad()
    expected = train(*build("AdamWScheduleFree"), range(2))
    torch.testing.assert_close(train(model, optimizer, range(2)), expected, **CLOSE)

    model, optimizer = build(Base, TIGHT)
    optimizer.update = lambda p, state, lr: p.zero_() + len(p)  # The scalar has no length.
    optimizer.param_groups[0]["params"].reverse()
    with pytest.raises(TypeError):
        train(model, optimizer, [0])
    with pytest.raises(overbrim.OverbrimError, match="half done"):
        model.state_dict()


class Langevin(Base):
    def update(self, p, state, lr):
        p += torch.randn_like(p)


class SplitByRank(Base):
    def update(self, p, state, lr):
        if p is self.params()[1 + 2 * place()[0]]:
            p -= p.grad


def check_ranks_in_lockstep():
    rank, plain, ours = place()[0], build(Langevin), build(Langevin, TIGHT)
    torch.manual_seed(0)
    expected = train(*plain, [1], range(2))
    torch.manual_seed(rank)
    before = torch.get_rng_state()
    torch.testing.assert_close(train(*ours, [1]), expected, **CLOSE)
    assert rank == 0 or torch.equal(before, torch.get_rng_state())

    with pytest.raises(overbrim.Unsupported, match="different work on different ranks"):
        train(*build(SplitByRank, TIGHT), [1])
    with pytest.raises(overbrim.Unsupported, match="an optimizer of their own"):
        build(Langevin, TIGHT | {"ignore": ["gain"]})


def test_ranks_draw_the_same_numbers_and_may_not_differ(ranks):
    ranks(2).run(check_ranks_in_lockstep)


@pytest.mark.parametrize("name", ["Prodigy", "Changing", "Averaging"])
def test_ignored_parameters_are_stepped_with_the_rest(name):
    ours = build(name, STREAMED | {"ignore": ["first.weight", "gain"]})
    torch.testing.assert_close(train(*ours, range(5)), train(*build(name), range(5)), **CLOSE)


def test_a_lazy_model_and_a_scheduler():
    results = []
    for lazy in (False, True):
        with overbrim.lazy_init() if lazy else warnings.catch_warnings():
            model = Net()
        optimizer = OPTIMIZERS["Lookahead"]((model if lazy else model.to(device())).parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if lazy:
            prepare(model, optimizer, **TIGHT)
        for step in range(3):
            weights = train(model, optimizer, [step])
            scheduler.step()
        results.append(weights)
    torch.testing.assert_close(*results, **CLOSE)


def test_a_view_of_a_weight_from_before_prepare_is_refused():
    model, optimizer = build(Base)
    optimizer.weights = [p.data for p in model.parameters()]
    with pytest.raises(overbrim.Unsupported, match="keeps a view of gain"):
        prepare(model, optimizer)


class ByPointer(Base):
    def update(self, p, state, lr):
        p.data.numpy()[...] -= lr * p.grad.numpy()


@pytest.mark.skipif(torch.cuda.is_available(), reason="numpy has no GPU arrays")
def test_edits_through_numpy_reach_the_masters():
    expected = train(*build(ByPointer), range(3))
    torch.testing.assert_close(train(*build(ByPointer, TIGHT), range(3)), expected, **CLOSE)


def check_replicas(folder):
    options = STREAMED | {"mesh": init_device_mesh(device().type, (2, 1))}
    ours = build("Changing", options)
    train(*ours, range(3))
    overbrim.save(folder, *ours)
    second_half("Changing", folder, 2, options)


def test_replicas_save_their_state_once(ranks, tmp_path):
    ranks(2).run(check_replicas, tmp_path)


def test_the_forecast_counts_the_state_without_running_the_optimizer():
    sizes = []
    for name in ("Prodigy", "Lookahead"):
        with overbrim.lazy_init():
            model = nn.Linear(64, 64, bias=False)
        optimizer = OPTIMIZERS[name](model.parameters())
        config = overbrim.Config(state="host", precision="fp32", device_memory="1GiB")
        sizes.append(overbrim.plan(model, optimizer, config).host_state_bytes)
    assert sizes == [64 * 64 * 4 * (2 + arrays) for arrays in (4, 2)]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [TIGHT, PLANS["device-resident"]])
def test_a_triton_kernel_gets_the_address_of_the_master(options):
    from tests.support.triton_optimizer import TritonMomentum

    expected = train(*build(TritonMomentum), range(3))
    torch.testing.assert_close(train(*build(TritonMomentum, options), range(3)), expected, **CLOSE)


class TwoPasses(Base):
    """It takes a second gradient at a nearby point, and never has its ``step`` called."""

    def __init__(self, params):
        super().__init__(params)
        self.inner = torch.optim.AdamW(self.params(), lr=0.01, eps=1e-4, foreach=True)

    @torch.no_grad()
    def climb(self):
        for p in self.params():
            self.state[p]["start"] = p.data.clone()
            p += 0.5 * p.grad
        self.zero_grad()

    def descend(self):
        for p in self.params():
            p.data = self.state[p]["start"]
        self.inner.step()
        self.zero_grad()


def check_two_passes():
    results = []
    for options, players in [(TIGHT, [place()[0]]), (None, range(place()[1]))]:
        model, optimizer = build(TwoPasses, options)
        for move in (optimizer.climb, optimizer.descend) * 2:
            backward(model, 1, players)
            move()
        results.append(dict(model.state_dict()))
    torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize("count", [1, 2])
def test_other_methods_use_gradients_and_step_an_inner_optimizer(ranks, count):
    on_ranks(ranks, count, check_two_passes)
