"""Outside forward and backward, a parameter is what the program made, and reads as its master."""

import copy
import ctypes
import gc
import io
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import overbrim
from overbrim.engine.preparation.api import engine_of
from tests.support.architectures import small_model
from tests.support.training import ALL_ON_DISK, PLANS, STREAMED, adamw, on_ranks, place, prepare
from tests.support.training_cases import device
from tests.support.twins import WIDTH, assert_alike, autocast, batch, layers, sgd, train

pytestmark = pytest.mark.any_device
TWO_PLANS = [PLANS["device-resident"], STREAMED]


def dtypes(model, optimizer):
    with autocast():
        model(batch()).float().sum().backward()
    weight = model[0].weight
    assert type(copy.deepcopy(weight)) is nn.Parameter
    assert type(weight.detach().clone()) is torch.Tensor
    return weight.detach(), weight.grad.clone(), torch.zeros_like(weight), weight.new_ones(2)


def shadow_ema(model, optimizer):
    shadows = [param.detach().clone() for param in model.parameters()]
    for _ in range(5):
        train(model, optimizer)
        for shadow, param in zip(shadows, model.parameters(), strict=True):
            shadow.lerp_(param.detach(), 0.001)
    return shadows


def averaged_model(model, optimizer):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    for _ in range(3):
        train(model, optimizer)
        average.update_parameters(model)
    return average.state_dict(), average(batch()).detach()


def manual_decay(model, optimizer):
    for _ in range(5):
        train(model, optimizer)
        for param in model.parameters():
            param.data.mul_(1 - 1e-4)


def perturb_and_restore(model, optimizer):
    params = list(model.parameters())
    with torch.no_grad():
        torch._foreach_add_(params, 1e-3)
    with autocast():
        model(batch()).float().square().mean().backward()
    with torch.no_grad():
        torch._foreach_sub_(params, 1e-3)
    optimizer.step()


def swap_data(model, optimizer):
    train(model, optimizer)
    kept = [param.data for param in model.parameters()]
    for param in model.parameters():
        param.data = param.data * 0.5
    with autocast(), torch.no_grad():
        output = model(batch())
    for param, values in zip(model.parameters(), kept, strict=True):
        param.data = values
    train(model, optimizer)
    return output, kept


def edit_before_backward(model, optimizer):
    with autocast():
        loss = model(batch()).float().square().mean()
    model[2].weight.data.mul_(2)
    with autocast():  # The first graph keeps the weights that it was built on.
        (loss + model(batch(1)).float().mean()).backward()
    return model[0].bias.grad.clone().bfloat16() > 0, model[2].weight.detach()


def gradients_by_name(model, optimizer):
    seen = []
    model[0].weight.register_hook(lambda grad: seen.append(grad.clone()))
    with autocast():
        loss = model(batch()).float().square().mean()
    found = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    loss.backward(inputs=[model[0].weight])
    assert model[2].weight.grad is None or place()[1] > 1
    return found, seen, model[0].weight.grad.clone()


def freeze_and_thaw(model, optimizer):
    for trains in (False, True):
        model[0].requires_grad_(trains)
        train(model, optimizer)


PROGRAMS = [dtypes, shadow_ema, averaged_model, manual_decay, perturb_and_restore, swap_data]
PROGRAMS += [edit_before_backward, gradients_by_name, freeze_and_thaw]


def check_programs(program, plans):
    for options in plans:
        assert_alike(program, options)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_loop_works_as_under_autocast(ranks, count, program):
    plans = [*PLANS.values(), ALL_ON_DISK] if count == 1 else TWO_PLANS
    on_ranks(ranks, count, check_programs, program, plans)


class Momentum(nn.Module):
    """The teacher is a submodule, and forward updates it."""

    def __init__(self, update):
        super().__init__()
        self.student, self.update = layers(), update
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            self.update(self.teacher, self.student)
        return checkpoint(self.student, x, use_reentrant=False) - 0.5 * self.teacher(x)


def by_data(teacher, student):
    for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
        old.data = old.data * 0.999 + new.data * 0.001


def by_copy(teacher, student):
    for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
        old.copy_(old * 0.999 + new * 0.001)


def by_name(teacher, student):
    teacher[0].weight.lerp_(student[0].weight, 0.001)
    teacher[2].weight.data.mul_(0.999).add_(student[2].weight.data, alpha=0.001)


def by_arithmetic(teacher, student):
    teacher[0].weight.copy_(teacher[0].weight * 0.999 + student[0].weight * 0.001)
    teacher[2].weight[:4] *= 0.999


def by_detaching(teacher, student):
    with torch.enable_grad():
        teacher[0].weight.detach().lerp_(student[0].weight.detach(), 0.001)
        teacher[2].weight.mul_(0.999)


def check_momentum(update):
    for options in TWO_PLANS:
        assert_alike(lambda *pair: train(*pair, steps=4), options, lambda: Momentum(update))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("update", [by_data, by_copy, by_name, by_arithmetic, by_detaching])
def test_a_momentum_teacher_that_forward_updates(ranks, count, update):
    on_ranks(ranks, count, check_momentum, update)


@pytest.mark.parametrize("options", TWO_PLANS)
def test_a_penalty_on_the_weights_is_taken_from_the_masters(options):
    def program(model, optimizer):
        penalty = sum(param.square().sum() for param in model.parameters())
        with autocast():
            (model(batch()).float().square().mean() + penalty).backward()
        optimizer.step()
        return penalty.detach()

    # A step of 0.01 on a gradient below 1, which is stored in bf16.
    assert_alike(program, options, tolerance=0.01 * 2**-8)


class Product(torch.autograd.Function):
    """As fused losses are written: one buffer like the weight takes its gradient."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return hidden @ weight.T

    @staticmethod
    def backward(ctx, grad):
        hidden, weight = ctx.saved_tensors
        for_weight = torch.zeros_like(weight)
        return grad @ weight, torch.mm(grad.T, hidden, out=for_weight)


HEADS = {
    "linear": F.linear,
    "transposed": lambda hidden, weight: hidden @ weight.T,
    "normalized": lambda hidden, weight: hidden @ F.normalize(weight).t(),
    "checkpointed": lambda h, w: checkpoint(lambda x: x @ w.T, h, use_reentrant=False),
    "kernel": Product.apply,
    "compiled": torch.compile(lambda h, w: F.linear(h, w, w[0]), backend="aot_eager"),
    "detached": lambda hidden, weight: torch.einsum("bi,oi->bo", hidden, weight.detach()),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_loop_without_autocast_may_use_a_weight_outside_its_module(head):
    model = layers().to(device())
    plain = copy.deepcopy(model)
    prepare(model, sgd(model), precision="bf16", **STREAMED)
    with autocast():
        expected = HEADS[head](
            plain[0](batch()), plain[2].weight.bfloat16() if head == "kernel" else plain[2].weight
        )
    found = HEADS[head](model[0](batch()), model[2].weight)
    torch.testing.assert_close(found, expected)
    for output in (found, expected):
        output.float().sum().backward()
    torch.testing.assert_close(model[0].weight.grad.clone(), plain[0].weight.grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_outside_forward_sees_the_same_weights_twice(reentrant):
    def program(model, optimizer):
        with autocast():
            hidden = model[0](batch())
            output = checkpoint(lambda x: x @ model[2].weight.T, hidden, use_reentrant=reentrant)
        output.float().square().mean().backward()
        optimizer.step()

    assert_alike(program, STREAMED)


class Transposing(nn.Module):
    """It has no weight of its own to fetch, and saves a view of a streamed one."""

    def __init__(self):
        super().__init__()
        self.part = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return (x.sin() @ self.part.weight.T).sin()


class Outer(nn.Module):
    def __init__(self, checkpoints):
        super().__init__()
        self.inner, self.checkpoints = Transposing(), checkpoints

    def forward(self, x):
        x = x.bfloat16().repeat(2, 1)[:WIDTH]
        return checkpoint(self.inner, x, use_reentrant=False) if self.checkpoints else self.inner(x)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_view_of_a_streamed_weight_is_saved_alike_in_a_recomputation(ranks, count, checkpoints):
    on_ranks(ranks, count, check_recomputed_views, checkpoints)


def check_recomputed_views(checkpoints):
    options = STREAMED | {"activations": "keep" if checkpoints else "recompute"}
    assert_alike(train, options, lambda: nn.Sequential(Outer(checkpoints), Outer(checkpoints)))


def test_a_kernel_gets_a_dtype_and_an_address_that_go_together():
    model, seen = layers(), []
    prepare(model, sgd(model), precision="bf16")

    def look(module, args):
        param = next(model.parameters())
        seen.append((param.dtype, param.data_ptr() == model[0].weight.data_ptr()))

    model[1].register_forward_pre_hook(look)
    model(batch())
    assert seen == [(torch.bfloat16, True)]


def test_weights_may_be_swapped_under_inference_mode():
    def program(model, optimizer):
        kept = [param.data for param in model.parameters()]
        with torch.inference_mode(), autocast():
            for param in model.parameters():
                param.data = param.data * 0.5
            output = model(batch())
            for param, values in zip(model.parameters(), kept, strict=True):
                param.data = values
        train(model, optimizer)
        return output.clone()

    assert_alike(program, STREAMED)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_trains_without_autocast(norm):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), norm(nn.Linear(WIDTH, WIDTH))).to(device())
    plain = copy.deepcopy(model)
    prepare(model, sgd(model), precision="bf16")
    (found := model(batch())).float().sum().backward()
    torch.testing.assert_close(found.float(), plain(batch()), rtol=0, atol=2**-5)


def test_transformers_code_may_take_its_dtype_from_the_model():
    model, ids = small_model("llama").eval(), torch.arange(3, 11, device=device())[None]
    prepare(model, precision="bf16")
    embeddings = model.get_input_embeddings().weight[ids]
    assert torch.equal(model(inputs_embeds=embeddings).logits, model(ids).logits)
    options = {"max_new_tokens": 1, "do_sample": False, "disable_compile": True}
    chunked = model.generate(ids, cache_implementation="static", prefill_chunk_size=4, **options)
    assert torch.equal(chunked, model.generate(ids, **options))


def test_another_model_may_be_made_from_its_weights():
    model, other = layers().to(device()), layers()
    expected = copy.deepcopy(model)(batch())
    prepare(model, sgd(model), precision="bf16")
    other.load_state_dict(model.state_dict(), assign=True)
    other[2].weight = nn.Parameter(model[2].weight.data * 1)
    prepare(other, sgd(other))
    model(batch())
    torch.testing.assert_close(other(batch()), expected)


def test_functional_call_takes_fp32_tensors_without_autocast():
    model = layers().to(device())
    shifted = {name: param.detach() + 0.1 for name, param in model.named_parameters()}
    with autocast():
        expected = torch.func.functional_call(model, shifted, batch())
    prepare(model, sgd(model), precision="bf16")
    torch.testing.assert_close(torch.func.functional_call(model, shifted, batch()), expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_keeps_the_dtype_that_it_came_with(dtype, precision):
    model, ids = small_model("llama").to(dtype), torch.arange(16)[None]
    before = copy.deepcopy(model.state_dict())
    _, optimizer = prepare(model, adamw(model), precision=precision, activations="recompute")
    inside = []
    model.lm_head.register_forward_pre_hook(lambda *_: inside.append(model.dtype))
    optimizer.backward(model(ids, labels=ids).loss / 1024)
    working = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]
    assert (model.dtype, model.lm_head.weight.grad.dtype, inside) == (dtype, dtype, [working])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_of_a_prepared_model_is_a_plain_one(how):
    model, ids = small_model("llama").to(device()), torch.arange(16, device=device())[None]
    plain = copy.deepcopy(model)
    prepare(model, adamw(model), precision="bf16", activations="recompute", **STREAMED)
    model(ids, labels=ids).loss.backward()
    if how == "pickle":
        torch.save(model, file := io.BytesIO())
        assert b"overbrim" not in file.getvalue()
        copied = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        copied = copy.deepcopy(model)
    del model
    assert torch.equal(copied(ids, labels=ids).loss, plain(ids, labels=ids).loss)
    prepare(copied, adamw(copied))
    torch.testing.assert_close(copied(ids, labels=ids).loss, plain(ids, labels=ids).loss)


def test_a_dropped_model_frees_its_parameters_and_working_weights():
    model = layers()
    train(*prepare(model, sgd(model), precision="bf16"))
    slots = engine_of(model, "").all_slots()
    tensors = [weakref.ref(each) for slot in slots for each in (slot.param, slot.working)]
    del model, slots
    gc.collect()
    assert len(tensors) == 8 and not any(tensor() is not None for tensor in tensors)


ADDRESSES = {
    "parameter": lambda param: param.data_ptr(),
    "data": lambda param: param.data.data_ptr(),
    "storage": lambda param: param.untyped_storage().data_ptr(),
}


@pytest.mark.parametrize("address", ADDRESSES)
def test_each_parameter_has_an_address_of_its_own_until_the_next_forward(address):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(12)))
    prepare(model, sgd(model), precision="bf16")
    found = [ADDRESSES[address](param) for param in model.parameters()]
    assert len(set(found)) == 12 and found == list(map(ADDRESSES[address], model.parameters()))
    model(batch())
    assert not list(engine_of(model, "").loans)


@pytest.mark.parametrize("address", ADDRESSES)
def test_addresses_differ_also_where_the_budget_cannot_hold_the_masters(address):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(48)))
    expected = copy.deepcopy(model.state_dict())
    prepare(model, sgd(model), precision="bf16", device_memory="2MiB", **STREAMED)
    assert len({ADDRESSES[address](param) for param in model.parameters()}) == 48
    assert len(list(engine_of(model, "").loans)) <= 8
    torch.testing.assert_close(dict(model.named_parameters()), expected, check_device=False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="its kernel runs on the host")
def test_a_kernel_may_take_the_addresses_of_parameters_that_the_budget_cannot_hold():
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(24)))
    plain = copy.deepcopy(model)
    prepare(model, sgd(model), precision="bf16", device_memory="2MiB", **STREAMED)
    for each in (model, plain):
        for target, source in itertools.pairwise(each.parameters()):
            ctypes.memmove(target.data_ptr(), source.data_ptr(), 1024)
    assert 6 <= len(list(engine_of(model, "").loans)) <= 8
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_parametrized_weight_is_read_and_copied_in_fp32():
    def program(model, optimizer):
        return model[0].weight.detach(), copy.deepcopy(model)[0].weight.detach()

    def build():
        return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)))

    assert_alike(program, STREAMED, build)


class Shrinking(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.mul_(1 - 1e-4)
        return super().forward(x)


def test_compiled_code_may_not_edit_a_working_weight():
    model = nn.Sequential(Shrinking(WIDTH, WIDTH))
    prepare(model, sgd(model), precision="bf16")
    model[0].compile(backend="aot_eager")
    with pytest.raises(overbrim.Unsupported, match=r"Compiled code edited 0.weight"):
        model(batch())


DATA_EDITS = {
    "in place": lambda weight: weight.data.mul_(1 - 1e-4),
    "assigned": lambda weight: setattr(weight, "data", weight.data * (1 - 1e-4)),
}


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("edit", DATA_EDITS)
def test_compiled_code_may_not_edit_a_working_weights_data(edit, in_graph):
    change = DATA_EDITS[edit] if in_graph else torch.compiler.disable(DATA_EDITS[edit])

    class Editing(nn.Linear):
        def forward(self, x):
            change(self.weight)
            return super().forward(x)

    torch.compiler.reset()
    model = nn.Sequential(Editing(WIDTH, WIDTH))
    prepare(model, sgd(model), precision="bf16")
    model[0].compile(backend="eager")
    with pytest.raises(overbrim.Unsupported, match=r"Compiled code edited 0.weight"):
        model(batch())


def test_a_block_that_edits_its_weight_is_not_compiled():
    def build():
        return nn.Sequential(*(nn.Sequential(Shrinking(WIDTH, WIDTH), nn.Tanh()) for _ in range(2)))

    with pytest.warns(UserWarning, match="edits a weight"):
        assert_alike(train, {"compile": True}, build)


@pytest.mark.parametrize("options", TWO_PLANS)
def test_a_compiled_module_may_edit_a_neighbour_in_its_chunk_eagerly(options):
    def program(model, optimizer):
        @torch.compiler.disable
        def decay(*_):
            model[2].weight.data.mul_(1 - 1e-4)

        model[0].register_forward_hook(lambda *_: decay())
        model[0].compile(backend="aot_eager")
        train(model, optimizer, 3)

    assert_alike(program, options | {"chunk_size": 4096})


def check_edits_by_rank():
    rank, model = place()[0], layers()
    _, optimizer = prepare(model, sgd(model), precision="bf16", **STREAMED)
    expected = model[0].weight.detach().clone()
    model[0].weight.data[: rank + 1] += 1e-4 * (rank + 1)
    optimizer.step()
    expected[0] += 1e-4
    expected[1] += 2e-4
    assert torch.equal(model[0].weight, expected)


def test_each_element_takes_the_edit_of_the_lowest_rank_that_made_one(ranks):
    ranks(2).run(check_edits_by_rank)


def check_undone_edits(options, dtype, swap, folder):
    """The masters of a half-precision model have bits that the program cannot see."""
    runs = []
    for swaps in (False, True):
        torch.manual_seed(0)
        model = layers().to(dtype)
        _, optimizer = prepare(model, adamw(model), chunk_size=200, **options)
        optimizer.backward(model(batch()).float().square().mean() / 1024)
        optimizer.step()
        kept = copy.deepcopy(model.state_dict())
        for factor in (0.5, 1)[: 2 * swaps]:
            swap(model, {name: values * factor for name, values in kept.items()})
            model(batch())
            overbrim.export(folder, model)
            assert torch.equal(model.state_dict()["0.weight"], kept["0.weight"] * factor)
        runs.append(copy.deepcopy(model.float().state_dict()))
    assert not torch.equal(runs[0]["0.weight"], kept["0.weight"].float())
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def _copy_in(model, state):
    for name, param in model.named_parameters():
        param.data.copy_(state[name])


def check_all_undone_edits(swap, folder):
    for options in PLANS.values():
        check_undone_edits(options | {"precision": "bf16"}, torch.bfloat16, swap, folder)
    check_undone_edits({"precision": "fp16"}, torch.float16, swap, folder)
    check_undone_edits(STREAMED | {"precision": "fp32"}, torch.bfloat16, swap, folder)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("swap", [_copy_in, nn.Module.load_state_dict])
def test_masters_survive_an_ema_that_is_swapped_in_and_out(ranks, count, swap, tmp_path):
    on_ranks(ranks, count, check_all_undone_edits, swap, tmp_path)


def test_an_edit_that_could_not_be_undone_is_refused_before_any_master_is_lost():
    def stepped(**options):
        torch.manual_seed(0)
        model = layers().bfloat16()
        options |= PLANS["host-resident"]
        _, optimizer = prepare(model, adamw(model), precision="bf16", **options)
        train(model, optimizer)
        return model

    roomy = stepped()
    model = stepped(host_memory=overbrim.stats(roomy).host_bytes)
    model[0].weight.data.neg_()
    with pytest.raises(overbrim.DoesNotFit, match=r"masters of edited .* host_memory"):
        model.state_dict()
    model[0].weight.data.neg_()
    torch.testing.assert_close(*(m.float().state_dict() for m in (model, roomy)), rtol=0, atol=0)
