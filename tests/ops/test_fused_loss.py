import copy
import subprocess
import sys

import pytest
import torch
import transformers as hf

import overbrim
from overbrim.ops.lazy_logits import LazyLogits
from overbrim.ops.logits.views import Storage
from tests.support import models
from tests.support.small_sizes import counting_fused_losses, fusing_small_losses
from tests.support.training import STREAMED, adamw, prepare
from tests.support.training_cases import device


@pytest.fixture(autouse=True)
def small_losses_fuse():
    with fusing_small_losses():
        yield


def soft_capping():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    config = hf.Gemma2Config(**sizes, vocab_size=models.VOCAB, final_logit_softcapping=0.2)
    return hf.Gemma2ForCausalLM(config)


def _pair(build=models.llama, **options):
    torch.manual_seed(0)
    plain = build().to(device())
    ours = copy.deepcopy(plain)
    ids = models.tokens(torch.Generator().manual_seed(0), 11)
    return plain, *prepare(ours, adamw(ours), **STREAMED | options), ids


def _with_retained_gradient(output):
    output.logits.retain_grad()
    output.loss.backward()
    return output.logits.grad


def _twice(output):
    output.loss.backward(retain_graph=True)
    (output.loss * 3).backward()


def _edited(output):
    output.logits.mul_(2)
    (output.loss + output.logits.mean()).backward()


def _retained_after_an_edit(output):
    output.logits.retain_grad()
    output.logits.detach().mul_(2)
    output.loss.backward()
    return output.logits.grad


USES = {
    "scaled": lambda out: (out.loss * 0.3).backward(),
    "side loss": lambda out: (out.loss + out.logits.logsumexp(-1).square().mean()).backward(),
    "logits alone": lambda out: out.logits.float()[:, -1].sum().backward(),
    "retained": _with_retained_gradient,
    "retained after an edit": _retained_after_an_edit,
    "twice": _twice,
    "edited": _edited,
    "detached": lambda out: (out.loss.backward(), out.logits.detach().cpu().numpy())[1],
    "edited by an alias": lambda out: (
        out.loss.backward(),
        out.logits.detach().mul_(2),
        out.logits + 0,
    )[2],
    "as a list": lambda out: (out.loss.backward(), out.logits.tolist())[1],
}


@pytest.mark.any_device
@pytest.mark.parametrize("build", [models.llama, models.gpt2, soft_capping])
@pytest.mark.parametrize("use", USES)
def test_any_use_of_the_output_is_plain_pytorchs(use, build):
    plain, ours, _, ids = _pair(build)
    labels, results = ids.masked_fill(ids % 3 == 0, -100), []
    with counting_fused_losses() as fused:
        for model in plain, ours:
            output = model(input_ids=ids, labels=labels)
            results.append((USES[use](output), [p.grad.clone() for p in model.parameters()]))
    assert fused.call_count == 1
    torch.testing.assert_close(*results)


class _Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: logits * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


@pytest.mark.any_device
@pytest.mark.parametrize(
    "change",
    [_Reversed.apply, lambda x: x.div_(2), lambda x: x.detach() + x.logsumexp(-1).mean() * 2],
)
def test_the_fused_loss_bypasses_nothing_that_the_model_does(change):
    plain, ours, _, ids = _pair()
    results = []
    for model in plain, ours:
        model.lm_head.register_forward_hook(lambda layer, args, logits: change(logits))
        model(input_ids=ids, labels=ids).loss.backward()
        results.append([p.grad.clone() for p in model.parameters()])
    torch.testing.assert_close(*results)


@pytest.mark.any_device
def test_logits_are_that_forwards_after_the_step_and_a_cast_computes_nothing():
    plain, ours, optimizer, ids = _pair()
    output = ours(input_ids=ids, labels=ids)
    wide = output.logits.double()
    output.loss.backward()
    optimizer.step()
    assert isinstance(wide, LazyLogits) and wide.values_ is output.logits.values_ is None
    torch.testing.assert_close(wide.float(), plain(input_ids=ids).logits)


@pytest.mark.any_device
@pytest.mark.parametrize(
    "given", [{"num_items_in_batch": 7}, {"labels": torch.full((2, 11), -100)}]
)
def test_counts_are_the_stock_ones(given):
    plain, ours, _, ids = _pair()
    results = []
    for model in plain, ours:
        loss = model(input_ids=ids, **{"labels": ids} | given).loss
        loss.backward()
        results.append((loss, [p.grad.clone() for p in model.parameters()]))
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.any_device
def test_bf16_is_as_near_to_fp32_as_the_stock_loss():
    plain, ours, _, ids = _pair(precision="bf16")
    stock = copy.deepcopy(plain).bfloat16()
    for model in plain, ours, stock:
        (model(input_ids=ids, labels=ids).loss / 3).backward()
    exact = plain.lm_head.weight.grad
    errors = [(m.lm_head.weight.grad.float() - exact).norm() for m in (ours, stock)]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.any_device
@pytest.mark.parametrize("activations", ["auto", "offload"])
def test_the_trainer_never_computes_the_logits(tmp_path, monkeypatch, activations):
    from overbrim.integrations.transformers import Trainer

    monkeypatch.setattr(Storage, "computed", lambda self: pytest.fail("computed"))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(models.VOCAB, (8, 9))]
    on_cpu = not torch.cuda.is_available()
    arguments = hf.TrainingArguments(tmp_path, max_steps=2, bf16=True, use_cpu=on_cpu)
    with counting_fused_losses() as fused:
        config = overbrim.Config(activations=activations)
        Trainer(models.llama(), arguments, train_dataset=rows, overbrim_config=config).train()
    assert fused.call_count == 2


_MEASURE = """
import resource, torch, transformers as hf, overbrim
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=1 << 16, **sizes))
overbrim.prepare(model, torch.optim.AdamW(model.parameters()))
ids = torch.randint(1 << 16, (64, 129))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
model(input_ids=ids, labels=ids).loss.backward()
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) << 10)
"""


def test_a_loss_over_two_gib_of_logits_takes_under_one(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert int(subprocess.check_output([sys.executable, "-c", _MEASURE])) < 1 << 30
