"""Writes to an adapted stack that bump no version. peft's own code saves a copy, and ours none."""

from unittest import mock

import pytest
import torch

import overbrim
from overbrim.engine.edits import stack_watch
from tests.blocks.test_long_batches import small_tiles
from tests.ops.experts.test_layers import loss_and_gradients, tokens, twins, without_generated_code
from tests.support.mixtures import adapted, routed_calls, stacks_of
from tests.support.training import on_ranks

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


def _writes_raise(dtype, options, build=adapted):
    precision = "fp32" if dtype is torch.float32 else "bf16"
    model, _ = twins(lambda: build().to(dtype), precision=precision, **options)
    stack = stacks_of(model)[-1]
    for route in ROUTES.values():
        wanted, loss = loss_and_gradients(model)[1], _loss(model)
        assert route(stack).norm() > 0  # Reading is no edit.
        loss.backward()
        torch.testing.assert_close(_gradients(model), wanted)

        loss = _loss(model)
        route(stack)[3:].mul_(2)
        with pytest.raises(RuntimeError, match=EDITED):
            loss.backward()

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
    """It ends the exposure, and evicts a streamed stack."""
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
    try:
        loss.backward()
    except RuntimeError as error:
        assert EDITED in str(error)
    else:
        torch.testing.assert_close(_gradients(model), wanted)


@pytest.mark.parametrize("options", [*LAYOUTS, {"quantize": "nf4"}], ids=str)
def test_a_stack_is_hashed_only_while_the_user_can_reach_it(options):
    model, _ = twins(lambda: adapted().bfloat16(), precision="bf16", **options)
    with mock.patch.object(stack_watch, "fingerprint", wraps=stack_watch.fingerprint) as hashed:
        loss_and_gradients(model)
        assert not hashed.called
        assert all(stack.data.norm() > 0 for stack in stacks_of(model))
        loss_and_gradients(model)
        assert hashed.call_count <= 2 * len(stacks_of(model))
        hashed.reset_mock()
        loss_and_gradients(model)
        assert not hashed.called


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
