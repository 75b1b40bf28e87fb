"""What each plugin means, and the small names around the Booster."""

import contextlib
import io
import logging
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from colossalai.booster import Booster
from colossalai.booster.plugin import (
    GeminiPlugin,
    HybridParallelPlugin,
    LowLevelZeroPlugin,
    TorchDDPPlugin,
    TorchFSDPPlugin,
)
from colossalai.cluster import DistCoordinator
from colossalai.interface import ModelWrapper, OptimizerWrapper
from colossalai.logging import disable_existing_loggers, get_dist_logger
from colossalai.utils import get_dataloader
from torch import nn
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy
from torch.testing import assert_close
from torch.utils.data import DistributedSampler

import overbrim
from tests.compat.programs.common import Net, batch, from_all, loss_of


def boosted(plugin, build=Net, **options):
    torch.manual_seed(0)
    booster, model = Booster(plugin=plugin, **options), build()
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters(), 1e-2))
    assert isinstance(model, ModelWrapper) and isinstance(optimizer, OptimizerWrapper)
    return booster, model, optimizer


def check_each_plugin_is_its_plan():
    ranks, half = dist.get_world_size(), MixedPrecision(torch.bfloat16, torch.float32)
    search = {"min_chunk_size_m": 0, "search_range_m": 0}
    # The plugin; its dtype; whether state is on the host; its shards; whether weights stay whole.
    for plugin, dtype, hosted, shards, resident in (
        (TorchDDPPlugin(), torch.float32, False, 1, True),
        (TorchFSDPPlugin(), torch.float32, False, ranks, ranks == 1),
        (TorchFSDPPlugin(cpu_offload=CPUOffload(True)), torch.float32, True, ranks, False),
        (
            TorchFSDPPlugin(None, ShardingStrategy.SHARD_GRAD_OP, mixed_precision=half),
            *(torch.bfloat16, False, ranks, True),
        ),
        (LowLevelZeroPlugin(cpu_offload=True), torch.float16, True, ranks, True),
        (LowLevelZeroPlugin(2, "bf16", extra_dp_size=ranks), torch.bfloat16, False, 1, True),
        (HybridParallelPlugin(1, 1), torch.float16, False, 1, True),
        (
            HybridParallelPlugin(1, 1, "bf16", 2, cpu_offload=True),
            torch.bfloat16,
            True,
            ranks,
            True,
        ),
        (GeminiPlugin(**search, offload_optim_frac=1), torch.float16, True, ranks, ranks == 1),
        (GeminiPlugin(**search, extra_dp_size=ranks), torch.float16, False, 1, ranks == 1),
    ):
        _, model, _ = boosted(plugin)
        assert model(batch(0)).dtype == dtype
        assert (overbrim.stats(model).host_parameters > 0) == hosted
        chunks = {slot.chunk for slot in model.engine.all_slots()}
        assert {(chunk.group.size, chunk.resident) for chunk in chunks} == {(shards, resident)}
        assert model.engine.may_replan


def check_without_a_plugin_each_process_trains_alone():
    booster, model, optimizer = boosted(None)
    torch.manual_seed(0)
    plain = Net().to(batch(0).device)
    for _ in range(2):  # A step leaves the gradients, as torch's does.
        booster.backward(loss_of(model(batch(0))), optimizer)
        optimizer.step()
    plain_optimizer = torch.optim.AdamW(plain.parameters(), 1e-2)
    for _ in range(2):
        loss_of(plain(batch(0))).backward()
        plain_optimizer.step()
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-5, check_device=False)
    norm = nn.utils.get_total_norm([param.grad for param in plain.parameters()])
    assert optimizer.get_grad_norm() == pytest.approx(norm.item(), rel=1e-5)


def check_the_loss_scale_falls_until_a_step_is_taken():
    booster, model, optimizer = boosted(LowLevelZeroPlugin(backoff_factor=2**-11))
    first, scales = model.state_dict()["head.bias"].clone(), []
    for _ in range(4):
        assert_close(model.state_dict()["head.bias"], first, rtol=0, atol=0)
        booster.backward(loss_of(model(batch(0))), optimizer)
        optimizer.step()  # It also clears the gradients.
        scales.append(optimizer.loss_scale)
    assert scales == [2**32, 2**21, 2**10, 2**10]
    assert not torch.equal(model.state_dict()["head.bias"], first)


def check_ddp_evaluates_with_the_statistics_of_rank_0():
    def build():
        return nn.Sequential(nn.Linear(15, 4), nn.InstanceNorm1d(4, track_running_stats=True))

    for broadcast in (True, False):
        booster, model, optimizer = boosted(TorchDDPPlugin(broadcast_buffers=broadcast), build)
        booster.backward(loss_of(model(batch(0))), optimizer)
        own = from_all(model.module[1].running_mean.clone())
        optimizer.step()
        assert_close(model.module[1].running_mean, own[0 if broadcast else dist.get_rank()])


def check_each_rank_loads_its_part():
    data, plugin = list(range(12)), TorchDDPPlugin()
    assert (plugin.rank, plugin.world_size) == (dist.get_rank(), dist.get_world_size())
    loader = plugin.prepare_dataloader(data, 4, shuffle=True, collate_fn=list)
    assert [item for items in loader for item in items] == list(DistributedSampler(data))
    part = torch.cat(list(get_dataloader(data, batch_size=3))).tolist()
    assert part == data[plugin.rank :: plugin.world_size]
    assert len(get_dataloader(data, add_sampler=False, batch_size=3)) == 4
    hybrid = HybridParallelPlugin(tp_size=1, pp_size=1)
    assert hybrid.dp_size == dist.get_world_size(hybrid.dp_group) == plugin.world_size


def check_the_coordinator_lets_rank_0_go_first():
    coordinator, rank, ranks = DistCoordinator(), dist.get_rank(), dist.get_world_size()
    assert coordinator is DistCoordinator() and coordinator._world_size == ranks
    assert coordinator.rank == coordinator._rank == coordinator.local_rank == rank
    assert coordinator.is_master() == coordinator.is_node_master() == (rank == 0)
    assert coordinator.is_last_process() == (rank == ranks - 1)
    assert coordinator.on_master_only()(lambda: "ran")() == ("ran" if rank == 0 else None)
    with coordinator.priority_execution():
        time.sleep(0.2 if rank == 0 else 0)
        with (order := Path(f"order-{ranks}")).open("a") as file:
            file.write(str(rank))
    coordinator.block_all()
    assert order.read_text() == "01"[:ranks]


def check_only_the_named_ranks_log():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        logger = get_dist_logger("program")
        logger.info("100% [bold]first[/]", ranks=[0])
        logger.warning("everyone")
        logger.debug("unseen")
        DistCoordinator().print_on_master("printed")
        disable_existing_loggers(["program"])
        logger.info("unseen")
    said = [line.rpartition(": ")[2] for line in output.getvalue().splitlines()]
    first = dist.get_rank() == 0
    assert said == (["100% [bold]first[/]", "everyone", "printed"] if first else ["everyone"])
    assert (
        logger is get_dist_logger("program") and logging.getLogger("program").level > logging.INFO
    )
