import copy
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import overbrim
from overbrim import Config
from overbrim.config import parse_size
from overbrim.distributed.group import CollectiveError, Group
from tests.support.training import STATE_ON_DISK, adamw, place, prepare


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [(5, 5), ("24GiB", 24 << 30), (" 1.5 mb ", 1_500_000), ("4096", 4096), (2e9, 2 * 10**9)],
)
def test_sizes(size, nbytes):
    assert parse_size(size, "field") == nbytes


@pytest.mark.parametrize(
    "options",
    [
        {"device_memory": "24 gigs"},
        {"host_memory": -1},
        {"chunk_size": 0},
        {"chunk_size": True},
        {"precision": "fp8"},
        {"timeout": 0},
        {"mesh": (2, 2)},
        {"ignore": [nn.Linear(1, 1)]},
    ],
    ids=str,
)
def test_bad_setting_is_named(options):
    with pytest.raises(overbrim.InvalidInput, match=next(iter(options))):
        Config(**options)


def aliased():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = nn.Parameter(model[0].weight.data.T)
    return model


def two_layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


@pytest.mark.parametrize(
    ("build", "options", "error", "words"),
    [
        (two_layers, {"device_memory": 100}, overbrim.DoesNotFit, "device_memory"),
        (two_layers, {"state": "host", "host_memory": 100}, overbrim.DoesNotFit, "host_memory"),
        (two_layers, {"ignore": ["0.wait"]}, overbrim.InvalidInput, "0.wait"),
        (two_layers, {"state": "disk"}, overbrim.InvalidInput, "state='disk' needs disk_dir"),
        (two_layers, {"disk_space": "1GB"}, overbrim.InvalidInput, "disk_space needs disk_dir"),
        (two_layers, {"disk_dir": __file__}, overbrim.InvalidInput, "Cannot make a file in"),
        (two_layers, {"disk_dir": 5}, overbrim.InvalidInput, "not a path"),
        (two_layers, {**STATE_ON_DISK, "disk_space": 100}, overbrim.DoesNotFit, "raise disk_space"),
        (aliased, {"ignore": ["1.weight"]}, overbrim.Unsupported, "0.weight and 1.weight"),
        (lambda: two_layers().requires_grad_(False), {}, overbrim.InvalidInput, "frozen"),
    ],
)
def test_refusal_leaves_the_model_usable(build, options, error, words):
    model = build()
    optimizer, before = adamw(model), model(torch.ones(8))
    with pytest.raises(error, match=words):
        prepare(model, optimizer, **options)
    assert torch.equal(model(torch.ones(8)), before)
    assert type(optimizer) is torch.optim.AdamW
    copy.deepcopy(model)


def test_column_slices_of_one_matrix_are_fine():
    model = nn.ParameterList(nn.Parameter(part) for part in torch.randn(4, 4).chunk(2, dim=1))
    expected = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(prepare(model, adamw(model))[0].state_dict(), expected)


def test_prepared_twice():
    model = two_layers()
    prepare(model, adamw(model))
    for again in (model, model[0], nn.Sequential(model)):
        with pytest.raises(overbrim.InvalidInput, match="already prepared"):
            prepare(again)
    assert model(torch.ones(8)).isfinite().all()


def test_wrong_arguments():
    model = two_layers()
    with pytest.raises(overbrim.InvalidInput, match="not in the model"):
        prepare(model, adamw(two_layers()))
    with pytest.raises(overbrim.InvalidInput, match="config="):
        overbrim.prepare(model, Config())
    with pytest.raises(overbrim.InvalidInput, match="lazy_init"):
        prepare(nn.Linear(2, 2, device="meta"))
    with pytest.raises(overbrim.InvalidInput, match="prepare"):
        overbrim.stats(model)


def test_prepared_optimizer_cannot_be_copied():
    model = two_layers()
    _, optimizer = prepare(model, adamw(model), weights="streamed")
    before = model(torch.ones(8))
    with pytest.raises(overbrim.Unsupported, match="state_dict"):
        copy.deepcopy(optimizer)
    assert torch.equal(model(torch.ones(8)), before)


def prepare_different_models():
    model = nn.Linear(2, 2 + place()[0])
    with pytest.raises(overbrim.InvalidInput, match=r"rank 1 has weight \[3, 2\]"):
        prepare(model, adamw(model))


def test_ranks_with_different_models(ranks):
    ranks(2).run(prepare_different_models)


def test_import_needs_no_transformers():
    code = "import sys; sys.modules['transformers'] = None; import overbrim"
    subprocess.run([sys.executable, "-c", code], check=True)


def prepare_after_failing_to_connect():
    model = nn.Linear(3, 3)
    with (
        mock.patch.object(Group, "connect", side_effect=CollectiveError("no shared memory")),
        pytest.raises(overbrim.RankFailure, match=r"cannot connect.*no shared memory"),
    ):
        prepare(model, adamw(model))
    prepare(model, adamw(model))


def test_ranks_that_cannot_connect_say_why_and_can_try_again(ranks):
    ranks(2).run(prepare_after_failing_to_connect)
