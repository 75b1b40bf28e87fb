"""Linear attention's kernels against their definitions, a token at a time in fp64."""

import pytest
import torch
import torch.nn.functional as F

from overbrim.kernels import recurrence_torch

# Sequences start inside a chunk, at its start, and in the last one, which is not whole.
LENGTHS = (150,), (5, 59, 1, 70, 15)
POSITIONS = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in LENGTHS]).int()


def by_token(q, k, v, g, beta, positions, scale, delta):
    q, k = (x.repeat_interleave(v.size(2) // x.size(2), 2)[..., None] for x in (q, k))
    state, outputs = 0 * k[:, 0] * v[:, 0, :, None], []
    for t in range(v.size(1)):
        state = state * (g[:, t].exp() * (positions[:, t, None] > 0))[..., None, None]
        update = beta[:, t, :, None] * (v[:, t] - delta * (k[:, t] * state).sum(2))
        state = state + k[:, t] * update[:, :, None]
        outputs.append(scale * (q[:, t] * state).sum(2))
    return torch.stack(outputs, 1), state


def by_sequence(x, weight, bias):
    def convolve(part):
        return F.conv1d(F.pad(part.T, (3, 0)), weight[:, None], bias, groups=len(bias)).T

    rows = (row.split(lengths) for row, lengths in zip(x, LENGTHS, strict=True))
    return F.silu(torch.stack([torch.cat([convolve(part) for part in row]) for row in rows]))


def scan_inputs(dtype, device, keys=24, values=72):
    torch.manual_seed(0)
    wide, shape = torch.promote_types(dtype, torch.float32), POSITIONS.shape
    q, k = (F.normalize(torch.randn(*shape, 1, keys) + 0.3, dim=-1).to(device, dtype) for _ in "qk")
    v, d_out = (torch.randn(*shape, 2, values).to(device, dtype) for _ in range(2))
    g, beta = (torch.rand(*shape, 2).to(device, wide) * factor for factor in (-0.05, 2))
    d_state = torch.randn(2, 2, keys, values).to(device, wide)
    return (d_out, d_state), (q, k, v, g, beta, POSITIONS.to(device))


def convolution_inputs(dtype, device):
    torch.manual_seed(0)
    shapes = (*POSITIONS.shape, 136), (*POSITIONS.shape, 136), (136, 4), (136,)
    return *(torch.randn(shape).to(device, dtype) for shape in shapes), POSITIONS.to(device)


def _assert_within_roundings(found, expected, dtype):
    for x, y in zip(found, expected, strict=True):
        assert (
            x.is_contiguous() and (x - y).norm() < max(2 * torch.finfo(dtype).eps, 1e-12) * y.norm()
        )


def check_scan(kernels, delta, dtype, device, **sizes):
    gradients, inputs = scan_inputs(dtype, device, **sizes)
    exact = [x.double().requires_grad_() for x in inputs[:5]]
    outputs = by_token(*exact, inputs[5], 0.3, delta)
    expected = *outputs, *torch.autograd.grad(outputs, exact, [x.double() for x in gradients])
    inputs = *(x.detach() for x in inputs), 0.3, delta
    found = *kernels.scan(*inputs), *kernels.scan_backward(*gradients, *inputs)
    _assert_within_roundings(found, expected, dtype)
    # Not even a rounding error passes from a sequence to those before it.
    gradients[0][1, :65] = 0
    assert not any(x[1, :65].any() for x in kernels.scan_backward(*gradients, *inputs))


def check_convolution(kernels, dtype, device):
    d_out, *inputs = convolution_inputs(dtype, device)
    found = kernels.convolve(*inputs), *kernels.convolve_backward(d_out, *inputs)
    exact = [x.double().requires_grad_() for x in inputs[:3]]
    output = by_sequence(*exact)
    expected = output, *torch.autograd.grad(output, exact, d_out.double())
    _assert_within_roundings(found, expected, dtype)


@pytest.mark.parametrize("delta", [True, False])
def test_the_chunked_scan(delta):
    check_scan(recurrence_torch, delta, torch.float64, "cpu")


def test_the_convolution():
    check_convolution(recurrence_torch, torch.float64, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_triton_kernels(dtype):
    from overbrim.kernels import recurrence, short_convolution

    check_convolution(short_convolution, dtype, "cuda")
    for delta, keys, values in ((True, 128, 128), (True, 96, 192), (False, 128, 64), (True, 8, 8)):
        check_scan(recurrence, delta, dtype, "cuda", keys=keys, values=values)
