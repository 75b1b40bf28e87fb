"""A stock ``GradScaler`` loop gives the result of fp32 weights under autocast, skips included."""

import inspect
import math
from dataclasses import dataclass, field

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.amp import GradScaler

import overbrim
from tests.support.models import llama, tokens
from tests.support.optimizers import GloballyScaled
from tests.support.training import (
    ALL_ON_DISK,
    STREAMED,
    adamw,
    no_whole_copies,
    on_ranks,
    place,
    prepare,
)
from tests.support.training_cases import device
from tests.support.twins import batch, layers, sgd

pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("error:The gradient of")]
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
# It starts too high for fp16, and soon grows too high again.
RESTLESS = {"init_scale": 2.0**18, "growth_interval": 2}
OTHER_VALUES = {
    "init_scale": 1000.0,
    "growth_factor": 7.0,
    "backoff_factor": 0.3,
    "growth_interval": 1,
    "enabled": False,
}


def regression(model, seed):
    return (model(batch(seed)).float() - 1).square().mean()


@dataclass
class Loop:
    """The usual loop. Without ``options`` it is plain PyTorch, with the ranks averaged."""

    precision: str = "fp16"
    scaler: dict = field(default_factory=lambda: RESTLESS)
    build: object = layers
    optimizer: object = sgd
    loss: object = regression
    accumulate: int = 1
    clip: bool = True
    set_to_none: bool = True

    def start(self, options):
        torch.manual_seed(0)
        model = self.build().to(device())
        made = self.optimizer(model)
        if options is not None:
            prepare(model, made, **{"precision": self.precision, "chunk_size": 200} | options)
        optimizers = made if isinstance(made, list) else [made]
        return model, optimizers, GradScaler(device().type, **self.scaler)

    def train(self, model, optimizers, scaler, steps=range(6), *, plain=False):
        """Return the scale after each step, the steps that each optimizer took, and the norms."""
        rank, count = place()
        scales, taken, norms = [], [], []
        for number, optimizer in enumerate(optimizers):
            optimizer.register_step_post_hook(lambda *_, n=number: taken.append((len(scales), n)))
        for step in steps:
            for micro_batch in range(self.accumulate):
                for player in range(count) if plain else [rank]:
                    half = self.precision != "fp32"
                    with torch.autocast(
                        device().type, DTYPES[self.precision] if half else None, half
                    ):
                        loss = self.loss(model, 100 * step + 10 * micro_batch + player)
                    scaler.scale(loss).backward()
            for param in model.parameters() if plain else ():
                if param.grad is not None:
                    param.grad /= count
            if self.clip:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
                norms.append(norm if math.isfinite(norm) else math.inf)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
            model.zero_grad(self.set_to_none)
        return scales, taken, norms

    def check(self, options, tolerance=1e-5):
        ours, plain = self.start(options), self.start(None)
        *decisions, norms = self.train(*ours)
        *wanted, plain_norms = self.train(*plain, plain=True)
        assert decisions == wanted and decisions[1]
        close = {"rtol": tolerance, "atol": tolerance, "check_device": False}
        torch.testing.assert_close(norms, plain_norms, **close)
        torch.testing.assert_close(ours[0].state_dict(), plain[0].state_dict(), **close)
        return decisions


@pytest.mark.parametrize(
    "name", [n for n in inspect.signature(GradScaler).parameters if n != "device"]
)
def test_each_setting_keeps_its_meaning(name):
    changed = Loop(scaler=RESTLESS | {name: OTHER_VALUES[name]}).check({})
    assert changed != Loop().check({})


def two_optimizers(model):
    return [sgd(model[0]), adamw(model[2])]


def generic(model):
    return GloballyScaled(model.parameters())


def with_lora():
    return get_peft_model(layers(), LoraConfig(r=2, target_modules=["0", "2"]))


def check_loops():
    for loop, options in [
        (Loop(accumulate=2), {}),
        (Loop(clip=False, set_to_none=False), STREAMED),
        (Loop(accumulate=3, optimizer=adamw), {"state": "host"}),
        (Loop(), ALL_ON_DISK),
        (Loop(optimizer=two_optimizers, clip=False), STREAMED),
        (Loop(optimizer=generic), STREAMED),
        (Loop(build=with_lora, scaler=RESTLESS | {"init_scale": 2.0**19}), STREAMED),
    ]:
        scales, _ = loop.check(options)
        assert min(scales) < loop.scaler["init_scale"]


@pytest.mark.parametrize("count", [1, 2])
def test_the_loop_skips_and_steps_as_plain_pytorch(ranks, count):
    on_ranks(ranks, count, check_loops)


def check_large_sums():
    def near_the_limit(model, seed):
        return model(torch.ones(1, device=device())).float().sum()

    settings = {
        "build": lambda: nn.Linear(1, 1),
        "loss": near_the_limit,
        "accumulate": 3 - place()[1],
    }
    scales, taken = Loop(scaler={"init_scale": 2.0**15}, **settings).check({})
    assert scales[-1] == 2.0**15 and len(taken) == len(scales)


@pytest.mark.parametrize("count", [1, 2])
def test_a_sum_past_the_range_of_fp16_skips_no_step(ranks, count):
    on_ranks(ranks, count, check_large_sums)


def test_a_fused_optimizer_is_unscaled_once():
    def fused(model):
        return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4, fused=True)

    for clip in (False, True):
        Loop(optimizer=fused, clip=clip, scaler={"init_scale": 64.0}).check(STREAMED)


def poisoned(model, seed):
    """In the third step, only the first layer's gradient is infinite, and only on rank 0."""
    hidden = model[:2](batch(seed))
    if seed == 200:
        return model[2](hidden.detach()).float().mean() + hidden.float().sum() * math.inf
    return (model[2](hidden).float() - 1).square().mean()


def check_one_optimizer_overflows(precision, init_scale):
    settings = {"scaler": {"init_scale": init_scale}, "loss": poisoned, "clip": False}
    loop = Loop(precision, optimizer=two_optimizers, **settings)
    scales, taken = loop.check(STREAMED | {"gradients": "fp32"})
    assert (2, 1) in taken and (2, 0) not in taken and scales[-1] == init_scale / 2


@pytest.mark.parametrize("count", [1, 2])
# Outside fp16 a scale keeps growing, until the gradients' squares overflow though they do not.
@pytest.mark.parametrize(("precision", "scale"), [("fp16", 8.0), ("bf16", 2.0**90), ("fp32", 8.0)])
def test_only_the_optimizer_that_overflowed_skips(ranks, count, precision, scale):
    on_ranks(ranks, count, check_one_optimizer_overflows, precision, scale)


def language(model, seed):
    ids = tokens(torch.Generator().manual_seed(seed)).to(device())
    return model(ids, labels=ids).loss


def test_a_language_model_with_recomputed_blocks():
    loop = Loop(build=llama, loss=language, scaler={"init_scale": 64.0, "growth_interval": 3})
    # Its embeddings and norms work in fp16 here, and in fp32 under autocast.
    loop.check(STREAMED | {"activations": "recompute", "chunk_size": None}, tolerance=4 * 2**-10)


def check_resume(folder):
    loop = Loop(optimizer=adamw)
    first, second = loop.start(STREAMED), loop.start({})
    loop.train(*first, range(3))
    overbrim.save(folder, *first[:2], extra=first[2].state_dict())
    second[2].load_state_dict(overbrim.load(folder, *second[:2]))
    assert loop.train(*second, range(3, 8))[0] == loop.train(*first, range(3, 8))[0]
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict())


@pytest.mark.parametrize("count", [1, 2])
def test_a_run_resumes(ranks, count, tmp_path):
    on_ranks(ranks, count, check_resume, tmp_path / "checkpoint")


def check_no_gathering():
    loop = Loop()
    started = loop.start(STREAMED)
    with no_whole_copies():
        assert loop.train(*started)[1]


@pytest.mark.parametrize("count", [1, 2])
def test_unscaling_gathers_no_gradient(ranks, count):
    on_ranks(ranks, count, check_no_gathering)


def check_rank_local_overflow():
    loop = Loop(scaler={"init_scale": 8.0})
    model, (optimizer,), scaler = loop.start({"ignore": ["2.weight", "2.bias"]})
    before = model[0].weight.detach().clone()
    scaler.scale(regression(model, 0)).backward()
    model[2].bias.grad[0] = math.inf if place()[0] else 1
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4 and torch.equal(model[0].weight, before)

    loop.optimizer = two_optimizers
    model, optimizers, scaler = loop.start({"ignore": ["2.weight", "2.bias"]})
    scaler.scale(regression(model, 0)).backward()
    with pytest.raises(overbrim.Unsupported, match=r"2\.weight is rank-local"):
        scaler.step(optimizers[1])


def test_one_ranks_own_overflow_skips_the_step_on_all(ranks):
    ranks(2).run(check_rank_local_overflow)


def test_gradients_read_as_scaled_until_they_are_unscaled():
    found = []
    for options in (STREAMED, None):
        model, (optimizer,), scaler = Loop(scaler={"init_scale": 64.0}).start(options)
        with torch.autocast(device().type, torch.float16):
            loss = regression(model, 0)
        scaler.scale(loss).backward()
        scaled = [param.grad.clone() for param in model.parameters()]
        model[0].bias.grad = model[0].bias.grad * 2
        model[2].bias.grad.data = model[2].bias.grad * 3
        scaler.unscale_(optimizer)
        unscaled = [param.grad.clone() for param in model.parameters()]
        optimizer.step()
        found.append([scaled, unscaled, model.state_dict()])
    torch.testing.assert_close(*found, check_device=False)


def test_scaling_twice_is_refused():
    model, (optimizer,), scaler = Loop().start({})
    optimizer.backward(scaler.scale(regression(model, 0)))
    with pytest.raises(overbrim.Unsupported, match="scaled twice"):
        scaler.step(optimizer)


def test_an_unscaled_micro_batch_is_refused():
    model, (optimizer,), _ = Loop().start({})
    regression(model, 0).backward()
    optimizer.backward(regression(model, 1))
    with pytest.raises(overbrim.Unsupported, match="must be scaled"):
        optimizer.step()
