"""Overbrim's Accelerator against the stock one."""

import copy
import os
from contextlib import nullcontext

import accelerate
import pytest
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import GradScalerKwargs, ProjectConfiguration
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import overbrim
from overbrim.integrations.accelerate import Accelerator
from overbrim.integrations.accelerate.models import is_managed
from tests.integrations.test_trainer import assert_same, barrier, launched
from tests.support.metered import on_cpu, small_gpu
from tests.support.training import STREAMED, on_ranks, place, working_dtypes

CONFIG = overbrim.Config(**STREAMED, chunk_size=256, timeout=60)
ONE_AND_TWO = [pytest.param(1, marks=pytest.mark.any_device), 2]
DATA = torch.randn(16, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def accelerator_for(ours, **options):
    AcceleratorState._reset_state(reset_partial_state=True)  # Other tests share this process.
    own = {"overbrim_config": CONFIG} if ours else {}
    kind = Accelerator if ours else accelerate.Accelerator
    return kind(cpu=not torch.cuda.is_available(), **own | options)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6))


def adamw(*models):
    return torch.optim.AdamW(nn.ModuleList(models).parameters(), lr=1e-2, eps=1e-4)


def state(accelerator, *models):
    return [{k: v.cpu().clone() for k, v in accelerator.get_state_dict(m).items()} for m in models]


def epoch(accelerator, models, optimizers, loss_of=None):
    for batch in accelerator.prepare(DataLoader(DATA, batch_size=2)):
        with accelerator.accumulate(*models):
            output = nn.Sequential(*models)(batch).float()
            accelerator.backward(loss_of(output, batch) if loss_of else output.square().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(nn.ModuleList(models).parameters(), 0.1)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def optimizer_later(accelerator):
    model = accelerator.prepare(network())
    return [model], [accelerator.prepare(adamw(model))], None


def optimizer_never(accelerator):
    model = accelerator.prepare(network())
    return [model], [adamw(model)], None


def one_optimizer_for_two(accelerator):
    *models, optimizer = accelerator.prepare(a := network(), b := network(1), adamw(a, b))
    return models, [optimizer], None


def two_calls(accelerator):
    pairs = [accelerator.prepare(model, adamw(model)) for model in (network(), network(1))]
    return *zip(*pairs, strict=True), None


def parameter_outside(accelerator):
    model, scale = network(), nn.Parameter(torch.ones(6, device=accelerator.device))
    optimizer = torch.optim.AdamW([*model.parameters(), scale], lr=1e-2, eps=1e-4)
    model, optimizer = accelerator.prepare(model, optimizer)
    return [model], [optimizer], lambda output, _: (output * scale).square().mean()


def teacher_with_gradients_through_it(accelerator):
    teacher = accelerator.prepare_model(network(1), evaluation_mode=True)
    copied = copy.deepcopy(teacher)
    model, optimizer = accelerator.prepare(model := network(), adamw(model))

    def loss(output, batch):
        value = (teacher(output) - copied(batch)).square().mean()
        assert is_managed(teacher) == is_managed(copied) == isinstance(accelerator, Accelerator)
        return value

    return [model], [optimizer], loss


def _arrangements():
    for arrange in (
        *(optimizer_later, optimizer_never, one_optimizer_for_two, two_calls),
        *(parameter_outside, teacher_with_gradients_through_it),
    ):
        ends = {}
        for ours in (False, True):
            steps = 1 if arrange is optimizer_never else 2
            accelerator = accelerator_for(ours, gradient_accumulation_steps=steps)
            models, optimizers, loss_of = arrange(accelerator)
            epoch(accelerator, models, optimizers, loss_of)
            assert all(is_managed(model) == ours for model in models)
            ends[ours] = state(accelerator, *models)
        torch.testing.assert_close(ends[True], ends[False], rtol=0, atol=1e-5, msg=arrange.__name__)


@pytest.mark.parametrize("count", ONE_AND_TWO)
def test_every_order_of_preparing_matches_stock(ranks, count):
    on_ranks(ranks, count, launched, _arrangements)


def _resume(folder, frozen):
    def build(ours, name):
        project = ProjectConfiguration(str(folder / name), automatic_checkpoint_naming=True)
        accelerator, a, b = accelerator_for(ours, project_config=project), network(), network(1)
        for param in [*a.parameters(), *b.parameters()][: 7 * frozen]:
            param.requires_grad_(False)
        model = nn.Sequential(a, b)
        return accelerator, *accelerator.prepare(model, adamw(model))

    ends = {}
    for ours in (False, True):
        accelerator, model, optimizer = build(ours, str(ours))
        epoch(accelerator, [model], [optimizer])
        accelerator.save_state()
        epoch(accelerator, [model], [optimizer])
        ends[ours] = state(accelerator, model)
    barrier()
    saved = {ours: folder / f"{ours}/checkpoints/checkpoint_0" for ours in ends}
    assert_same(*(load_file(path / "model.safetensors") for path in saved.values()))
    assert {*os.listdir(saved[True])} - {*os.listdir(saved[False])} == ({"overbrim"}, set())[frozen]
    for ours, source in [(True, "True"), (True, "False"), *[(False, "True")] * frozen]:
        accelerator, model, optimizer = build(ours, source)
        accelerator.load_state()
        epoch(accelerator, [model], [optimizer])
        assert_same(state(accelerator, model), ends[False])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("count", ONE_AND_TWO)
def test_save_state_and_load_state(ranks, tmp_path, count, frozen):
    on_ranks(ranks, count, launched, _resume, tmp_path, frozen)


def test_a_state_saved_as_a_pickle_is_not_shadowed_by_older_safetensors(tmp_path):
    for seed, safe in enumerate([True, False]):
        accelerator = accelerator_for(True)
        accelerator.prepare(network(seed))
        accelerator.save_state(tmp_path, safe_serialization=safe)
    for ours in (False, True):
        accelerator = accelerator_for(ours)
        model = accelerator.prepare(network(2))
        accelerator.load_state(tmp_path)
        assert_same(state(accelerator, model), [dict(network(1).state_dict())])


def _hooks_on_the_first_rank(folder):
    """As diffusers' scripts have them. In bf16, so that only the masters give the same end."""

    def build():
        accelerator = accelerator_for(True, mixed_precision="bf16")

        def save(models, weights, home):
            if accelerator.is_main_process:
                torch.save(models[0].state_dict(), f"{home}/own.pt")
                weights.pop()

        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(
            lambda models, home: models.pop().load_state_dict(torch.load(f"{home}/own.pt"))
        )
        return accelerator, *accelerator.prepare(model := network(), adamw(model))

    accelerator, model, optimizer = build()
    epoch(accelerator, [model], [optimizer])
    accelerator.save_state(folder)
    overbrim.export(folder / "exported", model)
    masters = load_file(folder / "exported/model.safetensors")
    torch.testing.assert_close(dict(torch.load(folder / "own.pt")), masters, rtol=0, atol=0)
    assert not (folder / "model.safetensors").exists()
    epoch(accelerator, [model], [optimizer])
    end = state(accelerator, model)

    accelerator, model, optimizer = build()
    accelerator.load_state(folder)
    epoch(accelerator, [model], [optimizer])
    torch.testing.assert_close(state(accelerator, model), end, rtol=0, atol=0)
    if place()[0] == 1:  # An edit shows at once on its own rank.
        model[0].bias.data[3] = 5
        end[0]["0.bias"][3] = 5
        torch.testing.assert_close(state(accelerator, model), end, rtol=0, atol=0)
    barrier()


@pytest.mark.parametrize("count", ONE_AND_TWO)
def test_one_rank_may_save_alone(ranks, tmp_path, count):
    on_ranks(ranks, count, launched, _hooks_on_the_first_rank, tmp_path)


@pytest.mark.any_device
def test_fp16_scales_skips_and_resumes(tmp_path):
    def build(scale):
        handlers = [GradScalerKwargs(init_scale=scale)]
        accelerator = accelerator_for(True, mixed_precision="fp16", kwargs_handlers=handlers)
        optimizer = torch.optim.SGD((model := network()).parameters(), lr=1.0)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)
        return accelerator, *accelerator.prepare(model, optimizer, schedule)

    exact = accelerator_for(False)
    stock, optimizer = exact.prepare(stock := network(), torch.optim.SGD(stock.parameters(), 1.0))
    epoch(exact, [stock], [optimizer])
    expected = state(exact, stock)
    accelerator, model, optimizer, schedule = build(1024.0)
    epoch(accelerator, [model], [optimizer])
    assert working_dtypes(model)["0.weight"] == torch.float16
    assert not accelerator.optimizer_step_was_skipped
    torch.testing.assert_close(state(accelerator, model), expected, rtol=0, atol=1e-3)

    with pytest.warns(RuntimeWarning, match="skips this step"):
        epoch(accelerator, [model], [optimizer], lambda output, _: output.sum() * 1e9)
    schedule.step()
    assert accelerator.optimizer_step_was_skipped and schedule.scheduler.last_epoch == 0
    accelerator.save_state(tmp_path)
    accelerator, _, optimizer, _ = build(2.0)
    accelerator.load_state(tmp_path)
    assert optimizer.optimizer.engine.loss_scale_state()["value"] == 1024 / 2**8


def test_a_model_from_prepare_is_saved_or_refused(tmp_path):
    def build(ours):
        accelerator = accelerator_for(ours)
        model, optimizer = overbrim.prepare(model := network(), adamw(model), CONFIG)
        return accelerator, model, accelerator.prepare_optimizer(optimizer, False)

    accelerator, model, _ = build(False)
    with pytest.raises(overbrim.Unsupported, match="leave its weights out"):
        accelerator.save_state(tmp_path)
    accelerator, model, optimizer = build(True)
    accelerator.save_state(tmp_path)
    epoch(accelerator, [model], [optimizer])
    accelerator.load_state(tmp_path)
    assert_same(model.state_dict(), network().state_dict())


def test_bad_input_is_explained(tmp_path):
    for options, words in [
        ({"megatron_lm_plugin": object()}, "megatron_lm_plugin"),
        ({"mixed_precision": "fp8"}, "--fp8"),
    ]:
        with pytest.raises(overbrim.Unsupported, match=words):
            accelerator_for(True, **options)
    with pytest.raises(overbrim.InvalidInput, match="contradicts"):
        accelerator_for(
            True, mixed_precision="bf16", overbrim_config=overbrim.Config(precision="fp32")
        )

    accelerator = accelerator_for(True)
    (model := accelerator.prepare(network()))(DATA)
    with pytest.raises(overbrim.Unsupported, match="prepared frozen"):
        accelerator.prepare(adamw(model))
    with pytest.raises(overbrim.CheckpointError, match=r"no model\.safetensors"):
        accelerator.load_state(tmp_path)
    accelerator.save_state(tmp_path)
    (accelerator := accelerator_for(True)).prepare(nn.Sequential(nn.Linear(6, 3)))
    with pytest.raises(overbrim.CheckpointError, match=r"of shape \[10"):
        accelerator.load_state(tmp_path)


@on_cpu
def test_a_teacher_shares_a_gpu_that_the_trained_model_would_fill():
    def wide(seed):
        torch.manual_seed(seed)
        return nn.Sequential(*(nn.Linear(64, 64) for _ in range(16)))

    def train(accelerator, counting):
        teacher, model, optimizer = accelerator.prepare(wide(1), model := wide(0), adamw(model))
        for _ in range(3):
            with counting:
                batch = torch.ones(32, 64)
                accelerator.backward((model(batch) - teacher(batch).detach()).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        return state(accelerator, model)

    expected, capacity = train(accelerator_for(False), nullcontext()), 4 * 16 * 64 * 65 * 4
    config = overbrim.Config(device_memory=capacity, chunk_size="17KiB")
    with small_gpu(capacity) as allocator:
        assert_same(train(accelerator_for(True, overbrim_config=config), allocator), expected)
    assert allocator.failures == 0


def test_a_frozen_model_keeps_its_dtype_so_that_an_average_moves():
    accelerator = accelerator_for(True, mixed_precision="bf16")
    average, model, _ = accelerator.prepare(network(), model := network(), adamw(model))
    model(DATA)
    average[0].weight.data.mul_(0.9999)
    assert torch.equal(average[0].weight.cpu(), network()[0].weight * 0.9999)
