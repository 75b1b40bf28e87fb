import json
import pickle
import random
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import overbrim
from overbrim import CheckpointError, InvalidInput
from overbrim.checkpoints.manifest import NAME
from tests.checkpoints.runs import Net, Run, assert_identical, tiny_blocks
from tests.support.training import adamw, place, prepare


def save_one(path):
    run = Run({"chunk_size": 300}, noisy=True)
    run.train(2)
    with tiny_blocks():
        run.save(path)


@pytest.fixture(scope="module")
def original(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    ranks(2).run(save_one, path)
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "c")


@pytest.fixture(scope="module")
def run():
    run = Run({}, seed=3, noisy=True)
    run.train(1)
    return run


def assert_refused(run, path, message, kind=CheckpointError):
    before = run.state(), torch.get_rng_state()
    with pytest.raises(kind, match=message):
        run.load(path)
    assert_identical((run.state(), torch.get_rng_state()), before)


def files_of(path):
    return sorted(file for file in path.rglob("*") if file.is_file())


def flip(file, position, bit=1):
    data = bytearray(file.read_bytes())
    data[position] ^= bit
    file.write_bytes(data)


def test_a_flipped_bit_anywhere_is_refused_by_file_name(run, path):
    chance = random.Random(0)
    for file in files_of(path):
        size = file.stat().st_size
        for position in (0, size - 1, *chance.sample(range(size), 8)):
            flip(file, position, bit := 1 << chance.randrange(8))
            assert_refused(run, path, file.name)
            flip(file, position, bit)


def test_a_short_long_or_missing_file_is_refused_by_name(run, path):
    for file in files_of(path):
        data = file.read_bytes()
        for content in (b"", data[: len(data) // 2], data[:-1], data + b" "):
            file.write_bytes(content)
            assert_refused(run, path, file.name)
        file.unlink()
        assert_refused(run, path, file.name)
        file.write_bytes(data)


def refuse_then_train(path, message):
    run = Run({}, noisy=True)
    assert_refused(run, path, message)
    return len(run.train(1))


@pytest.mark.parametrize("name", ["rank-00001.json", "rank-00001-0.safetensors"])
def test_damage_that_one_rank_finds_stops_all(ranks, path, name):
    flip(next(path.rglob(name)), -5)
    assert ranks(2).run(refuse_then_train, path, name) == [1, 1]


def test_a_newer_version_is_refused(run, path):
    fields = json.loads((path / NAME).read_text())
    (path / NAME).write_text(json.dumps(fields | {"version": 2}))
    assert_refused(run, path, "format version 2.*Upgrade")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_foreign_things_are_refused_for_what_they_are(run, tmp_path):
    torch.save({}, tmp_path / "file.pt")
    dcp.save({"a": torch.ones(1)}, checkpoint_id=tmp_path / "dcp")
    overbrim.export(tmp_path / "exported", Run({}).model)
    assert_refused(run, tmp_path / "nothing", "nothing: it does not exist")
    assert_refused(run, tmp_path / "file.pt", "file.pt: it is a file")
    assert_refused(run, tmp_path / "dcp", "dcp: .* pickle")
    assert_refused(run, tmp_path / "exported", "exported: it holds exported weights")
    assert_refused(run, tmp_path, f"has no {NAME}")
    (tmp_path / NAME).write_text("[]")
    assert_refused(run, tmp_path, "is not the manifest")


def test_loading_unpickles_nothing(path, monkeypatch):
    run = Run({}, noisy=True)
    for owner, name in [
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ]:
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("It read a pickle."))
    assert run.load(path).step == 2


def changed(change, build=adamw):
    def optimizer(model):
        change(model)
        return build(model)

    return optimizer


def split_groups(model):
    params = list(model.parameters())
    return torch.optim.AdamW([{"params": params[:3]}, {"params": params[3:]}])


def untie(model):
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (changed(lambda m: delattr(m, "never")), "model lacks the saved never.weight, never.bias"),
        (changed(untie), "the model has head.weight, but the saved one does not"),
        (changed(lambda m: setattr(m, "never", nn.Linear(7, 3))), r"never.weight .* \[2, 7\]"),
        (changed(lambda m: setattr(m, "shift", torch.ones(1))), r"shift .* shape \[7\]"),
        (changed(lambda m: m.register_buffer("more", torch.ones(1))), "the model has more"),
        (lambda m: torch.optim.SGD(m.parameters()), "state of AdamW, not of SGD"),
        (lambda m: torch.optim.AdamW(m.parameters(), amsgrad=True), "amsgrad=False"),
        (lambda m: torch.optim.AdamW(m.conv.parameters()), "group 0 of AdamW lacks the saved"),
        (split_groups, "1 parameter groups, but has 2"),
        (lambda m: [adamw(m.conv), adamw(m.embed)], "1 optimizers, but load was given 2"),
    ],
)
def test_another_model_or_optimizer_is_refused(original, optimizer, message):
    assert_refused(Run({}, noisy=True, optimizer=optimizer), original, message)


def test_a_checkpoint_without_an_optimizer_cannot_fill_one(run, tmp_path):
    overbrim.save(tmp_path, run.model)
    assert_refused(run, tmp_path, "0 optimizers.*leave it out")


@pytest.mark.parametrize("call", [overbrim.save, overbrim.load])
def test_wrong_arguments(run, tmp_path, call):
    for arguments, message in [
        ((tmp_path, Net()), "went through overbrim.prepare"),
        ((None, run.model), "path of a folder, not a NoneType"),
        (("", run.model), "path of a folder"),
        ((tmp_path, run.model, adamw(Net())), "not prepared with this model"),
        ((tmp_path, run.model, Run({}).optimizer), "not prepared with this model"),
        ((tmp_path, run.model, {"step": 1}), "not a dict.*extra="),
    ]:
        with pytest.raises(InvalidInput, match=message):
            call(*arguments)
    assert not any(tmp_path.iterdir())


def test_a_file_is_not_overwritten(run, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InvalidInput, match="notes is not a folder"):
        run.save(tmp_path / "notes")
    with pytest.raises(CheckpointError, match="notes"):
        run.save(tmp_path / "notes" / "below")
    assert (tmp_path / "notes").read_text() == "mine"


def disagree(path):
    run, rank = Run({}), place()[0]
    with pytest.raises(InvalidInput, match=r"path is .*0 on rank 0, but .*1 on rank 1"):
        run.save(path / str(rank))
    with pytest.raises(InvalidInput, match="wait is False on rank 0"):
        run.save(path, wait=bool(rank))
    with pytest.raises(InvalidInput, match="it is a function"):
        overbrim.save(path, run.model, extra=disagree if rank else None)
    return len(run.train(1))


def test_a_mistake_on_one_rank_is_raised_on_all(ranks, tmp_path):
    assert ranks(2).run(disagree, tmp_path) == [1, 1]
    assert not any(tmp_path.iterdir())


def call_alone(path, call):
    model, _ = prepare(nn.Linear(2, 2), timeout=1)
    if place()[0] == 0:
        with pytest.raises(overbrim.RankFailure, match=f"cannot complete {call}"):
            getattr(overbrim, call)(path, model)
    torch.distributed.barrier()


@pytest.mark.parametrize("call", ["save", "load", "export"])
def test_a_call_on_one_rank_times_out_by_name(ranks, tmp_path, call):
    ranks(2).run(call_alone, tmp_path / "c", call)
    assert not any(tmp_path.iterdir())
