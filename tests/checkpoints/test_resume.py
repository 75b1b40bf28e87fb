import random

import numpy as np
import pytest
import torch
from torch import nn

import overbrim
from overbrim.engine.preparation.api import engine_of
from tests.checkpoints.runs import (
    Net,
    Run,
    assert_identical,
    seed_everything,
    tiny_blocks,
    with_mesh,
)
from tests.support.training import PLANS, STREAMED, adamw, on_ranks, place, prepare
from tests.support.training_cases import device

OPTIMIZERS = {
    "SGD": {"momentum": 0.9},
    "Adam": {"amsgrad": True},
    "RMSprop": {"centered": True, "momentum": 0.5},
    **{name: {} for name in ("ASGD", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "Rprop")},
    "Adafactor": {},
}


def named_optimizer(name):
    def build(model):
        params = [p for p in model.parameters() if p.numel()]
        if name != "Muon":
            return getattr(torch.optim, name)(params, lr=1e-2, **OPTIMIZERS[name])
        groups = [
            {"params": [p for p in params if p.dim() == n], "lr": n / 100 + 0.01} for n in (0, 1, 3)
        ]
        matrices = [p for p in params if p.dim() == 2]
        return [torch.optim.Muon(matrices, lr=1e-2), torch.optim.AdamW(groups)]

    return build


def resume_identically(path, options, optimizer=None):
    kind = {"noisy": True, "optimizer": named_optimizer(optimizer) if optimizer else adamw}
    with tiny_blocks():
        first = Run(options, **kind)
        first.train(3)
        first.save(path)
        expected = first.train(3), first.state()
        second = Run(options, seed=5, **kind)
        second.train(2)  # Whatever it has learned must go.
        second.load(path)
    assert_identical((second.train(3), second.state()), expected)
    return expected[0]


@pytest.mark.any_device
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("plan", PLANS)
def test_resuming_is_bit_identical(tmp_path, plan, precision):
    resume_identically(tmp_path / "c", PLANS[plan] | {"precision": precision, "chunk_size": 300})


@pytest.mark.parametrize(
    "options",
    [{}, STREAMED | {"precision": "bf16", "chunk_size": 300}, {"ignore": ["conv.weight", "gain"]}],
    ids=["default", "streamed", "ignored"],
)
def test_each_rank_resumes_its_own_buffers_generators_and_parameters(ranks, tmp_path, options):
    first, second = ranks(2).run(resume_identically, tmp_path / "c", options)
    assert first != second


@pytest.mark.any_device
def test_two_ranks_resume_on_any_device(ranks, tmp_path):
    first, second = ranks(2).run(resume_identically, str(tmp_path / "c"), {"chunk_size": 300})
    assert first != second


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, "Muon"])
def test_every_optimizer_resumes(ranks, tmp_path, optimizer, count):
    options = {"precision": "bf16", "chunk_size": 300, "ignore": ["conv.bias"]}
    on_ranks(ranks, count, resume_identically, tmp_path / "c", options, optimizer)


@pytest.mark.filterwarnings("ignore:The gradient of")
def test_the_loss_scale_resumes(tmp_path):
    first, second = (Run({"precision": "fp16"}, seed=seed) for seed in (0, 1))
    ours, theirs = engine_of(first.model, ""), engine_of(second.model, "")
    ours.scale.value = 2.0**22
    first.train(10)
    assert ours.skipped_steps and ours.scale.good_steps
    first.save(tmp_path)
    second.load(tmp_path)
    assert (theirs.scale, theirs.skipped_steps) == (ours.scale, ours.skipped_steps)
    assert_identical((second.train(2), second.state()), (first.train(2), first.state()))


def train_and_save(path, options, optimizer=None):
    run = Run(with_mesh(options), optimizer=named_optimizer(optimizer) if optimizer else adamw)
    run.train(3)
    with tiny_blocks():
        run.save(path)
    return run.state()


def load_and_train(path, options, optimizer=None):
    build = named_optimizer(optimizer) if optimizer else adamw
    with tiny_blocks():
        run = Run(with_mesh(options), seed=9, optimizer=build).load(path)
    return run.state(), run.train(3), run.state()


@pytest.mark.parametrize(
    ("before", "after", "optimizer"),
    [
        ((2, {"chunk_size": 300}), (1, STREAMED), None),
        ((2, STREAMED), (3, {"chunk_size": 100}), None),
        ((1, {}), (3, STREAMED), None),
        ((3, {"chunk_size": 500}), (2, {"mesh": (2, 1)}), None),
        ((2, {"mesh": (2, 1)}), (3, {"mesh": (1, 3)}), None),
        ((4, {"mesh": (2, 2)}), (1, {"ignore": ["conv.weight", "gain"]}), None),
        ((1, {"ignore": ["conv.weight", "gain"]}), (4, {"mesh": (2, 2)}), None),
        ((2, {}), (3, STREAMED), "Adafactor"),
        ((2, {}), (1, STREAMED), "NAdam"),
    ],
)
def test_another_layout_goes_on_as_plain_pytorch_would(ranks, tmp_path, before, after, optimizer):
    saved = on_ranks(ranks, before[0], train_and_save, tmp_path, before[1], optimizer)[0]
    plain = Run(None, optimizer=named_optimizer(optimizer) if optimizer else adamw)
    expected = plain.train(6)[3:], plain.state()["model"]
    for loaded, losses, state in on_ranks(
        ranks, after[0], load_and_train, tmp_path, after[1], optimizer
    ):
        assert_identical(loaded, saved)
        torch.testing.assert_close((losses, state["model"]), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("before", "after"), [("bf16", "fp32"), ("fp32", "bf16"), ("bf16", "fp16")]
)
def test_masters_survive_a_change_of_precision(tmp_path, before, after):
    saved = train_and_save(tmp_path, {"precision": before})
    loaded = Run({"precision": after}, seed=9).load(tmp_path).state()
    assert_identical(loaded, saved)


def test_the_model_alone_loads_from_a_full_checkpoint(tmp_path):
    saved = train_and_save(tmp_path, {})
    model, _ = prepare(Net(), **STREAMED)
    generator_state = torch.get_rng_state()
    assert overbrim.load(tmp_path, model)["step"] == 3
    assert_identical(dict(model.state_dict()), saved["model"])
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_loading_an_unstepped_checkpoint_forgets_the_optimizer_state(tmp_path):
    run = Run({})
    run.save(tmp_path)
    expected = run.train(3), run.state()
    assert_identical((run.load(tmp_path).train(3), run.state()), expected)


def test_an_edit_just_before_saving_is_kept(tmp_path):
    run = Run(STREAMED | {"weights": "resident", "precision": "bf16"})
    run.model.conv.bias.data.fill_(0.25)
    run.save(tmp_path)
    assert Run({}).load(tmp_path).state()["model"]["conv.bias"].eq(0.25).all()


def test_a_compiled_wrapper_adds_no_prefix(tmp_path):
    run, other = Run({}), Run({}, seed=1)
    overbrim.save(tmp_path, torch.compile(run.model, backend="eager"))
    overbrim.load(tmp_path, other.model)
    assert_identical(other.state(), run.state())


def test_a_wrapper_keeps_state_of_its_own(tmp_path):
    first, second = (nn.Sequential(Run({}, seed=n).model, nn.Linear(2, 2)) for n in (0, 1))
    overbrim.save(tmp_path, first)
    overbrim.load(tmp_path, second)
    assert_identical(second.state_dict(), first.state_dict())


def draws():
    return torch.rand(()).item(), random.random(), np.random.random()


def save_then_draw(path):
    run = Run({})
    overbrim.save(path, run.model, extra=place()[0])
    return draws()


def load_then_draw(path, seed_by_rank):
    run = Run({})
    seed_everything(50 + seed_by_rank * place()[0])
    return overbrim.load(path, run.model), draws()


def test_new_ranks_share_generators_only_if_they_did_before(ranks, tmp_path):
    saved = ranks(2).run(save_then_draw, tmp_path)
    assert ranks(2).run(load_then_draw, tmp_path, True) == [(0, saved[0]), (1, saved[1])]
    seed_everything(52)
    assert ranks(3).run(load_then_draw, tmp_path, True) == [(0, each) for each in (*saved, draws())]
    assert ranks(3).run(load_then_draw, tmp_path, False)[2] == (0, saved[0])


@pytest.mark.any_device
def test_named_streams_resume(tmp_path):
    def draw(*names):
        with overbrim.rng.use(names[0]):
            return [torch.rand(2, device=device()), *(draw(*names[1:]) if names[1:] else [])]

    run = Run({})
    try:
        overbrim.rng.add("saved", 1)
        draw("saved")
        run.save(tmp_path)
        overbrim.rng.add("later", 2)
        expected = draw("saved", "later"), run.train(1), torch.rand(2)
        overbrim.rng.reset()
        overbrim.rng.add("saved", 3), overbrim.rng.add("later", 2)
        run.load(tmp_path)
        assert_identical((draw("saved", "later"), run.train(1), torch.rand(2)), expected)
    finally:
        overbrim.rng.reset()


def train_an_ignored_parameter(path, noisy):
    run = Run({"ignore": ["gain"]}, noisy=noisy)
    run.train(2)
    run.save(path)
    return run.model.gain.item()


def test_ignored_parameters_that_differ_go_to_other_ranks_only_on_request(ranks, tmp_path):
    first, second = ranks(2).run(train_an_ignored_parameter, tmp_path, True)
    run = Run({"ignore": ["gain"]}, noisy=True)
    before = run.state()["model"]["embed.weight"]
    with pytest.raises(overbrim.CheckpointError, match=r"values of gain.*from_rank_0=True"):
        run.load(tmp_path)
    assert_identical(run.state()["model"]["embed.weight"], before)
    with pytest.warns(UserWarning, match="Every rank gets rank 0's"):
        overbrim.load(tmp_path, run.model, run.optimizer, from_rank_0=True)
    assert run.model.gain.item() == first != second


@pytest.mark.filterwarnings("error:.*rank 0's")
def test_ignored_parameters_that_are_equal_go_to_any_ranks(ranks, tmp_path):
    ranks(2).run(train_an_ignored_parameter, tmp_path, False)
    plain, ours = Run(None), Run({"ignore": ["gain"]}).load(tmp_path)
    torch.testing.assert_close(ours.train(2), plain.train(4)[2:])


class Odd(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.wave = nn.Parameter(torch.randn(3, 5, dtype=torch.complex128))
        self.fine = nn.Parameter(torch.randn(5, 3, 2, dtype=torch.float64))
        self.codes = nn.Parameter(torch.randint(9, (7,), dtype=torch.int8), requires_grad=False)
        self.register_buffer("graph", torch.randn(4, 4).relu().to_sparse())
        self.register_buffer("mask", (torch.rand(3, 2) > 0.5).t())
        self.register_buffer("seen", torch.randn(length))

    def _load_from_state_dict(self, state, prefix, *args):
        self.seen = torch.empty_like(state.get(prefix + "seen", self.seen))
        super()._load_from_state_dict(state, prefix, *args)


def odd_state(path, saving):
    torch.manual_seed(saving)
    model = Odd(length=2 + saving)
    _, optimizer = prepare(model, torch.optim.Adam([model.wave, model.fine]))
    with tiny_blocks():
        if saving:
            (model.wave.abs().sum() + model.fine.square().sum()).backward()
            optimizer.step()
            overbrim.save(path, model, optimizer)
        else:
            overbrim.load(path, model, optimizer)
    state = {key: value.to_dense() for key, value in model.state_dict().items()}
    return state, optimizer.state_dict()["state"]


def test_unusual_dtypes_and_buffers(ranks, tmp_path):
    saved = ranks(2).run(odd_state, tmp_path, saving=True)[0]
    assert_identical(ranks(3).run(odd_state, tmp_path, saving=False)[2], saved)
