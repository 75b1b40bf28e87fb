"""Op hooks and per-tensor sharding."""

import importlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from colossalai.engine.ophooks import ZeroHook
from colossalai.nn.optimizer import CPUAdam
from colossalai.registry import OPHOOKS
from colossalai.utils import checkpoint, get_current_device
from colossalai.zero.init_ctx import ZeroInitContext
from colossalai.zero.shard_utils import BucketTensorShardStrategy, TensorShardStrategy
from colossalai.zero.sharded_model import ShardedModelV2
from colossalai.zero.sharded_optim import ShardedOptimizerV2
from colossalai.zero.sharded_param import ShardedTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from tests.compat.programs import common
from tests.compat.programs.common import MixedPrecision, Net, batch, loss_of

STRATEGIES = TensorShardStrategy, BucketTensorShardStrategy


def shard_of(whole):
    padded = torch.nn.functional.pad(whole.flatten(), (0, whole.numel() % 2))
    return padded.chunk(2)[dist.get_rank()]


def hook_classes():
    own = importlib.import_module("colossalai.engine.ophooks.own_hook").ZeroHook
    for hook in (own, ZeroHook):
        assert OPHOOKS.register_module(hook) is hook and OPHOOKS.get_module("ZeroHook") is hook
        yield hook


def built(strategy, *, fp16=False, device=None, shard=True, wrap=None):
    torch.manual_seed(0)
    reference = Net()
    torch.manual_seed(0)
    with ZeroInitContext(fp16, device or get_current_device(), strategy, shard_param=shard):
        module = Net(wrap=wrap)
        assert module.head.bias.col_attr.param_is_sharded == shard
    return module, reference.to(get_current_device())


def check_strategies():
    for strategy, collectives in zip(STRATEGIES, (3, 1), strict=True):
        wholes = [torch.arange(1.0, 8).half(), torch.arange(6.0).view(2, 3).T, torch.tensor(5.0)]
        tensors = [ShardedTensor(whole) for whole in wholes]
        for _ in range(2):
            strategy().shard(tensors)
        for tensor, whole in zip(tensors, wholes, strict=True):
            assert tensor.is_sharded and torch.equal(tensor.payload, shard_of(whole))
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather:
            for _ in range(2):
                strategy().gather(tensors)
        assert all_gather.call_count == collectives
        for tensor, whole in zip(tensors, wholes, strict=True):
            assert not tensor.is_sharded and torch.equal(tensor.payload, whole)


def check_gathered_storage_is_freed_after_forward():
    for _ in hook_classes():
        for strategy in STRATEGIES:
            module, _ = built(strategy())
            model, gathered = ShardedModelV2(module, strategy()), []

            def record(owner, args, gathered=gathered):
                own = owner.parameters(recurse=False)
                gathered.extend(StorageWeakRef(param.untyped_storage()) for param in own)

            for each in module.modules():
                each.register_forward_pre_hook(record)
            loss = loss_of(model(batch(0).requires_grad_()))
            assert len(gathered) == 22 and all(storage.expired() for storage in gathered)
            for param in model.parameters():
                data = param.col_attr.sharded_data_tensor
                assert data.payload.untyped_storage().nbytes() == 4 * -(-data.origin_numel // 2)
                assert param.untyped_storage().nbytes() == 4
            model.backward(loss)
            assert all(param.col_attr.param_is_sharded for param in model.parameters())


def check_accumulated_training_equals_plain_pytorch():
    wraps = [None, common.reentrant, common.non_reentrant, lambda f, x: checkpoint(f, True, x)]
    for hook in hook_classes():
        for strategy, wrap in zip(itertools.cycle(STRATEGIES), wraps):
            module, reference = built(strategy(), wrap=wrap, shard=wrap is not common.reentrant)
            model = ShardedModelV2(module, strategy(), use_memory_tracer=True)
            assert type(model._ophook_list[0]) is hook
            sgd = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (model, reference)]
            optimizer = ShardedOptimizerV2(model, sgd[0], initial_scale=1)
            for step in range(2):
                for micro in (2 * step, 2 * step + 1):
                    optimizer.backward(loss_of(model(batch(micro))))
                    (sum(loss_of(reference(batch(micro, r))) for r in range(2)) / 2).backward()
                for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                    assert_close(ours.grad, shard_of(theirs.grad))
                    assert ours.col_attr.bwd_count == 0 and ours.col_attr.fp32_grad is None
                for each in (optimizer, sgd[1]):
                    each.step()
                    each.zero_grad()
            assert_close(model.state_dict(), reference.state_dict())

            stats = model._memstats_collector
            assert wrap is not None or len(stats.overall_cuda) == 2 * 13  # One pass's calls.
            assert 0 < min(stats.model_data_cuda) < max(stats.model_data_cuda)
            assert min(stats.non_model_data_cuda) >= 0


def check_fp16_with_offload_skips_overflows_and_resumes():
    def make():
        module, reference = built(BucketTensorShardStrategy(), fp16=True, device="cpu")
        model = ShardedModelV2(module, BucketTensorShardStrategy(), None, {"device": "cpu"})
        adam = CPUAdam(model.parameters(), 1e-2, eps=1e-3)
        return model, ShardedOptimizerV2(model, adam, True, initial_scale=64), reference

    model, optimizer, plain = make()
    reference = MixedPrecision(plain.half().float())
    adam = torch.optim.Adam(reference.masters, 1e-2, eps=1e-3)
    optimizer.backward(loss_of(model(batch(0))) * (1e9 if dist.get_rank() else 1))
    assert all(p.grad.device.type == "cpu" for p in model.parameters())
    optimizer.step()
    assert optimizer.loss_scale == 32
    for step in range(2):
        optimizer.backward(loss_of(model(batch(step))))
        optimizer.step()
        reference.step(adam, reference.gradients(step))
        states = model.state_dict(), optimizer.state_dict()
        model, optimizer, _ = make()
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
    for param, master in zip(model.parameters(), reference.masters, strict=True):
        # The reference rounds its mean to fp16; each step moves a weight by up to 1e-2.
        assert_close(optimizer.master_params[param], shard_of(master).cpu(), rtol=0, atol=2e-4)


def check_other_saved_tensors_keep_their_hooks_and_their_version_check():
    module, _ = built(TensorShardStrategy())
    model, shapes = ShardedModelV2(module, TensorShardStrategy()), set()

    def pack(tensor):
        shapes.add(tensor.shape)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model.backward(model(batch(0)).sum())
    assert (4, 15) in shapes and (15, 15) not in shapes  # Activations, and no weight.
    loss = loss_of(model(inputs := batch(0)))
    inputs.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model.backward(loss)


def check_a_programs_own_strategy_and_optimizer():
    class OwnStrategy(TensorShardStrategy):
        def gather(self, tensors, process_group=None):
            for tensor in (tensor for tensor in tensors if tensor.is_sharded):
                whole = torch.cat(common.from_all(tensor.payload))[: tensor.origin_numel]
                tensor.reset_payload(whole.view(tensor.origin_shape))
                tensor.is_sharded = False

    class OwnOptimizer(torch.optim.Optimizer):
        def step(self):
            for param in self.param_groups[0]["params"]:
                self.state[param]["last"] = param.grad.clone()
                param.data.sub_(param.grad, alpha=0.1)

    module, reference = built(OwnStrategy())
    model = ShardedModelV2(module, OwnStrategy())
    optimizer = ShardedOptimizerV2(model, OwnOptimizer(model.parameters(), {}), initial_scale=4)
    optimizer.backward(loss_of(model(batch(0))))
    optimizer.step()
    (sum(loss_of(reference(batch(0, rank))) for rank in range(2)) / 2).backward()
    OwnOptimizer(reference.parameters(), {}).step()
    assert_close(model.state_dict(), reference.state_dict())
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(optimizer.state[ours]["last"], shard_of(theirs.grad))
