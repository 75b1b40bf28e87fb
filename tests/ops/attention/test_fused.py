"""Our attention operator against dense attention in plain PyTorch."""

import math
from unittest import mock

import pytest
import torch

from overbrim.ops.attention import fused, sequences, tiles
from overbrim.platform.torch_private import meta_ops
from tests.support.training_cases import device

LENGTH = 37
STARTS = {"whole rows": [0, 37, 74], "packed": [0, 1, 20, 37, 41, 42, 74]}


def small_tiles(numel=2 * 4 * 4 * 8):
    sizes = {"_CPU_TILE_NUMEL": numel, "_GPU_TILE_NUMEL": numel, "_LEAST_HEIGHT": 4}
    return mock.patch.multiple(tiles, **sizes)


def _inputs(dtype, size=8, value_size=8):
    torch.manual_seed(0)
    shapes = (2, LENGTH, 4, size), (2, LENGTH, 2, size), (2, LENGTH, 2, value_size), (4,)
    return [torch.randn(shape, device=device()).to(dtype).requires_grad_() for shape in shapes]


def _layout(name, window):
    starts = torch.tensor(STARTS[name], device=device())
    return sequences.Sequences.of(starts, int(starts.diff().max()), window, None, (2, LENGTH))


def _dense(layout, query, key, value, scale, sinks=None):
    query, key, value = (x.repeat_interleave(4 // x.size(2), 2) for x in (query, key, value))
    scores = query.transpose(1, 2) @ key.permute(0, 2, 3, 1) * scale
    scores = scores.masked_fill(~sequences.dense_mask(layout, 2, LENGTH), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(4, 1, 1).expand(2, 4, LENGTH, 1)], 3)
    return (scores.softmax(3)[..., :LENGTH] @ value.transpose(1, 2)).transpose(1, 2)


def _ours(*args):
    return sequences.attend(*args, eager=True)


def _results(attend, layout, inputs, **options):
    output = attend(layout, *inputs[:3], 0.3, *inputs[3:])
    weights = torch.linspace(0, 99, output.numel(), device=device()).sin().view(output.shape)
    return output, *torch.autograd.grad((output * weights).square().sum(), inputs, **options)


@pytest.mark.any_device
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 1, 6, 19])
@pytest.mark.parametrize("name", STARTS)
def test_tiles_equal_dense_attention(name, window, has_sinks):
    layout, inputs = _layout(name, window), _inputs(torch.float64, 6, 3)[: 3 + has_sinks]
    with small_tiles():
        torch.testing.assert_close(*(_results(f, layout, inputs) for f in (_ours, _dense)))


@pytest.mark.any_device
@pytest.mark.parametrize("size", [64, 512])  # On a GPU, the first runs flash attention.
@pytest.mark.parametrize(("name", "window"), [("whole rows", None), ("packed", 6)])
def test_bf16_is_as_near_to_fp32_as_dense_attention(name, window, size):
    layout, inputs = _layout(name, window), _inputs(torch.bfloat16, size, size)
    with torch.no_grad():
        inputs[0] *= size**-0.25
    exact = _results(_dense, layout, [x.float() for x in inputs])
    with small_tiles(), torch.autocast(device().type, torch.bfloat16):
        rounded = [_results(f, layout, inputs) for f in (_ours, _dense)]
    errors = [[(x - e).norm() / e.norm() for x, e in zip(r, exact, strict=True)] for r in rounded]
    # The sinks' four gradients are too few to compare two errors. Allow two roundings.
    assert errors[0].pop() < 2 * torch.finfo(torch.bfloat16).eps
    assert all(ours < 1.5 * stock for ours, stock in zip(*errors, strict=False))


@pytest.mark.any_device
def test_far_sinks_and_scores_stay_finite():
    layout, inputs = _layout("packed", None), _inputs(torch.float64)
    with torch.no_grad():
        inputs[0] *= 1e3
        inputs[3].copy_(torch.tensor([-math.inf, -1e4, 1e4, 0]))
    with small_tiles():
        torch.testing.assert_close(*(_results(f, layout, inputs) for f in (_ours, _dense)))


@pytest.mark.any_device
@pytest.mark.parametrize("count", [3, 4])
def test_it_has_a_second_derivative(count):
    layout, inputs = _layout("packed", 6), _inputs(torch.float64)[:count]
    found = []
    for attend in (_ours, _dense):
        grads = _results(attend, layout, inputs, create_graph=True)[1:]
        found.append(torch.autograd.grad(sum(x.square().sum() for x in grads), inputs))
    torch.testing.assert_close(*found)


@pytest.mark.any_device
def test_the_operator_keeps_torchs_rules():
    layout = _layout("packed", 6)
    settings = layout.starts, layout.window_value, 32, 0.3, False
    torch.library.opcheck(fused.attention, (*_inputs(torch.float32), *settings))


class _Charged(meta_ops.TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.flops += meta_ops.counted_flops(op, args, kwargs or {}, result)
        return result


def test_a_window_lowers_the_forecast_cost():
    flops = []
    for window in (None, 128):
        query = torch.empty(1, 4096, 4, 64, dtype=torch.bfloat16, device="meta").requires_grad_()
        starts = torch.empty(2, device="meta")
        layout = sequences.Sequences.of(starts, 4096, window, None, (1, 4096))
        with _Charged() as counter:
            _ours(layout, query, query, query, None).sum().backward()
        flops.append(counter.flops)
    causal = 7 * 4096**2 * 4 * 64  # Seven matmuls, each over half of the scores.
    assert causal < flops[0] < 4 * causal and flops[1] < flops[0] / 3
