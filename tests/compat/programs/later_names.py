"""ColossalAI 0.5's paths, keywords and habits, on one rank."""

import abc
import dataclasses
import importlib
import typing

import colossalai
import pytest
import torch
from colossalai.booster.plugin import (
    GeminiPlugin,
    HybridParallelPlugin,
    LowLevelZeroPlugin,
    MoeHybridParallelPlugin,
    TorchDDPPlugin,
    TorchFSDPPlugin,
)
from colossalai.checkpoint_io import GeneralCheckpointIO
from colossalai.device.device_mesh import DeviceMesh
from colossalai.legacy.zero import ShardedModelV2, ShardedOptimizerV2, ZeroInitContext
from colossalai.legacy.zero.shard_utils import TensorShardStrategy
from colossalai.nn.optimizer import CPUAdam, FusedAdam, HybridAdam
from colossalai.tensor.d_tensor import Layout, ShardingSpec
from colossalai.utils import get_current_device
from colossalai.zero.gemini.chunk import init_chunk_manager, search_chunk_configuration
from torch import nn
from torch.distributed.fsdp import MixedPrecision
from torch.testing import assert_close

from overbrim import InvalidInput, Unsupported
from tests.compat.applications import llama
from tests.compat.programs.booster_files import EXACT, folder
from tests.compat.programs.booster_names import boosted
from tests.compat.programs.common import Net, batch, loss_of


def check_supported_names_are_at_their_later_paths():
    for earlier, later, name in (
        ("context", "legacy.context.parallel_mode", "ParallelMode"),
        ("context.random", "legacy.context.random._helper", "add_seed"),
        ("zero", "zero.gemini.gemini_ddp", "GeminiDDP"),
        ("engine.ophooks", "legacy.zero.sharded_model.zero_hook", "ZeroHook"),
        ("tensor.d_tensor.layout_converter", "tensor.d_tensor", "to_global"),
    ):
        modules = (importlib.import_module(f"colossalai.{path}") for path in (earlier, later))
        assert len({getattr(module, name) for module in modules}) == 1
    assert colossalai.legacy.zero.gemini.ColoInitContext is colossalai.utils.ColoInitContext


def check_an_unsupported_name_serves_in_definitions():
    @dataclasses.dataclass
    class Own(MoeHybridParallelPlugin, abc.ABC):
        size: int
        other: typing.Optional[MoeHybridParallelPlugin] = None  # noqa: UP045

    assert not isinstance(GeminiPlugin(), MoeHybridParallelPlugin | Own)
    for use in (lambda: Own(1), lambda: bool(colossalai.moe), lambda: colossalai.moe.manager):
        with pytest.raises(Unsupported, match="no expert parallelism"):
            use()


def check_the_adams_name_the_keywords_that_they_ignore():
    for kind in (HybridAdam, CPUAdam, FusedAdam):
        ours, theirs = (nn.Parameter(torch.ones(2)) for _ in range(2))
        ours.grad = theirs.grad = torch.tensor([3.0, -4.0])
        with pytest.warns(UserWarning, match="ignores initial_scale, clipping_norm") as caught:
            kind([ours], initial_scale=32, clipping_norm=1.0).step()
        torch.optim.Adam([theirs]).step()
        assert torch.equal(ours, theirs) and [each.filename for each in caught] == [__file__]
        with pytest.raises(Unsupported, match="nvme_offload_fraction"):
            kind([ours], nvme_offload_fraction=0.5)


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(15, 4), nn.BatchNorm1d(4)
        self.register_buffer("basis", torch.randn(4, 4))
        self.register_buffer("order", torch.arange(4).flip(0))

    def forward(self, x):
        return self.norm(self.linear(x) @ self.basis)[:, self.order]


def check_floating_buffers_follow_the_precision():
    half, brain = torch.float16, torch.bfloat16
    for plugin, dtype in (
        (GeminiPlugin(initial_scale=32), half),
        (LowLevelZeroPlugin(precision="bf16"), brain),
        (LowLevelZeroPlugin(precision="fp32"), torch.float32),
        (HybridParallelPlugin(1, 1, initial_scale=32), half),
        (TorchFSDPPlugin(mixed_precision=MixedPrecision(brain, buffer_dtype=brain)), brain),
    ):
        booster, model, optimizer = boosted(plugin, Projected)
        torch.manual_seed(0)
        plain, output = Projected().to(batch(0).device), model(batch(0))
        with torch.autocast(output.device.type, dtype, enabled=dtype != torch.float32):
            assert_close(output, plain(batch(0)))
        booster.backward(loss_of(output), optimizer)
        optimizer.step()
        found = [buffer.dtype for buffer in model.buffers()]
        assert found == [dtype, torch.int64, torch.float32, torch.float32, torch.int64]
    _, model, _ = boosted(LowLevelZeroPlugin(precision="bf16"), llama.build)
    assert model.module.model.rotary_emb.inv_freq.dtype == torch.float32


def check_checkpoint_io_saves_and_loads():
    booster, model, optimizer = boosted(TorchDDPPlugin())
    booster.backward(loss_of(model(batch(0))), optimizer)
    optimizer.step()
    io, at = booster.checkpoint_io, folder("io")
    io.save_unsharded_model(model, at / "model", True, False, use_async=True)
    io.save_sharded_optimizer(optimizer, at / "optimizer", True, None, 1024)
    io._sync_d2h(), io._sync_io(), io.synchronize()

    general, plain = GeneralCheckpointIO(), Net()
    plain_optimizer = torch.optim.AdamW(plain.parameters())
    assert general.load_model(plain, at / "model") is plain
    general.load_optimizer(plain_optimizer, at / "optimizer", prefix=None)
    general.save_sharded_model(plain, checkpoint_path=at / "again", max_shard_size=0.001)
    general.save_optimizer(plain_optimizer, at / "optimizer.pt")

    _, other, other_optimizer = boosted(TorchDDPPlugin())
    io.load_sharded_model(other, index_file_path=at / "again", strict=True)
    io.load_unsharded_optimizer(other_optimizer, at / "optimizer.pt")
    assert_close(other.state_dict(), model.state_dict(), **EXACT)
    assert_close(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"], **EXACT)


def check_later_keywords():
    net, sizes = nn.Linear(16, 16), {"search_range_m": 0, "min_chunk_size_m": 0}
    config = {1: {"chunk_size": 256, "keep_gathered": False}}
    assert search_chunk_configuration(net, search_interval=16, **sizes) == (config, 272, 240)
    assert init_chunk_manager(net, strict_ddp_flag=True, **sizes).config == config
    with pytest.raises(InvalidInput, match="search_range_m or search_range_mb"):
        init_chunk_manager(net, search_range_m=1, search_range_mb=1)

    mesh, spec = DeviceMesh(physical_mesh_id=[0], mesh_shape=(1,)), ShardingSpec(1, {0: [0]})
    for layout in (
        Layout(mesh, spec, (4,)),
        Layout(device_mesh=mesh, sharding_spec=spec, global_shape=(4,)),
    ):
        assert layout.slices() == [(slice(0, 4),)]

    strategy = TensorShardStrategy()
    with ZeroInitContext(
        target_device=get_current_device(), shard_strategy=strategy, shard_param=True, bf16=True
    ):
        net = nn.Linear(15, 2)
    model = ShardedModelV2(net, strategy, tensor_placement_policy="cpu", bf16=True)
    inner = torch.optim.SGD(model.parameters(), 0.5)
    optimizer = ShardedOptimizerV2(sharded_model=model, optimizer=inner, gpu_margin_mem_ratio=0.5)
    before = model.state_dict()["bias"].clone()
    optimizer.backward(model(batch(0)).sum())
    optimizer.step()
    assert model.cpu_offload and before.dtype == torch.bfloat16
    assert_close(model.state_dict()["bias"], before - 2, **EXACT)
    with pytest.raises(Unsupported, match="seed=1"):
        ZeroInitContext(target_device="cpu", shard_strategy=strategy, seed=1)
