import copy
import random
import threading
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import overbrim
from overbrim import lazy
from overbrim.forecast import machine
from overbrim.planner.rates import Rates
from overbrim.platform import gpu_rates
from tests.support.metered import on_cpu, small_gpu

WIDTH, ROWS, DEPTH = 64, 512, 6
BUDGETS = {"device_memory": "8GiB", "host_memory": "8GiB"}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x.tanh()).relu().square())


class Stack(nn.Module):
    def __init__(self, width=WIDTH, checkpointed=False):
        super().__init__()
        self.checkpointed = checkpointed
        self.first = nn.Linear(width, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(DEPTH))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x.square().mean()


def predict(model, inputs=None, ranks=None, micro_batches=1, **settings):
    inputs = torch.ones(ROWS, WIDTH) if inputs is None else inputs
    optimizer = torch.optim.AdamW(model.parameters())
    config = overbrim.Config(**BUDGETS | settings)
    return overbrim.plan(
        model, optimizer, config, example_inputs=inputs, ranks=ranks, micro_batches=micro_batches
    )


def real_peak_bytes(model):
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        model(torch.ones(ROWS, WIDTH)).backward()
    events = [e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize(
    ("checkpointed", "activations", "listed"),
    [(False, "keep", DEPTH), (False, "recompute", DEPTH), (True, "auto", 0)],
)
def test_activations_are_those_of_a_real_run(checkpointed, activations, listed):
    found = predict(Stack(checkpointed=checkpointed), activations=activations, precision="fp32")
    real = real_peak_bytes(Stack(checkpointed=checkpointed or activations == "recompute"))
    assert found.activation_bytes == pytest.approx(real, rel=0.1)
    assert found.kept_blocks + found.recomputed_blocks == listed


def test_offloading_moves_block_inputs_to_the_host():
    recomputed, offloaded = (predict(Stack(), activations=w) for w in ("recompute", "offload"))
    assert offloaded.activation_bytes < recomputed.activation_bytes
    assert offloaded.peak_host_bytes - recomputed.peak_host_bytes == DEPTH * ROWS * WIDTH * 2


def test_state_is_what_prepare_allocates():
    settings = {"precision": "bf16", "state": "host"}
    model = Stack()
    found = predict(model, **settings)
    optimizer = torch.optim.AdamW(model.parameters())
    overbrim.prepare(model, optimizer, overbrim.Config(**BUDGETS | settings))
    stats = overbrim.stats(model)
    assert found.host_state_bytes == stats.host_bytes
    assert found.host_parameters == found.parameters
    with pytest.raises(overbrim.InvalidInput, match="already prepared"):
        predict(model)


def test_eager_lazy_meta_and_compiled_models_get_one_answer():
    with overbrim.lazy_init():
        deferred = Stack()
    with torch.device("meta"):
        meta = Stack()
    expected = predict(Stack())
    assert predict(deferred) == predict(meta) == predict(torch.compile(Stack())) == expected
    assert all(map(lazy.is_lazy, deferred.parameters()))


class Restless(Stack):
    def __init__(self):
        super().__init__()
        self.norm, self.lock, self.calls = nn.BatchNorm1d(WIDTH), threading.Lock(), []

    def forward(self, x):
        self.calls.append(torch.rand(()).item() + random.random())
        return super().forward(nn.functional.dropout(self.norm(x)))


def test_the_model_its_optimizer_and_the_generators_stay_as_they_were():
    model = Restless().eval()
    optimizer = torch.optim.AdamW(model.parameters())
    weights = copy.deepcopy(model.state_dict())
    generators = torch.get_rng_state().tolist(), random.getstate()
    overbrim.plan(model, optimizer, example_inputs=torch.ones(ROWS, WIDTH))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (torch.get_rng_state().tolist(), random.getstate()) == generators
    assert not (model.calls or model.training or optimizer.state)
    assert all(param.grad is None for param in model.parameters())
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_a_matrix_bound_step_takes_its_arithmetic(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with torch.device("meta"):
        model, inputs = nn.Linear(8192, 8192, bias=False), torch.empty(65536, 8192)
    found = predict(model, inputs.bfloat16().requires_grad_(), micro_batches=3)
    products_seconds = 3 * 3 * 2 * 65536 * 8192**2 / Rates().half_flops_per_second
    assert found.step_seconds == pytest.approx(products_seconds, rel=0.05)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.MultiheadAttention(WIDTH, 4, batch_first=True)

    def forward(self, x):
        return self.layer(x, x, x, need_weights=False)[0]


def test_attention_saves_no_score_matrix_and_only_while_planning():
    short, long = (predict(Attention(), torch.ones(1, n, WIDTH)) for n in (1024, 4096))
    assert long.activation_bytes <= 4 * short.activation_bytes
    query = torch.empty(1, 1, 8, 8, device="meta", dtype=torch.bfloat16, requires_grad=True)
    assert "Flash" not in nn.functional.scaled_dot_product_attention(*[query] * 3).grad_fn.name()


class Selective(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, 1024)

    def forward(self, x, wanted=None):
        return self.layer(x[self.layer(x)[:, 0] > 0.5 if wanted is None else wanted]).tanh()


def test_values_from_the_inputs_are_exact_and_others_are_owned_up_to():
    rows = torch.ones(ROWS, WIDTH)
    few, many = (predict(Selective(), (rows, torch.arange(ROWS) < n)) for n in (ROWS // 2, ROWS))
    assert few.activation_bytes < 0.6 * many.activation_bytes
    assert "depends on its values" not in str(few)
    assert "depends on its values" in str(predict(Selective(), rows))


def test_ranks_share_the_state_and_are_labelled_as_modelled():
    one, four = (predict(Stack(256), torch.ones(8, 256), ranks=n, state="host") for n in (1, 4))
    assert four.host_state_bytes == pytest.approx(one.host_state_bytes / 4, rel=0.01)
    assert four.modelled and "modelled" in str(four)
    assert not one.modelled and "modelled" not in str(one)


def test_ignored_parameters_stay_on_the_device():
    model = Stack()
    plain, local = predict(model, state="host"), predict(model, state="host", ignore="first.weight")
    assert plain.host_parameters - local.host_parameters == WIDTH * WIDTH
    assert local.activation_bytes - plain.activation_bytes == 16 * WIDTH * WIDTH


def test_a_frozen_model_and_one_without_inputs():
    frozen = overbrim.plan(Stack(), example_inputs=torch.ones(ROWS, WIDTH))
    assert frozen.device_state_bytes == pytest.approx(2 * frozen.parameters, rel=0.01)
    assert frozen.activation_bytes < predict(Stack()).activation_bytes / 2
    unknown = overbrim.plan(Stack())
    assert unknown.step_seconds is None and "Without example_inputs" in str(unknown)


@on_cpu
@pytest.mark.parametrize("spills", [False, True])
@pytest.mark.parametrize("share", [1.5, 1.25, 1.1, 1.0])
def test_without_inputs_the_answer_is_that_of_prepare(share, spills, tmp_path):
    def answer(call):
        model = Stack()
        device_bytes = int(share * 16 * sum(param.numel() for param in model.parameters()))
        settings = {"host_memory": "128KiB", "disk_dir": tmp_path if spills else None}
        config = overbrim.Config(device_memory=device_bytes, precision="fp32", **settings)
        try:
            with small_gpu(device_bytes):
                return call(model, torch.optim.AdamW(model.parameters()), config)
        except overbrim.DoesNotFit:
            return None

    def prepared(*arguments):
        model, optimizer = overbrim.prepare(*arguments)
        file = optimizer.optimizer_step.engine.tiers._file
        return overbrim.stats(model).host_bytes, file.size_bytes if file else 0

    found = answer(overbrim.plan)
    assert (found and (found.host_state_bytes, found.disk_state_bytes)) == answer(prepared)
    assert bool(found) == (spills or share > 1)


def test_a_parameter_behind_a_closure_gets_no_gradient():
    model = Stack()
    model.first.register_forward_hook(lambda module, args, out: out + model.first.bias)
    with pytest.raises(overbrim.Unsupported, match="closure"):
        predict(model)
    assert model.first.bias.grad is None


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"ranks": 0}, overbrim.InvalidInput, "ranks=0"),
        ({"micro_batches": 1.5}, overbrim.InvalidInput, "micro_batches=1.5"),
        ({"inputs": "text"}, overbrim.InvalidInput, "example_inputs is a str"),
        ({"inputs": torch.ones(3, 3)}, overbrim.Unsupported, "cannot run on the shapes"),
        ({"device_memory": "1MiB"}, overbrim.DoesNotFit, "raise device_memory to"),
    ],
)
def test_refusals_name_their_cause(arguments, error, words):
    with pytest.raises(error, match=words):
        predict(Stack(), **arguments)


def test_the_measurements_that_need_no_gpu_run():
    host = torch.device("cpu")
    assert machine.host_update_bytes_per_second() > 0
    assert gpu_rates.matmul_flops_per_second(host, torch.float32, size=64) > 0
    assert gpu_rates.memory_bytes_per_second(host, 1 << 16) > 0
    assert gpu_rates.launch_seconds(host) > 0


@pytest.mark.gpu
def test_a_gpu_is_measured_without_drawing_from_its_generator():
    machine.measure_rates.cache_clear()
    state = torch.cuda.get_rng_state()
    found = predict(Stack())
    assert found.rates_measured and torch.cuda.get_device_name() in str(found)
    assert torch.equal(torch.cuda.get_rng_state(), state)
