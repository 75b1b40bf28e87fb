"""diffusers' models: loading, export and the moving average, against the stock library."""

import os
import re

import peft
import pytest
import torch
from accelerate.state import AcceleratorState
from diffusers import UNet2DModel, training_utils
from diffusers.loaders import PeftAdapterMixin
from safetensors.torch import load_file

import overbrim
from overbrim.integrations.diffusers import EMAModel
from overbrim.lazy import is_lazy
from tests.checkpoints.test_export import shards_of
from tests.integrations.test_examples import run
from tests.integrations.test_trainer import assert_same
from tests.support.training import STREAMED, on_ranks, prepare
from tests.support.training_cases import device

SHAPE = {"sample_size": 4, "block_out_channels": (4,), "layers_per_block": 1, "norm_num_groups": 2}
SHAPE |= {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
SHAPE |= {"attention_head_dim": 2}


class AdaptableUNet(UNet2DModel, PeftAdapterMixin):
    pass


def saved(folder, **options):
    torch.manual_seed(0)
    UNet2DModel(**SHAPE).save_pretrained(folder, **options)
    return folder


def train(model, ours, average_kind):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-2, eps=1e-3)
    prepare(model, optimizer, **STREAMED) if ours else model.to(device())
    average = average_kind(model.parameters(), decay=0.9, foreach=True)
    images = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0)).to(device())
    for _ in range(3):
        model(images, 5).sample.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        average.step(model.parameters())
    average.copy_to(model.parameters())
    return model


@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": "4KB"}, {"safe_serialization": False}, {"variant": "ema"}]
)
def test_a_folder_loads_lazily_as_the_stock_loader_does(tmp_path, options):
    saved(tmp_path / "unet", **options)
    chosen = {"subfolder": "unet", "variant": options.get("variant")}
    stock = UNet2DModel.from_pretrained(tmp_path, torch_dtype=torch.bfloat16, **chosen)
    model = overbrim.from_pretrained(tmp_path, dtype=torch.bfloat16, **chosen)
    assert type(model) is UNet2DModel and all(map(is_lazy, model.parameters()))
    with overbrim.lazy_init():
        inside = UNet2DModel.from_pretrained(tmp_path, torch_dtype=torch.bfloat16, **chosen)
    for each in (model, inside):
        ours = overbrim.materialize(each).state_dict()
        torch.testing.assert_close(ours, stock.state_dict(), rtol=0, atol=0)


def _tune_and_export(folder):
    overbrim.export(
        folder / "ours", model := train(overbrim.from_pretrained(folder), True, EMAModel)
    )
    with shards_of(4000):
        overbrim.export(folder / "sharded", model)
        overbrim.export(folder / "replaced", model)
    overbrim.export(folder / "replaced", model)


@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.any_device), 2])
def test_an_averaged_model_exports_as_the_stock_one_saves(ranks, tmp_path, count):
    stock = train(UNet2DModel.from_pretrained(saved(tmp_path)), False, training_utils.EMAModel)
    stock.cpu().save_pretrained(tmp_path / "stock")
    on_ranks(ranks, count, _tune_and_export, tmp_path)
    for name in ("ours", "sharded", "replaced"):
        assert_same(UNet2DModel.from_pretrained(tmp_path / name).state_dict(), stock.state_dict())
        listed = {*os.listdir(tmp_path / name)}
        assert (listed == {*os.listdir(tmp_path / "stock")}) == (name != "sharded")


def test_an_adapter_exports_as_save_lora_adapter_writes_it(tmp_path):
    for ours in (False, True):
        torch.manual_seed(0)
        model = AdaptableUNet(**SHAPE)
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_v"]))
        train(model, ours, EMAModel)
        overbrim.export(tmp_path / "ours", model) if ours else model.save_lora_adapter(tmp_path)
    name = "pytorch_lora_weights.safetensors"
    assert_same(load_file(tmp_path / "ours" / name), load_file(tmp_path / name))


def test_the_average_of_a_bf16_model_is_in_fp32_on_the_host():
    model, _ = prepare(UNet2DModel(**SHAPE), precision="bf16")
    found = {(p.dtype, p.device.type) for p in EMAModel(model.parameters()).shadow_params}
    assert found == {(torch.float32, "cpu")}


def test_a_damaged_folder_is_explained(tmp_path):
    (saved(tmp_path) / "diffusion_pytorch_model.safetensors").write_bytes(b"cut")
    with pytest.raises(overbrim.InvalidInput, match="truncated"):
        overbrim.from_pretrained(tmp_path)


def test_the_example_learns(tmp_path, capsys):
    AcceleratorState._reset_state(reset_partial_state=True)  # Other tests share this process.
    run("examples/diffusers_tuning.py", tmp_path)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < 0.8 * losses[0]
    assert UNet2DModel.from_pretrained(tmp_path).config.sample_size == 8
