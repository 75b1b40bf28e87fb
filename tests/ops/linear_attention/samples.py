"""Inputs for the scans, and their errors beside those of Transformers' own code."""

import inspect

import torch
import torch.nn.functional as F
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5

from overbrim.ops.linear_attention import functions, stock

RESULTS = ("output", "state", "dq", "dk", "dv", "dg", "d_beta")
# The mean of -g, and the part that all keys have in common.
REGIMES = {
    "strong": (8.0, 0.0),
    "weak": (0.002, 0.0),
    "correlated": (0.002, 2.0),
    "mixed": (0.3, 0.7),
}


def own_code(file, name):
    return inspect.unwrap(stock._decorated(getattr(file, name)))


def delta_rule(function, q, k, v, g, beta):
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return function(q, k, v, g=g, beta=beta, **options)


def state_space_scan(function, q, k, v, g, beta):
    options = {"chunk_size": 32, "D": g.new_ones(v.size(2)), "return_final_states": True}
    return function(v, beta, g.mean((0, 1)), k, q, **options)


SCANS = {
    "delta": (delta_rule, functions.delta_rule, modeling_qwen3_5, "torch_chunk_gated_delta_rule"),
    "mamba": (state_space_scan, functions.state_space_scan, modeling_mamba2, "mamba2_chunk_scan"),
}


def sample(regime, shape, dtype, device):
    (rows, length, heads, keys, values), (decay, common) = shape, REGIMES[regime]
    torch.manual_seed(0)
    q, k = torch.randn(2, rows, length, heads, keys) + common * torch.randn(heads, keys)
    g = -2 * decay * torch.rand(rows, length, heads)
    beta, v = (2 * torch.randn_like(g)).sigmoid(), F.silu(torch.randn(rows, length, heads, values))
    return [x.to(device, torch.float32 if x is g else dtype) for x in (q, k, v, g, beta)]


def results(call, function, inputs, autocast=None):
    """Return the output, the last state, and the inputs' gradients."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    with torch.autocast(inputs[0].device.type, autocast, enabled=autocast is not None):
        output, state = call(function, *inputs)
    torch.manual_seed(1)
    d_output = torch.randn(output.shape).bfloat16().to(output)
    return [output.detach(), state.detach(), *torch.autograd.grad(output, inputs, d_output)]


def errors(kind, regime, shape, dtype, device):
    """Return our relative errors, and those of the model's own code under autocast."""
    call, ours, file, name = SCANS[kind]
    inputs, own = sample(regime, shape, dtype, device), own_code(file, name)
    exact = results(call, own, [x.float() for x in inputs])
    found = (
        results(call, lambda *args, **kwargs: ours(None, *args, **kwargs), inputs),
        results(call, own, inputs, dtype),
    )
    return [
        [float((x - y).norm() / y.norm().clamp(1e-30)) for x, y in zip(each, exact, strict=True)]
        for each in found
    ]
