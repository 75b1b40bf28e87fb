import dataclasses
import itertools
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import overbrim
from overbrim.checkpoints import manifest
from overbrim.checkpoints.boxes import cover
from tests.checkpoints import fixture
from tests.checkpoints.runs import Net, assert_identical, on_cpu
from tests.checkpoints.test_resume import train_and_save
from tests.checkpoints.test_serialization import assert_same
from tests.support.training import STREAMED, prepare

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("version", range(1, manifest.VERSION + 1))
def test_a_kept_checkpoint_of_each_version_resumes(version):
    model, optimizer = fixture.build()
    optimizer.param_groups[0]["lr"] = 1.0
    prepare(model, optimizer)
    assert_same(overbrim.load(FIXTURES / f"version-{version}", model, optimizer), fixture.EXTRA)
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(0)))
    fixture.train(model, optimizer, 2)
    plain = fixture.build()
    fixture.train(*plain, 4)
    torch.testing.assert_close(model.state_dict(), plain[0].state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], plain[1].state_dict()["state"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_stock_dcp_reads_the_shards(ranks, tmp_path):
    saved = ranks(3).run(train_and_save, tmp_path, STREAMED | {"chunk_size": 700})[0]
    (data,) = tmp_path.glob("overbrim-data-*")
    assert any(data.glob("*-2.safetensors"))  # Some tensors were cut inside a row.
    model = Net()
    weights = {name: param.detach() for name, param in model.named_parameters()}
    moment = torch.empty_like(weights["conv.weight"])
    state = {"model": weights | {"shift": model.shift}, "optimizer.0.conv.weight.exp_avg": moment}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(data)))
    assert_identical(on_cpu(model.state_dict()), saved["model"])
    assert_identical(moment, saved["state"][0][list(weights).index("conv.weight")]["exp_avg"])


@pytest.mark.parametrize("shape", [(), (4,), (3, 4), (2, 1, 3), (2, 3, 2, 2)])
def test_boxes_cover_any_flat_range(shape):
    numbers = torch.arange(math.prod(shape)).view(shape)
    for start, stop in itertools.combinations_with_replacement(range(numbers.numel() + 1), 2):
        found = [
            numbers[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))].flatten()
            for box in cover(shape, start, stop)
        ]
        assert [n for box in found for n in box.tolist()] == list(range(start, stop))


def test_a_manifest_with_a_right_checksum_must_still_make_sense(tmp_path):
    path = shutil.copytree(FIXTURES / "version-1", tmp_path / "c")
    whole, (model, _) = manifest.Manifest.read(path), prepare(fixture.build()[0])
    fewer = {name: facts for name, facts in whole.files.items() if "00001-" not in name}
    for change, message in [
        ({"data": "../elsewhere"}, "no part of a checkpoint"),
        ({"files": fewer}, r"lacks part of model\."),
    ]:
        (path / manifest.NAME).write_bytes(dataclasses.replace(whole, **change).encode())
        with pytest.raises(overbrim.CheckpointError, match=message):
            overbrim.load(path, model)
