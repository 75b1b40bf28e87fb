import copy
import functools
import io
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from overbrim.errors import InvalidInput, Unsupported
from overbrim.lazy import (
    become,
    compute,
    deferred,
    is_lazy,
    lazy_init,
    materialize,
    materialize_rest,
)
from overbrim.lazy.storage import lazy_storage_of
from tests.lazy.comparing import assert_same, build_both
from tests.support.lazy_cases import LAZY_CASES, WIDTH, Pair


def counted(loads, *shape):
    def load():
        loads.append(shape)
        return torch.ones(shape)

    return deferred(load, shape, torch.float32)


def test_a_model_far_beyond_memory_can_be_built_and_described():
    with lazy_init():
        weight = nn.Parameter(torch.zeros(2**20, 2**20, dtype=torch.bfloat16).T)
        copied = copy.deepcopy(weight)
    assert is_lazy(copied)
    assert (copied.shape, copied.stride()) == ((2**20,) * 2, (1, 2**20))
    assert copied.dtype == torch.bfloat16


def test_an_exception_leaves_torch_as_it_was():
    with pytest.raises(ZeroDivisionError), lazy_init(), lazy_init():
        nn.Linear(2, 1 // 0)
    assert "_make_subclass" not in vars(torch.Tensor)
    assert nn.Parameter.__new__.__module__ == "torch.nn.parameter"
    assert type(nn.Linear(2, 2).weight) is nn.Parameter
    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_optimizer_built_on_lazy_parameters(kind):
    models = build_both(LAZY_CASES["tied"])
    options = {"initial_accumulator_value": 0.5} if kind is torch.optim.Adagrad else {}
    optimizers = [kind(model.parameters(), lr=0.1, **options) for model in models]
    materialize(models[1])
    for x in torch.randn(3, 4, WIDTH):
        for model, optimizer in zip(models, optimizers, strict=True):
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(models[1], models[0])


def test_optimizer_state_stays_computable_after_its_parameter_is_taken():
    _, model = build_both(Pair)
    weight = model.a.weight
    state = torch.optim.Adagrad([weight], initial_accumulator_value=0.5).state[weight]["sum"]
    become(weight, torch.zeros((), dtype=torch.bfloat16).expand(weight.shape))
    assert is_lazy(state)
    assert torch.equal(compute(state), torch.full((WIDTH, WIDTH), 0.5))


def test_become_keeps_attributes_and_hooks_and_shares_only_memory():
    seen = []
    with lazy_init():
        parameter = nn.Parameter(torch.ones(2))
        parameter.note = "mine"
        parameter.register_hook(lambda grad: grad * 2)
        parameter.register_post_accumulate_grad_hook(seen.append)
        view = parameter[0]
    data = torch.full((4,), 3.0, dtype=torch.float64)
    become(parameter, data[:2])
    loss = (parameter * parameter).sum()
    data[2:].zero_()
    loss.backward()
    assert (type(parameter), vars(parameter)) == (nn.Parameter, {"note": "mine"})
    assert (parameter.data_ptr(), parameter.grad.tolist()) == (data.data_ptr(), [12.0, 12.0])
    assert len(seen) == 1
    assert view.item() == 1.0


def test_materialize_rest_finds_tensors_wherever_they_are_held():
    with lazy_init():
        model = nn.BatchNorm1d(2)
        hidden = [torch.ones(2) for _ in range(3)]
        enclosed = torch.ones(2)
        model.box = types.SimpleNamespace(inner={"key": (hidden[0],)}, owner=model)
        model.bound = functools.partial(torch.add, other=hidden[1])
        model.weight.scale = hidden[2]
        model.function = lambda x: x * enclosed
    materialize_rest(model)
    assert not any(map(is_lazy, [*hidden, enclosed, *model.buffers()]))
    assert all(map(is_lazy, model.parameters()))


def test_stored_view_of_a_parameter_still_trains_it():
    with lazy_init():
        model = nn.Linear(2, 3)
        model.turned = model.weight.T[1]
    materialize(model).turned.sum().backward()
    assert model.weight.grad.tolist() == [[0.0, 1.0]] * 3


def test_edits_and_copies_after_the_context():
    def edit(model):
        torch.manual_seed(1)
        copied = copy.deepcopy(model.double())
        nn.init.normal_(copied.a.weight)
        model.load_state_dict(Pair().state_dict())
        return nn.ModuleList([model, copied])

    eager, lazy = map(edit, build_both(Pair))
    assert all(map(is_lazy, lazy[1].parameters()))
    materialize(lazy[0])
    assert_same(materialize(lazy), eager)


def test_printing_and_saving_give_values_and_keep_nothing():
    eager, lazy = build_both(Pair)
    assert repr(lazy.a.weight) == repr(eager.a.weight)
    assert np.array_equal(lazy.a.weight.detach().numpy(), eager.a.weight.detach().numpy())
    with pytest.raises(RuntimeError, match="requires grad"):
        lazy.a.weight.numpy()
    file = io.BytesIO()
    torch.save(lazy.state_dict(), file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file), eager.state_dict(), rtol=0, atol=0)
    assert all(lazy_storage_of(parameter).memory is None for parameter in lazy.parameters())


def test_overwritten_work_is_not_replayed():
    loads = []
    whole, part = counted(loads, 4, 4), counted(loads, 2, 2)
    whole.mul_(2).T.normal_()
    part[0].fill_(2)
    compute(whole)
    assert loads == []
    assert (compute(part).tolist(), loads) == ([[2, 2], [1, 1]], [(2, 2)])


def test_loops_that_read_or_draw_do_not_replay_from_the_start():
    loads = []
    with lazy_init():
        tensor = counted(loads, 50, 2)
        for row in tensor:
            row.normal_()
        while tensor.abs().max() > 0.01:
            tensor = tensor / 2
    assert len(loads) == 1


def test_long_history_needs_no_recursion():
    with lazy_init():
        tensor = torch.zeros(2)
        for _ in range(3000):
            tensor.add_(1)
    assert compute(tensor).tolist() == [3000, 3000]


def test_compute_ignores_the_callers_modes():
    class Forbid(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    eager, lazy = build_both(lambda: torch.rand(3, 3) @ torch.rand(3, 3))
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"), Forbid():
        value = compute(lazy)
    assert torch.equal(value, eager)
    assert not value.is_inference()


def test_lazy_data_given_to_an_ordinary_tensor_is_an_error_and_no_crash():
    eager, lazy = build_both(Pair)
    before = eager.a.weight.clone()
    with pytest.raises(Unsupported, match="inside lazy_init"):
        eager.a.weight.data = lazy.a.weight.data
    assert torch.equal(eager.a.weight, before)


def test_materialize_takes_only_modules():
    with pytest.raises(InvalidInput, match="got a dict"):
        materialize({})
