"""RL and distillation losses on the logits of prepared models, against plain PyTorch."""

import copy
from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F

from overbrim.ops.lazy_logits import LazyLogits
from overbrim.ops.logits.views import Storage
from tests.support import models
from tests.support.small_sizes import fusing_small_losses
from tests.support.training import STREAMED, Loop, adamw, check, on_ranks, prepare
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device


def never_whole():
    """Only a result of at most one slice may be computed."""
    real = Storage.computed

    def computed(storage):
        assert storage.count * models.VOCAB <= storage.context.slice_numel
        return real(storage)

    return mock.patch.object(Storage, "computed", computed)


def _policy_loss(model, generator, step, rank):
    ids = models.tokens(generator, 6 + rank + step)
    logits = model(input_ids=ids).logits[:, :-1][:, -4:]
    log_probs = logits.div_(0.7).log_softmax(-1)
    chosen = log_probs.gather(-1, ids[:, -4:, None])
    return 0.1 * (log_probs.exp() * log_probs).sum(-1).mean() - chosen.mean()


def _with_lora():
    options = {"target_modules": ["q_proj"], "init_lora_weights": False}
    return peft.get_peft_model(models.llama(), peft.LoraConfig(**options))


TRAINED = {
    "streamed": (models.llama, STREAMED),
    "tied and recomputed": (models.gpt2, STREAMED | {"activations": "recompute"}),
    "lora": (_with_lora, {}),
}


def _check_training(name):
    build, options = TRAINED[name]
    case = replace(models.MODELS["llama"], build=build, loss=_policy_loss)
    with fusing_small_losses(), never_whole():
        check(case, options, Loop(steps=2, accumulate=1))


@pytest.mark.parametrize(("name", "count"), [*((name, 1) for name in TRAINED), ("streamed", 2)])
def test_training_matches_plain_pytorch(ranks, name, count):
    on_ranks(ranks, count, _check_training, name)


def _pair(seed=0, **options):
    torch.manual_seed(seed)
    plain = models.llama().to(device())
    ours = copy.deepcopy(plain)
    return plain, *prepare(ours, adamw(ours), **STREAMED | options)


def _ids():
    return models.tokens(torch.Generator().manual_seed(0), 11)


def _gradients(model):
    return torch.cat([param.grad.flatten().float() for param in model.parameters()])


def _trl_loss(model, ids):
    utils = pytest.importorskip("trl.trainer.utils")
    logits = model(input_ids=ids).logits[:, :-1]
    with mock.patch.object(utils, "is_triton_available", lambda: False):
        chosen = utils.selective_log_softmax(logits, ids[:, 1:], temperature=0.7)
        entropy = utils.entropy_from_logits(logits, chunk_size=8)
    (chosen.float().mean() + entropy.float().mean()).backward()
    return chosen, entropy, _gradients(model)


def test_trls_functions_give_their_stock_results():
    plain, ours, _ = _pair()
    with fusing_small_losses(), never_whole():
        torch.testing.assert_close(_trl_loss(ours, _ids()), _trl_loss(plain, _ids()))


def test_in_bf16_they_are_as_near_to_fp32_as_autocast_is():
    plain, ours, _ = _pair(precision="bf16")
    twin = copy.deepcopy(plain)
    twin.forward = torch.autocast(device().type, torch.bfloat16)(twin.forward)
    with fusing_small_losses(), never_whole():
        results = [_trl_loss(model, _ids()) for model in (plain, ours, twin)]
    for exact, found, stock in zip(*results, strict=True):
        assert found.dtype == stock.dtype
        assert (found - exact).norm() < 1.5 * (stock - exact).norm()


def test_a_teachers_logits_stay_lazy_and_outlast_its_step():
    (plain, ours, _), (plain_teacher, teacher, optimizer) = _pair(), _pair(seed=1)
    with fusing_small_losses(), never_whole():
        with torch.no_grad():
            targets = [model(input_ids=_ids()).logits for model in (plain_teacher, teacher)]
        teacher(input_ids=_ids(), labels=_ids()).loss.backward()
        optimizer.step()
        results = []
        for model, target in zip((plain, ours), targets, strict=True):
            pair = (each.log_softmax(-1) for each in (model(input_ids=_ids()).logits, target))
            loss = F.kl_div(*pair, reduction="batchmean", log_target=True)
            loss.backward()
            results.append((loss, _gradients(model)))
    assert isinstance(targets[1], LazyLogits)
    torch.testing.assert_close(*results)


def test_a_decoding_step_gives_ordinary_logits():
    _, ours, _ = _pair()
    with fusing_small_losses(), torch.no_grad():
        assert type(ours(input_ids=_ids().view(-1, 1)).logits) is torch.Tensor
