from functools import partial

import pytest
import torch
from torch import nn, optim

import overbrim
from tests.support.awkward_cases import embedder
from tests.support.training import ALL_ON_DISK, PLANS, STREAMED, Loop, check, on_ranks, prepare
from tests.support.training_cases import CASES, Case, _classify, device

pytestmark = pytest.mark.any_device
CASES = {case.name: case for case in CASES}
KINDS = {
    "ASGD": partial(optim.ASGD, lr=0.1, t0=1),
    "Adadelta": optim.Adadelta,
    "Adafactor": optim.Adafactor,
    "Adagrad": partial(optim.Adagrad, initial_accumulator_value=0.1, lr_decay=0.1),
    "Adam": partial(optim.Adam, weight_decay=0.1, eps=1e-4),
    "Adam-amsgrad": partial(optim.Adam, amsgrad=True, eps=1e-4, betas=(0.5, 0.5)),
    "AdamW": partial(optim.AdamW, fused=True, maximize=True, eps=1e-4),
    "Adamax": partial(optim.Adamax, eps=1e-4),
    "NAdam": partial(optim.NAdam, eps=1e-4),
    "RAdam": partial(optim.RAdam, lr=0.1, foreach=True),
    "RMSprop": partial(optim.RMSprop, centered=True, momentum=0.5, eps=1e-4),
    "Rprop": optim.Rprop,
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
}


def test_every_torch_optimizer_is_tested_or_refused():
    kinds = {
        name
        for name, kind in vars(optim).items()
        if isinstance(kind, type) and optim.Optimizer in kind.__mro__[1:]
    }
    assert kinds <= {*KINDS, "Muon", "LBFGS", "SparseAdam"}


def check_kind(name):
    loop = Loop(accumulate=1, optimizer=lambda model: KINDS[name](model.parameters()))
    check(CASES["step_branch"], STREAMED | {"chunk_size": 500}, loop)
    check(CASES["scalar_parameter"], PLANS["device-resident"], loop)
    check(CASES["scalar_parameter"], ALL_ON_DISK, loop)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("count", [1, 2])
def test_optimizer_matches_plain_pytorch(ranks, count, name):
    on_ranks(ranks, count, check_kind, name)


def muon_and_adamw(model):
    matrices = [p for p in model.parameters() if p.dim() == 2]
    others = [p for p in model.parameters() if p.dim() != 2]
    return [optim.Muon(matrices, lr=0.02), optim.AdamW(others, eps=1e-4)]


def check_muon():
    for options in (PLANS["device-resident"], STREAMED, ALL_ON_DISK):
        check(CASES["plain"], options, Loop(accumulate=1, optimizer=muon_and_adamw))


@pytest.mark.parametrize("count", [1, 2])
def test_muon_sees_whole_matrices_beside_another_optimizer(ranks, count):
    on_ranks(ranks, count, check_muon)


def test_sparse_embedding_gradients():
    case = Case("sparse", "", embedder(sparse=True), _classify)
    check(case, STREAMED, Loop(max_norm=None, optimizer=lambda m: optim.SGD(m.parameters(), 0.1)))


@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam, optim.Adafactor])
def test_optimizer_that_has_stepped_goes_on(kind):
    def train(prepare_at):
        torch.manual_seed(0)
        model = nn.Linear(5, 4).to(device())
        optimizer, calls = kind(model.parameters()), []
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        for step in range(4):
            if step == prepare_at:
                prepare(model, optimizer, **STREAMED)
            model(torch.randn(3, 5).to(device())).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), len(calls)

    torch.testing.assert_close(train(2), train(None), check_device=False)


@pytest.mark.parametrize("kind", [optim.LBFGS, optim.SparseAdam])
def test_unsupported_optimizer_is_refused_by_name(kind):
    model = nn.Linear(2, 2)
    with pytest.raises(overbrim.Unsupported, match=kind.__name__):
        prepare(model, kind(model.parameters()))


@pytest.mark.parametrize("frozen", [False, True])
def test_optimizer_that_prepare_never_saw_raises(frozen):
    model = nn.Linear(2, 2)
    stranger = optim.SGD(model.parameters())
    prepare(model, None if frozen else optim.SGD(model.parameters()))
    with pytest.raises(overbrim.Unsupported, match="not given to prepare"):
        stranger.step()


def test_failed_host_update_reaches_the_caller(monkeypatch):
    def fail(*_):
        raise MemoryError("in a worker")

    model = nn.Linear(2, 2)
    _, optimizer = prepare(model, optim.AdamW(model.parameters()), **STREAMED)
    model(torch.ones(2, device=device())).sum().backward()
    monkeypatch.setattr("overbrim.kernels.host._adam_whole", fail)
    optimizer.step()
    for reader in (model.state_dict, lambda: model(torch.ones(2, device=device()))):
        with pytest.raises(MemoryError, match="in a worker"):
            reader()


def test_replaced_step_is_refused():
    model = nn.Linear(2, 2)
    optimizer = optim.SGD(model.parameters())
    optimizer.step = lambda: None
    with pytest.raises(overbrim.Unsupported, match="replaced"):
        prepare(model, optimizer)
    del optimizer.step
    prepare(model, optimizer)
    assert optimizer.state[model.weight] == {}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_muon_gives_the_same_masters_wherever_its_state_lives(precision):
    """On a GPU these arrays are large enough to be pinned, so their copies overlap the products."""
    width, results = 1024 if torch.cuda.is_available() else 16, []
    for state in ("device", "host"):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(5)))
        options = {"state": state, "precision": precision, "compile": False}
        _, optimizer = prepare(model, optim.Muon(model.parameters(), lr=0.02), **options)
        optimizer.engine.set_loss_scale(8.0)
        for _ in range(3):
            optimizer.backward(model(torch.randn(8, width).to(device())).float().square().sum())
            optimizer.step()
            optimizer.zero_grad()
        assert optimizer.engine.skipped_steps == 0
        results.append((dict(model.state_dict()), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)
