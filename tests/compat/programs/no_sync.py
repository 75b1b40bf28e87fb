"""Under ``no_sync`` a gradient is the rank's own, as under DistributedDataParallel."""

import pytest
import torch
import torch.distributed as dist
from colossalai.booster import Booster
from colossalai.booster.plugin import (
    GeminiPlugin,
    HybridParallelPlugin,
    LowLevelZeroPlugin,
    TorchDDPPlugin,
)
from torch import nn
from torch.testing import assert_close

from overbrim import Unsupported
from tests.compat.programs.common import Net, batch, from_all, loss_of


def pair(plugin, build=Net):
    """Return the booster, its model and optimizer, and a plain model with the same weights."""
    torch.manual_seed(0)
    booster, model = Booster(plugin=plugin), build()
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), 0.1))
    torch.manual_seed(0)
    return booster, model, optimizer, build().to(batch(0).device)


def grads(model):
    return [param.grad.clone() for param in model.parameters()]


def average(plain):
    for param in plain.parameters():
        param.grad = torch.stack(from_all(param.grad)).mean(0)


def check_one_rank_reads_and_edits_its_own_gradients():
    def edit(model):
        if dist.get_rank() == 0:
            first, second, *_ = model.parameters()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            first.grad.add_(0.5)
            second.grad.zero_()
            return norm

    for plugin in (
        TorchDDPPlugin(),
        LowLevelZeroPlugin(precision="fp32", cpu_offload=True),
        HybridParallelPlugin(1, 1, "fp32"),
    ):
        booster, model, optimizer, plain = pair(plugin)
        plain_optimizer = torch.optim.SGD(plain.parameters(), 0.1)
        for step in range(3):
            for micro_batch in (3 * step, 3 * step + 1):
                with booster.no_sync(model, optimizer):
                    booster.backward(loss_of(model(batch(micro_batch))), optimizer)
                loss_of(plain(batch(micro_batch))).backward()
                assert_close(grads(model), grads(plain))
                assert_close(edit(model), edit(plain))
            if step != 1:  # That step follows no backward outside no_sync.
                booster.backward(loss_of(model(batch(3 * step + 2))), optimizer)
                loss_of(plain(batch(3 * step + 2))).backward()
            average(plain)
            if step != 1:
                assert_close(grads(model), grads(plain))
            norm = nn.utils.get_total_norm(grads(plain))
            for each in (optimizer, plain_optimizer):
                each.step()
                each.zero_grad(set_to_none=step == 0)
            assert optimizer.get_grad_norm() == pytest.approx(norm.item(), rel=1e-5)
        assert_close(model.state_dict(), plain.state_dict(), check_device=False)


def check_own_gradients_in_half_precision():
    """The values are exact in both formats. Only rank 0 reads, so the ranks send at other times."""
    rank = dist.get_rank()
    for precision in ("fp16", "bf16"):
        plugin = LowLevelZeroPlugin(precision=precision, initial_scale=32)
        booster, model, optimizer, _ = pair(plugin, lambda: nn.Linear(1, 1, bias=False))
        inputs, weight = torch.full((1, 1), rank + 1.0).to(batch(0)), model.module.weight
        for count in range(1, 13):
            with booster.no_sync(model, optimizer):
                booster.backward(model(inputs).sum(), optimizer)
            assert rank or weight.grad.item() == weight.grad.norm().item() == count
        booster.backward(model(inputs).sum(), optimizer)
        assert weight.grad.item() == 13 * 1.5


def check_a_parameter_that_one_rank_uses():
    booster, model, optimizer, _ = pair(
        TorchDDPPlugin(), lambda: nn.ModuleList(nn.Linear(1, 1) for _ in range(2))
    )
    rank, inputs = dist.get_rank(), torch.ones(1).to(batch(0))
    with booster.no_sync(model):
        booster.backward(model.module[rank](inputs).sum(), optimizer)
    assert [layer.bias.grad.item() for layer in model.module] == [1 - rank, rank]
    model.module[1].bias.grad.add_(2)
    booster.backward(model.module[rank](inputs).sum(), optimizer)
    assert [layer.bias.grad.item() for layer in model.module] == [1, 3]


def check_a_sum_that_was_partly_averaged_is_never_shown_as_the_ranks_own():
    booster, model, optimizer, plain = pair(TorchDDPPlugin())
    booster.backward(loss_of(model(batch(0))), optimizer)
    with booster.no_sync(model):
        booster.backward(loss_of(model(batch(1))), optimizer)
    with pytest.raises(Unsupported, match="averaged with the other ranks' already"):
        grads(model)
    booster.backward(loss_of(model(batch(2))), optimizer)
    sum(loss_of(plain(batch(step))) for step in range(3)).backward()
    average(plain)
    assert_close(grads(model), grads(plain))


def check_gemini_shows_the_mean():
    plugin = GeminiPlugin(precision="bf16")
    booster, model, optimizer, _ = pair(plugin, lambda: nn.Linear(1, 1, bias=False))
    with booster.no_sync(model):
        inputs = torch.full((1, 1), dist.get_rank() + 1.0).to(batch(0))
        booster.backward(model(inputs).sum(), optimizer)
    assert model.module.weight.grad.item() == 1.5
