"""Writes to an adapted stack that bump no version. peft's own code saves a copy, and ours none."""

import copy
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

import overbrim
from overbrim.ops.experts import stack_watch
from tests.blocks.test_long_batches import small_tiles
from tests.ops.experts.test_layers import loss_and_gradients, tokens, twins, without_generated_code
from tests.support.mixtures import IN_PIECES, adapted, qwen, routed_calls, stacks_of
from tests.support.training import STREAMED, adamw, on_ranks, prepare
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device

WHOLE = {"chunk_size": 1 << 22}
LAYOUTS = [
    {},
    {"weights": "resident"},
    WHOLE,
    WHOLE | {"weights": "resident"},
    {"activations": "recompute"},
    WHOLE | {"weights": "resident", "activations": "recompute"},
]
EDITED = r"modified by an inplace operation"


def _on_the_same_memory(tensor):
    """As NumPy, CuPy or a kernel sees it: with a version of its own."""
    return torch.from_dlpack(tensor.detach())


def _assigned(stack):
    stack.data = memory = stack.data.clone()
    return memory


ROUTES = {
    "data": lambda stack: stack.data,
    "data of a view": lambda stack: stack.detach()[:].data,
    "dlpack": _on_the_same_memory,
    "storage": lambda stack: stack.new_empty(0).set_(stack.untyped_storage()).view(stack.shape),
    "assigned": _assigned,
}


def _loss(model):
    model.zero_grad()
    return model(tokens(), labels=tokens()).loss


def _gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}


def _raises_or_gives(wanted, loss, model):
    """A backward that still has the memory that its forward read is right, as peft's is."""
    try:
        loss.backward()
    except RuntimeError as error:
        assert EDITED in str(error)
    else:
        torch.testing.assert_close(_gradients(model), wanted)


def _writes_raise(dtype, options, build=adapted):
    precision = "fp32" if dtype is torch.float32 else "bf16"
    model, _ = twins(lambda: build().to(dtype), precision=precision, **options)
    stack = stacks_of(model)[-1]
    may_save_old_memory = options == WHOLE or "ignore" in options
    for route in ROUTES.values():
        wanted, loss = loss_and_gradients(model)[1], _loss(model)
        assert route(stack).norm() > 0  # Reading is no edit.
        loss.backward()
        torch.testing.assert_close(_gradients(model), wanted)

        loss = _loss(model)
        written = route(stack)[3:].mul_(2).clone()
        if route is _assigned and may_save_old_memory:
            _raises_or_gives(wanted, loss, model)
        else:
            with pytest.raises(RuntimeError, match=EDITED):
                loss.backward()
        assert torch.equal(stack.detach()[3:], written)

        earlier = route(stack)
        loss_and_gradients(model)
        loss = _loss(model)
        earlier[3:].div_(2)
        with pytest.raises(RuntimeError, match=EDITED):
            loss.backward()
        del earlier


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_a_write_before_backward_raises(dtype, options):
    _writes_raise(dtype, options)


def test_on_two_ranks_a_write_before_backward_raises(ranks):
    on_ranks(ranks, 2, _writes_raise, torch.float32, {})


@pytest.mark.parametrize("options", [{}, WHOLE | {"weights": "resident"}], ids=str)
@pytest.mark.parametrize("activations", ["keep", "recompute"])
@pytest.mark.filterwarnings("error:.*cannot be compiled")
def test_in_a_compiled_block_a_write_before_backward_raises(activations, options):
    with without_generated_code() as graphs:
        _writes_raise(torch.float32, options | {"compile": True, "activations": activations})
    assert any("routed_linear" in graph.code for graph in graphs)


def test_in_tiles_a_write_before_backward_raises():
    with small_tiles() as parts:
        _writes_raise(torch.float32, {"activations": "offload"})
    assert "ParamWrapper" in {type(part).__name__ for part in parts}


def test_a_write_to_a_stack_that_also_trains_raises():
    _writes_raise(torch.float32, {}, lambda: adapted().requires_grad_())


def test_a_write_to_a_stack_that_prepare_ignores_raises():
    names = [name for name, param in adapted().named_parameters() if param.dim() == 3]
    _writes_raise(torch.float32, {"ignore": names})


def _write_by_address(stack, address):
    storage = torch._C._construct_storage_from_data_pointer(address, stack.device, stack.nbytes)
    stack.new_empty(0).set_(storage).mul_(2)


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_a_write_by_address_during_backward_raises(options):
    model, _ = twins(adapted, **options)
    stack, first_loss = stacks_of(model)[0], _loss(model)
    logits = model(tokens()).logits
    logits.register_hook(lambda _: _write_by_address(stack, stack.data_ptr()))
    with pytest.raises(RuntimeError, match=EDITED):
        logits.sum().backward()
    with pytest.raises(RuntimeError, match=EDITED):
        first_loss.backward()


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_a_write_by_address_to_a_rounded_working_weight_raises(options):
    model, _ = twins(adapted, precision="bf16", **options)
    decoder = model.base_model.model.model

    def write(*_):
        working = decoder.layers[-1].mlp.experts.get_base_layer().down_proj
        assert working.dtype == torch.bfloat16
        _write_by_address(working, working.data_ptr())

    decoder.norm.register_forward_hook(write)
    loss = _loss(model)
    with pytest.raises(RuntimeError, match=EDITED):
        loss.backward()


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_a_write_is_remembered_over_another_forward(options):
    """It evicts a streamed stack."""
    model, _ = twins(adapted, **options)
    loss = _loss(model)
    _on_the_same_memory(stacks_of(model)[0]).mul_(2)
    with torch.no_grad():
        model(tokens())
    loss_and_gradients(model)
    with pytest.raises(RuntimeError, match=EDITED):
        loss.backward()


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_writes_between_steps_give_plain_pytorchs_gradients(options):
    models = twins(adapted, **options)
    for route in ROUTES.values():
        held = [route(stacks_of(model)[-1]) for model in models]
        for _ in range(2):
            for memory in held:
                memory[3:].mul_(1.25)
            with routed_calls() as calls:
                torch.testing.assert_close(*map(loss_and_gradients, models))
            assert calls
        del held, memory


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("options", [*LAYOUTS, {"weights": "resident", "state": "device"}], ids=str)
@pytest.mark.parametrize("source", ["state_dict", "named_parameters"])
def test_a_write_to_a_copy_that_follows_the_stack_raises_or_is_missed_as_in_peft(
    source, options, precision
):
    model, _ = twins(adapted, precision=precision, **options)
    wanted, loss = loss_and_gradients(model)[1], _loss(model)
    tensors = dict(getattr(model, source)())
    _on_the_same_memory([t for t in tensors.values() if t.dim() == 3][-1]).mul_(2)
    _raises_or_gives(wanted, loss, model)


RESIDENT = [options for options in LAYOUTS if "weights" in options]


@pytest.mark.parametrize("options", RESIDENT, ids=str)
def test_a_write_by_an_address_from_an_earlier_step_raises(options):
    model, _ = twins(adapted, **options)
    stack = stacks_of(model)[-1]
    address = stack.data_ptr()
    for _ in range(2):
        loss_and_gradients(model)
    loss = _loss(model)
    _write_by_address(stack, address)
    with pytest.raises(RuntimeError, match=EDITED):
        loss.backward()


@pytest.mark.parametrize("options", RESIDENT, ids=str)
@pytest.mark.parametrize("undone", [False, True], ids=["done", "undone"])
def test_a_write_of_one_element_that_python_never_sees_raises(undone, options):
    """As a C++ extension would do it. A perturbation may also be undone before backward."""
    model, _ = twins(adapted, **options)
    stack = stacks_of(model)[-1]

    def negate():
        with torch._C.DisableTorchFunction():
            stack.data[-1, -1, -1].neg_()

    loss_and_gradients(model)
    if undone:
        negate()
    loss = _loss(model)
    negate()
    with pytest.raises(RuntimeError, match=EDITED):
        loss.backward()


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_autograd_grad_raises_too(options):
    model, _ = twins(adapted, **options)
    loss = _loss(model)
    stacks_of(model)[-1].data.mul_(2)
    with pytest.raises(RuntimeError, match=EDITED):
        torch.autograd.grad(loss, [param for param in model.parameters() if param.requires_grad])


def test_a_write_is_remembered_over_many_forwards():
    model, _ = twins(adapted)
    loss = _loss(model)
    stacks_of(model)[-1].data.mul_(2)
    *_, latest = (_loss(model) for _ in range(7))
    latest.backward()
    with pytest.raises(RuntimeError, match=EDITED):
        loss.backward()


@pytest.mark.parametrize("shape", [(6, 4, 2), (6, 3, 5)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_hashes_of_pieces_add_up_to_that_of_the_stack(shape, dtype):
    stack = torch.randn(shape, device=device()).to(dtype)
    shifted = stack.new_empty(stack.numel() + 1)[1:].view(shape).copy_(stack)
    parts = stack_watch._fingerprint(shifted[:1], 0) + stack_watch._fingerprint(shifted[1:], 1)
    assert parts == stack_watch._fingerprint(stack, 0) != stack_watch._fingerprint(stack.flip(0), 0)


def test_only_a_stack_that_can_be_written_before_a_backward_is_hashed():
    quantized, _ = twins(lambda: adapted().bfloat16(), precision="bf16", quantize="nf4")
    with mock.patch.object(stack_watch, "_fingerprint") as hashed:
        loss_and_gradients(quantized)
        loss_and_gradients(twins(qwen)[0])
        with torch.no_grad():
            twins(adapted)[0](tokens())
    assert not hashed.called


@contextmanager
def _waits():
    """Yield a list that tells, for each check, whether it had anything to wait for."""
    waits, check = [], stack_watch._Findings.check

    def counted(findings):
        waits.append(bool(findings.flags))
        check(findings)

    with mock.patch.object(stack_watch._Findings, "check", counted):
        yield waits


def test_tiles_make_backward_wait_only_once():
    with small_tiles(), _waits() as waits:
        loss_and_gradients(twins(adapted, activations="offload")[0])
    assert len(waits) > 1 and sum(waits) == 1


def _as_on_a_gpu():
    if device().type == "cuda":
        return nullcontext()
    return mock.patch.object(stack_watch, "_is_worth_deferring", lambda _: True)


def _the_step_raises(options, which):
    """Both models skip a batch, and must then train alike."""
    torch.manual_seed(0)
    plain = adapted().to(device())
    models = model, _ = copy.deepcopy(plain), plain
    optimizers = optimizer, _ = [adamw(each) for each in models]
    prepare(model, optimizer, **IN_PIECES | STREAMED | options)

    def train():
        for each, its_optimizer in zip(models, optimizers, strict=True):
            _loss(each).backward()
            its_optimizer.step()

    with _as_on_a_gpu():
        train()
        loss = _loss(model)
        stacks_of(model)[which].data.neg_()
        with _waits() as waits:
            loss.backward()
        assert waits and not any(waits)
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isnan()
        stacks_of(model)[which].data.neg_()
        model(tokens(), labels=tokens()).loss.backward()  # A sound micro-batch hides nothing.
        with pytest.warns(match="skips this step"), pytest.raises(RuntimeError, match=EDITED):
            optimizer.step()
        train()
    torch.testing.assert_close(*map(_loss, models))


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
@pytest.mark.parametrize("which", [1, -1])
def test_in_a_training_loop_the_step_raises_and_updates_nothing(options, which):
    _the_step_raises(options, which)


def test_on_two_ranks_the_step_raises(ranks):
    on_ranks(ranks, 2, _the_step_raises, {}, -1)


def test_in_compiled_blocks_and_tiles_the_step_raises():
    with without_generated_code():
        _the_step_raises({"compile": True}, -1)
    with small_tiles():
        _the_step_raises({"activations": "offload"}, -1)


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
@pytest.mark.parametrize("which", range(4))
def test_each_element_of_a_gradient_is_right_or_nan(options, which):
    model, _ = twins(lambda: adapted().requires_grad_(), **options)
    wanted, loss = loss_and_gradients(model)[1], _loss(model)
    [p for p in model.parameters() if p.dim() == 3][which].data.mul_(2)
    with pytest.raises(RuntimeError, match=EDITED):
        loss.backward()
    sound = {name: grad for name, grad in _gradients(model).items() if not grad.isnan().any()}
    assert 0 < len(sound) < len(wanted)
    filled = {name: g.where(~g.isnan(), wanted[name]) for name, g in _gradients(model).items()}
    torch.testing.assert_close(filled, wanted)


@pytest.mark.parametrize("change", ["unfreeze", "cast", "resume"])
def test_a_stack_stays_watched(change, tmp_path):
    model, _ = twins(adapted)
    stack = stacks_of(model)[-1]
    _on_the_same_memory(stack).mul_(2)
    if change == "unfreeze":
        stack.requires_grad_()
    elif change == "cast":
        model.bfloat16().float()
    else:
        overbrim.save(tmp_path / "saved", model)
        overbrim.load(tmp_path / "saved", model)
    loss_and_gradients(model)
    loss = _loss(model)
    _on_the_same_memory(stack).mul_(2)
    with pytest.raises(RuntimeError, match=EDITED):
        loss.backward()
