"""The routed operators against a matmul for each choice, and their derivatives."""

import itertools
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from overbrim.ops.experts.linear import routed_linear, sort_choices
from tests.support.training_cases import device

FLAGS = list(itertools.product((False, True), repeat=3))


def operands(tokens, top_k, experts, depth, width, rank, flags, dtype):
    """Return the choices, of which the second expert gets none, and the tensors."""
    transposed, from_tokens, _ = flags
    torch.manual_seed(0)
    scores = torch.rand(tokens, experts) + torch.linspace(0.5, 0, experts)
    chosen = scores.index_fill(1, torch.tensor(1), -1).topk(top_k).indices.to(device())
    shapes = [
        (tokens if from_tokens else tokens * top_k, depth),
        (experts, depth, width) if transposed else (experts, width, depth),
        *([(experts, rank, depth), (experts, width, rank)] if rank else []),
    ]
    tensors = [torch.randn(shape) / shape[-1] ** 0.5 for shape in shapes]
    return chosen, [each.to(device(), dtype).requires_grad_() for each in tensors]


def ours(chosen, flags, x, weights, down=None, up=None):
    routing = *sort_choices(chosen, len(weights)), chosen.size(1)
    width = weights.size(2 if flags[0] else 1)
    return routed_linear(x, weights, None, down, up, *routing, width, *flags)[0]


def plain(chosen, flags, x, weights, down=None, up=None):
    (transposed, from_tokens, to_tokens), top_k = flags, chosen.size(1)
    experts, order = chosen.flatten().sort(stable=True)
    whole = (weights.mT if transposed else weights) + (0 if up is None else up @ down)
    rows = x[order // top_k] if from_tokens else x
    out = torch.cat([rows[experts == at] @ matrix.T for at, matrix in enumerate(whole)])
    sums = out.new_zeros(len(chosen), out.size(1))
    return sums.index_add(0, order // top_k, out) if to_tokens else out


def results(function, chosen, flags, tensors):
    out = function(chosen, flags, *tensors)
    grad = torch.arange(out.numel(), device=out.device).view_as(out) % 7 - 3
    return out, *torch.autograd.grad(out, tensors, grad.to(out.dtype))


def check(sizes, flags, dtype):
    chosen, tensors = operands(*sizes, flags, dtype)
    exact = results(plain, chosen, flags, [t.detach().double().requires_grad_() for t in tensors])
    torch.full((1 << 22,), torch.nan, device=device())  # A GPU's allocator hands this out again.
    for found, wanted in zip(results(ours, chosen, flags, tensors), exact, strict=True):
        assert found.dtype == dtype
        assert (found - wanted).norm() <= 8 * torch.finfo(dtype).eps * wanted.norm()
        assert (found - wanted).abs().max() <= 16 * torch.finfo(dtype).eps * wanted.abs().max()


@pytest.mark.any_device
@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((50, 2, 4, 24, 19, 3), torch.float32),
        ((300, 3, 6, 192, 320, 16), torch.bfloat16),
        ((1, 1, 3, 40, 72, 0), torch.float16),
    ],
)
def test_results_and_gradients_are_a_matmul_for_each_choice(sizes, flags, dtype):
    check(sizes, flags, dtype)


def check_sort(tokens, top_k, experts, dtype):
    """The choices are a strided view, and the first and last experts are often idle."""
    torch.manual_seed(0)
    chosen = (torch.randn(tokens, top_k + 1) * experts / 8 + experts / 2).clamp(0, experts - 1)
    chosen = chosen.to(device(), dtype)[:, :top_k]
    order, offsets = sort_choices(chosen, experts)
    flat = chosen.flatten().tolist()
    assert order.tolist() == sorted(range(len(flat)), key=flat.__getitem__)
    counts = torch.tensor(flat).bincount(minlength=experts)
    assert offsets.tolist() == [0, *counts.cumsum(0).tolist()]


@pytest.mark.any_device
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 1, 3), (512, 8, 128), (20_001, 10, 512)])
def test_choices_are_sorted_by_expert_and_then_by_token(sizes, dtype):
    check_sort(*sizes, dtype)


@pytest.mark.parametrize("flags", FLAGS)
def test_second_derivatives(flags):
    chosen, tensors = operands(3, 2, 3, 2, 3, 2, flags, torch.float64)
    assert torch.autograd.gradgradcheck(lambda *a: ours(chosen, flags, *a), tensors, fast_mode=True)


@pytest.mark.parametrize("frozen", [{0}, {1}, {0, 1}, {1, 2}, {0, 1, 2}, {0, 1, 3}, {1, 2, 3}])
def test_any_operand_may_be_frozen(frozen):
    chosen, tensors = operands(9, 2, 4, 5, 6, 2, FLAGS[2], torch.float64)
    tensors = [each.requires_grad_(at not in frozen) for at, each in enumerate(tensors)]
    wanted = [each for each in tensors if each.requires_grad]
    losses = (f(chosen, FLAGS[2], *tensors).square().sum() for f in (ours, plain))
    torch.testing.assert_close(*(torch.autograd.grad(loss, wanted) for loss in losses))


@torch.no_grad()
def test_without_gradients_only_modes_and_meta_tensors_take_the_dispatcher():
    chosen, tensors = operands(9, 2, 4, 5, 6, 2, FLAGS[2], torch.float64)
    wanted, seen = plain(chosen, FLAGS[2], *tensors), set()

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(("function", func))
            return func(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(("operator", func))
            return func(*args, **kwargs or {})

    operator = torch.ops.overbrim.routed_linear.default
    with mock.patch.object(operator, "_op", side_effect=AssertionError):
        torch.testing.assert_close(ours(chosen, FLAGS[2], *tensors), wanted)
    for mode in Functions, Operators:
        with mode():
            torch.testing.assert_close(ours(chosen, FLAGS[2], *tensors), wanted)
    assert {("function", operator), ("operator", operator)} <= seen
    assert ours(chosen.to("meta"), FLAGS[2], *(x.to("meta") for x in tensors)).shape == wanted.shape


@pytest.mark.gpu
def test_a_kernel_for_aligned_operands_is_not_launched_on_others():
    chosen, tensors = operands(300, 3, 6, 192, 320, 16, FLAGS[2], torch.bfloat16)
    expected = results(ours, chosen, FLAGS[2], tensors)
    shifted = [x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x.detach()) for x in tensors]
    shifted = [each.requires_grad_() for each in shifted]
    for _ in range(2):
        torch.testing.assert_close(results(ours, chosen, FLAGS[2], shifted), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [FLAGS[2], FLAGS[1], FLAGS[6], FLAGS[5]])
@pytest.mark.parametrize("rank", [1, 8, 32, 64, 128])
def test_each_tile_of_an_adapter_at_a_real_size(rank, flags):
    check((2000, 4, 16, 2880, 768, rank), flags, torch.bfloat16)


@pytest.mark.gpu
def test_the_host_never_waits():
    chosen, tensors = operands(300, 3, 6, 192, 320, 16, FLAGS[2], torch.bfloat16)
    expected = results(ours, chosen, FLAGS[2], tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = results(ours, chosen, FLAGS[2], tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, found, expected))
