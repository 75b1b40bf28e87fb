"""Launch, parameter hooks, seed modes and checkpointing."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from colossalai.context.parallel_mode import ParallelMode
from colossalai.context.random import (
    add_seed,
    get_current_mode,
    get_states,
    reset_seeds,
    seed,
    set_mode,
    with_seed,
)
from colossalai.gemini.paramhooks import BaseParamHookMgr
from colossalai.tensor import ProcessGroup
from colossalai.utils import checkpoint, get_current_device

from tests.compat.programs.common import Reuser, batch

GLOBAL, DATA, TENSOR = ParallelMode.GLOBAL, ParallelMode.DATA, ParallelMode.TENSOR
generator = torch.cuda if torch.cuda.is_available() else torch


def draw():
    return torch.rand(3, device=get_current_device())


def draws_of(seed):
    own = torch.Generator(get_current_device()).manual_seed(seed)
    return [torch.rand(3, device=get_current_device(), generator=own) for _ in range(2)]


def check_launch_seeds_and_groups():
    assert get_current_mode() is DATA and torch.equal(draw(), draws_of(1024)[0])
    rank, data, tensor = dist.get_rank(), ProcessGroup(), ProcessGroup(tp_degree=2)
    assert (data.rank(), data.world_size(), data.dp_world_size()) == (rank, 2, 2)
    assert (data.dp_local_rank(), data.tp_world_size(), data.tp_local_rank()) == (rank, 1, 0)
    assert (tensor.tp_local_rank(), tensor.dp_world_size()) == (rank, 1)
    assert tensor.dp_process_group().size() == 1 and tensor.tp_process_group().size() == 2
    with pytest.raises(ValueError, match="grid"):
        ProcessGroup(dp_degree=3)


def check_parameter_hooks_under_autocast():
    plain = Reuser().to(get_current_device())
    hooked, seen = copy.deepcopy(plain), []
    manager = BaseParamHookMgr(list(hooked.parameters()))

    def backward(model):
        model.zero_grad()
        with torch.autocast(get_current_device().type):
            loss = model(batch(0, width=5)).sum()
        loss.backward()
        return [param.grad for param in model.parameters()]

    expected = backward(plain)
    manager.register_backward_hooks(lambda param, grad: seen.append((param, grad.clone())))
    assert all(map(torch.equal, backward(hooked), expected))
    assert sorted(id(param) for param, _ in seen) == sorted(map(id, hooked.parameters()))
    assert all(torch.equal(grad, param.grad) for param, grad in seen)
    manager.register_backward_hooks(lambda param, grad: grad * 2)
    assert all(torch.equal(a, 2 * b) for a, b in zip(backward(hooked), expected, strict=True))
    manager.remove_hooks()
    assert all(map(torch.equal, backward(hooked), expected))


def check_seed_modes():
    reset_seeds()
    assert get_current_mode() is None and get_states() == {}
    live = generator.get_rng_state()
    add_seed(GLOBAL, 1)
    add_seed(DATA, 2)
    assert torch.equal(generator.get_rng_state(), live)
    set_mode(GLOBAL)
    first = draw()
    assert torch.equal(with_seed(draw, DATA)(), draws_of(2)[0])
    assert all(map(torch.equal, [first, draw()], draws_of(1)))
    with seed(DATA):
        assert torch.equal(get_states()[DATA], generator.get_rng_state())
        assert torch.equal(draw(), draws_of(2)[1])
    assert get_current_mode() is GLOBAL
    with pytest.raises(ValueError, match="overwrite"):
        add_seed(DATA, 3)
    add_seed(DATA, 3, overwrite=True)
    assert torch.equal(with_seed(draw, DATA)(), draws_of(3)[0])
    with pytest.raises(ValueError, match="no seed"):
        set_mode(TENSOR)


def drops(x, weight):
    x = F.dropout(x @ weight, 0.4)
    with seed(DATA):
        x = F.dropout(x.sin(), 0.4)
    with seed(GLOBAL):  # The current one.
        return F.dropout(x.cos(), 0.4)


def edits_its_input(x, weight):
    return F.dropout(F.relu(x, inplace=True) @ weight, 0.4)


def check_checkpoint_is_bit_equal():
    options = itertools.product((drops, edits_its_input), (False, True), (False, True))
    for function, offload, reentrant in options:
        reset_seeds()
        add_seed(GLOBAL, 1024)
        add_seed(DATA, 1026)
        inputs = [torch.randn(8, 8, device=get_current_device(), requires_grad=True) for _ in "xw"]
        states, results = {}, []
        for mode in (DATA, GLOBAL):
            set_mode(mode)
            states[mode] = generator.get_rng_state()
        for checkpointed in (False, True):
            for mode, state in states.items():
                set_mode(mode)
                generator.set_rng_state(state)
            x, weight = (each.detach().requires_grad_() for each in inputs)
            if checkpointed:
                output = checkpoint(function, offload, x * 1, weight, use_reentrant=reentrant)
            else:
                output = function(x * 1, weight)
            output.sum().backward()
            results.append([output, x.grad, weight.grad, draw(), with_seed(draw, DATA)()])
        assert all(map(torch.equal, *results)), (function, offload, reentrant)
