import pytest
import torch

from overbrim.kernels import fallback, kernels_for
from overbrim.kernels.coefficients import adam_coefficients
from overbrim.kernels.split import join, split

NAN, INF = float("nan"), float("inf")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SETTINGS = {
    "adamw": (torch.optim.AdamW, {"weight_decay": 0.1}),
    "adam": (torch.optim.Adam, {}),
    "l2_maximize": (torch.optim.Adam, {"weight_decay": 0.1, "maximize": True}),
}


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("setting", SETTINGS)
def test_kernel_follows_float64_adam(where, dtype, setting):
    torch.manual_seed(0)
    start = torch.randn(5003)
    start[:4] = torch.tensor([NAN, INF, -INF, 0.0])
    reference = start.double().requires_grad_()
    kind, options = SETTINGS[setting]
    optimizer = kind([reference], lr=1e-2, **options)

    master = start.to(where, copy=True)
    weights, rest = split(master) if dtype == torch.bfloat16 else (master, None)
    first, second = torch.zeros_like(master), torch.zeros_like(master)
    for step in range(1, 8):
        grad = torch.randn(len(start)).to(dtype)
        grad[10] = 0
        if step == 3:
            grad[4:7] = torch.tensor([NAN, INF, -INF])
        reference.grad = grad.double() * 0.5
        optimizer.step()
        coefficients = adam_coefficients(optimizer.param_groups[0], step, 0.5)
        kernels_for(master).adam(weights, rest, grad.to(where), first, second, coefficients)

    close = {"rtol": 2e-6, "atol": 2e-7, "equal_nan": True}
    master = weights if rest is None else join(weights, rest)
    torch.testing.assert_close(master.cpu().double(), reference.detach(), **close)
    state = optimizer.state[reference]
    torch.testing.assert_close(first[7:].cpu().double(), state["exp_avg"][7:], **close)
    torch.testing.assert_close(second[7:].cpu().double(), state["exp_avg_sq"][7:], **close)
    assert weights[[0, 4, 5, 6]].isnan().all()
    if rest is not None:
        assert torch.equal(weights.view(torch.int16), split(master)[0].view(torch.int16))


@pytest.mark.parametrize("where", DEVICES)
def test_split_is_exact_and_rounds_to_nearest(where):
    bits = torch.randint(-(2**31), 2**31, (100_000,), generator=torch.Generator().manual_seed(0))
    values = bits.int().view(torch.float32)
    values = values[values.isfinite() & (values.abs() > 1e-38)]
    values = torch.cat([values, torch.tensor([0.0, -0.0, INF, -INF, 3.4028234e38])]).to(where)
    weights, rest = split(values)
    assert torch.equal(join(weights, rest).view(torch.int32), values.view(torch.int32))
    no_tie = rest != -(2**15)
    assert torch.equal(weights[no_tie], values.bfloat16()[no_tie])


def test_every_nan_stays_a_nan():
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    weights, rest = split(nans)
    assert weights.isnan().all() and join(weights, rest).isnan().all()


@pytest.mark.parametrize("where", DEVICES)
def test_weight_edited_to_zero_forgets_its_remainder(where):
    weights, rest = split(torch.randn(64, device=where))
    weights.zero_()
    assert not join(weights, rest).any()
    zeros = torch.zeros(64, device=where)
    coefficients = adam_coefficients(torch.optim.Adam([zeros]).param_groups[0], 1, 1.0)
    kernels_for(zeros).adam(weights, rest, zeros.bfloat16(), zeros, zeros.clone(), coefficients)
    assert not join(weights, rest).any()


@pytest.mark.parametrize("where", DEVICES)
def test_fingerprint_sees_signs_order_and_single_bits(where):
    values = torch.randn(20_000, device=where).bfloat16()
    nudged = values.clone()
    nudged.view(torch.int16)[-1] ^= 1
    variants = [values, -values, values.roll(2), nudged, values.clone()]
    prints = [int(kernels_for(values).fingerprint(each)) for each in variants]
    assert len(set(prints)) == 4 and prints[0] == prints[-1]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("numel", [0, 1, 40_001])
def test_a_flag_makes_all_values_nan_or_none(where, dtype, numel):
    memory = torch.ones(numel + 2, dtype=dtype, device=where)
    for kernels in (kernels_for(memory), fallback):
        values = memory.fill_(1)[1:-1]
        kernels.fill_nan_if(values, torch.tensor(False, device=where))
        assert (memory == 1).all()
        kernels.fill_nan_if(values, torch.tensor(True, device=where))
        assert values.isnan().all() and memory[0] == memory[-1] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("setting", SETTINGS)
def test_gpu_and_host_kernels_agree_bit_for_bit(setting):
    kind, options = SETTINGS[setting]
    group = kind([torch.zeros(1)], **options).param_groups[0]
    start, grads, results = torch.randn(50_000), torch.randn(3, 50_000).bfloat16(), []
    for where in ("cpu", "cuda"):
        weights, rest = split(start.to(where))
        first, second = torch.zeros(2, len(start), device=where)
        for step, grad in enumerate(grads.to(where), start=1):
            coefficients = adam_coefficients(group, step, 0.3)
            kernels_for(first).adam(weights, rest, grad, first, second, coefficients)
        results.append(torch.stack([join(weights, rest), first, second]).cpu())
    assert torch.equal(*results)
