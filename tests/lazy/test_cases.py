import contextlib

import pytest
import torch

from overbrim.lazy import become, compute, is_lazy, lazy_init
from tests.lazy import architectures
from tests.lazy.awkward_cases import AWKWARD_CASES
from tests.lazy.comparing import assert_lazy_equals_eager, build_both, same_bits, tensors_of
from tests.support.lazy_cases import LAZY_CASES, WIDTH

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("name", LAZY_CASES)
def test_materialized_equals_eager(name):
    eager, lazy = assert_lazy_equals_eager(LAZY_CASES[name])
    x = torch.randn(4, WIDTH)
    assert torch.equal(lazy(x), eager(x))


@pytest.mark.parametrize("name", LAZY_CASES)
def test_compute_in_reverse_while_others_become_something_else(name):
    eager, lazy = build_both(LAZY_CASES[name])
    expected = tensors_of(eager)
    for path, tensor in reversed(tensors_of(lazy).items()):
        if is_lazy(tensor):
            value = compute(tensor)
            assert same_bits(value, expected[path]), path
            value.fill_(1)
            become(tensor, torch.zeros((), dtype=torch.bfloat16).expand(tensor.shape))


@pytest.mark.parametrize("name", LAZY_CASES)
def test_forward_and_backward_while_lazy(name):
    eager, lazy = build_both(LAZY_CASES[name])
    x = torch.randn(4, WIDTH)
    outputs = [model(x) for model in (lazy, eager)]
    assert torch.equal(*outputs)
    for output in outputs:
        output.square().sum().backward()
    for ours, theirs in zip(lazy.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(
            ours.grad is None or compute(ours.grad), theirs.grad is None or theirs.grad
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", AWKWARD_CASES)
def test_awkward_constructor(name, device):
    assert_lazy_equals_eager(AWKWARD_CASES[name], device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(LAZY_CASES.keys() - {"own_generator"}))
def test_materialized_equals_eager_on_cuda(name):
    assert_lazy_equals_eager(LAZY_CASES[name], "cuda")


@pytest.mark.gpu
def test_cpu_generator_for_cuda_values_is_refused_as_in_eager():
    for context in (contextlib.nullcontext(), lazy_init()):
        with torch.device("cuda"), context, pytest.raises(RuntimeError, match="generator"):
            LAZY_CASES["own_generator"]()


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAZY_CASES)
def test_built_on_cpu_and_moved_to_cuda(name):
    assert_lazy_equals_eager(lambda: LAZY_CASES[name]().cuda())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_transformers_architecture(name, device):
    def build():
        model = architectures.build(name)
        laziness.append([is_lazy(parameter) for parameter in model.parameters()])
        return model

    laziness = []
    assert_lazy_equals_eager(build, device)
    assert all(laziness[1])
