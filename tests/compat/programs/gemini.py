"""ColoDDP, ZeroDDP and ZeroOptimizer."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from colossalai.gemini.chunk import ChunkManager, search_chunk_configuration
from colossalai.gemini.gemini_mgr import GeminiManager
from colossalai.nn.optimizer import HybridAdam
from colossalai.nn.parallel import ColoDDP, ZeroDDP
from colossalai.tensor import ProcessGroup
from colossalai.utils.cuda import get_current_device
from colossalai.utils.model.colo_init_context import ColoInitContext
from colossalai.zero import GeminiDDP, ZeroOptimizer
from torch import nn
from torch.testing import assert_close

from tests.compat.programs.common import MixedPrecision, Net, batch, from_all, loss_of, reentrant

# Both sides do the same half-precision arithmetic. A master that differs in its last bit may
# still round to the neighbouring fp16 weight, which then moves later gradients a little.
CLOSE = {"rtol": 0, "atol": 2e-4}


def built(seed=0, **options):
    torch.manual_seed(seed)
    with ColoInitContext(device=get_current_device()):
        return Net(**options).to(get_current_device())


def zero_ddp(module, policy="cuda", chunk_size=None, keep_gathered=False, **options):
    config, _ = search_chunk_configuration(module, 4, 1024)
    if chunk_size is not None:
        config[dist.get_world_size()].update(chunk_size=chunk_size, keep_gathered=keep_gathered)
    return ZeroDDP(module, GeminiManager(policy, ChunkManager(config)), **options)


def check_ignored_parameters_and_the_true_mean():
    for kind, dtype in ((ColoDDP, torch.float32), (ZeroDDP, torch.float16)):
        module, reference = built(seed=dist.get_rank()), built(seed=0)
        managed, ignored = module.blocks[1].linear.weight, module.blocks[2].gain
        reference.blocks[2].gain.data.copy_(ignored)
        kind.set_params_to_ignore([ignored])
        model = ColoDDP(module, ProcessGroup()) if kind is ColoDDP else zero_ddp(module)
        model.backward(loss_of(model(batch(0))))
        loss_of(reference.to(dtype)(batch(0).to(dtype))).backward()

        mean = sum(from_all(reference.blocks[1].linear.weight.grad)) / 2
        for theirs in from_all(managed.grad if kind is ColoDDP else managed):
            assert_close(theirs, mean)
        assert ignored.dtype == dtype and not torch.equal(*from_all(ignored.grad))
        assert_close(ignored.grad, reference.blocks[2].gain.grad)
        assert list(dict(model.named_parameters())) == list(dict(reference.named_parameters()))
        assert not model.eval().module.training


def check_colo_ddp_accumulates_in_overlapped_buckets():
    module = built(wrap=reentrant)
    module.unused = nn.Parameter(torch.ones(3, device=get_current_device()))
    module.on_rank_0 = nn.Parameter(torch.ones(3, device=get_current_device()))
    reference = copy.deepcopy(module)
    model = ColoDDP(module, process_group=ProcessGroup(), bucket_cap_mb=1000 / 2**20)

    def loss(net, step, rank):
        return loss_of(net(batch(step, rank))) + (net.on_rank_0.sum() if rank == 0 else 0)

    sent = []
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        module.blocks[0].gain.register_hook(lambda grad: sent.append(all_reduce.call_count))
        for step in range(2):
            model.backward(loss(module, step, dist.get_rank()))
            ((loss(reference, step, 0) + loss(reference, step, 1)) / 2).backward()
    assert sent[0] > 0  # Before backward reached the first layer.
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)
    assert module.unused.grad is None and type(module.on_rank_0.grad) is torch.Tensor
    with pytest.raises(RuntimeError, match=r"model\.backward"):
        loss_of(model(batch(0))).backward()


def follow_plain_training(model, max_norm=0.0):
    reference = MixedPrecision(built())
    plain = torch.optim.AdamW(reference.masters, 1e-2, eps=1e-3, weight_decay=0.1)
    adam = HybridAdam(model.parameters(), 1e-2, eps=1e-3, weight_decay=0.1)
    optimizer = ZeroOptimizer(adam, model, initial_scale=32, clipping_norm=max_norm)
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (plain, optimizer)]
    for step in range(3):
        optimizer.backward(loss_of(model(batch(step))))
        optimizer.step()
        reference.step(plain, reference.gradients(step), max_norm)
        for scheduler in schedulers:
            scheduler.step()
    reference.assert_matches(model.state_dict(only_rank_0=False), **CLOSE)


def check_all_policies_follow_mixed_precision_training():
    for policy in ("cuda", "cpu", "auto", "const"):
        model = zero_ddp(built(), policy, chunk_size=300, pin_memory=True)
        follow_plain_training(model, max_norm=0.1 * (policy in ("cpu", "auto")))
        manager, numel = model.chunk_manager, sum(p.numel() for p in model.parameters())
        assert len(manager.get_chunks(model.parameters())) > 2 and manager.accessed_mem == 0
        home, other = ("cuda", "cpu") if policy in ("cuda", "auto") else ("cpu", "cuda")
        # Half of the six bytes that a weight and its master take, and some padding.
        assert 3 * numel <= manager.total_mem[home] < 4 * numel and manager.total_mem[other] == 0
        assert bool(model.state_dict()) == (dist.get_rank() == 0)


def check_fractions_split_the_chunks():
    config = {2: {"chunk_size": 300, "keep_gathered": False}}
    model = GeminiDDP(built(), config, shard_param_frac=0.5, offload_optim_frac=0.3)
    follow_plain_training(model)
    chunks = model.chunk_manager.get_chunks(model.parameters())
    total = sum(chunk.chunk_mem for chunk in chunks)
    assert 0.3 < model.chunk_manager.accessed_mem / total < 0.7
    assert 0.1 < model.chunk_manager.total_mem["cpu"] / (1.5 * total) < 0.5


def check_a_parameter_reads_as_its_gradient_until_the_step():
    for keep_gathered in (False, True):
        model = zero_ddp(built(), "cpu", 300, keep_gathered, force_outputs_fp32=True)
        optimizer = ZeroOptimizer(torch.optim.SGD(model.parameters(), 0.5), model)
        manager, params = model.chunk_manager, list(model.parameters())
        reference = MixedPrecision(built(), scale=1.0)
        output, grads = model(batch(0)), reference.gradients(0)
        assert output.dtype == torch.float32
        model.backward(loss_of(output))
        for param, grad in zip(params, grads, strict=True):
            assert_close(param, grad.half())
        reference.assert_matches(model.state_dict(only_rank_0=False), rtol=0, atol=0)
        assert torch.equal(model(batch(0)), output)

        for chunk in (chunks := manager.get_chunks(params)):
            manager.access_chunk(chunk)
        assert manager.accessed_mem == sum(chunk.chunk_mem for chunk in chunks)
        if dist.get_rank() == 0:  # What is gathered can be read alone.
            assert_close(params[0].data.float(), grads[0])
        params[0].data.zero_()
        grads[0].zero_()
        for chunk in chunks:
            manager.release_chunk(chunk)
        assert (manager.total_mem["cuda"] > 0) == keep_gathered

        optimizer.step()
        reference.step(torch.optim.SGD(reference.masters, 0.5), grads)
        for param, weight in zip(params, reference.model.parameters(), strict=True):
            assert_close(param.detach(), weight.detach())


def check_overflows_are_skipped_until_the_scale_fits():
    model = zero_ddp(built())
    optimizer = ZeroOptimizer(HybridAdam(model.parameters()), model)
    start, scales = model.state_dict(only_rank_0=False)["head.bias"], []
    while torch.equal(model.state_dict(only_rank_0=False)["head.bias"], start):
        scales.append(optimizer.loss_scale)
        optimizer.backward(loss_of(model(batch(0))))
        optimizer.step()
    assert len(scales) > 10 and scales == [2.0 ** (32 - n) for n in range(len(scales))]
    assert all(state["step"] == 1 for state in optimizer.state_dict()["state"].values())
    with pytest.raises(ValueError, match="one optimizer"):
        ZeroOptimizer(HybridAdam(model.parameters()), model)
