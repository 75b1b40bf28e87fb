"""Our scans against Transformers' functions, and the check of a kernel before its first use."""

from types import SimpleNamespace

import pytest
import torch

from overbrim.kernels import recurrence_torch
from overbrim.ops.linear_attention import backends, functions
from tests.ops.linear_attention import samples
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device


@pytest.mark.parametrize("regime", samples.REGIMES)
def test_the_delta_rule_in_bf16_is_as_close_as_under_autocast(regime):
    ours, own = samples.errors("delta", regime, (1, 333, 4, 128, 128), torch.bfloat16, device())
    assert all(x <= y for x, y in zip(ours, own, strict=True)), (samples.RESULTS, ours, own)


@pytest.mark.parametrize("heads", [2, 8])
@pytest.mark.parametrize("regime", samples.REGIMES)
def test_mamba_in_bf16_is_within_a_few_roundings(regime, heads):
    # A's gradient is one sum for each head. With two, its terms nearly cancel.
    ours, _ = samples.errors("mamba", regime, (1, 150, heads, 256, 64), torch.bfloat16, device())
    assert max(ours) < torch.finfo(torch.bfloat16).eps


def test_calls_that_we_do_not_cover_are_left_to_the_model():
    q, k, v, g, beta = samples.sample("weak", (1, 6, 2, 8, 8), torch.float32, device())
    covered = {"use_qk_l2norm_in_kernel": True}
    assert functions.delta_rule(None, q, k, v, g, beta, **covered)[0].shape == v.shape
    for change in (
        {"use_qk_l2norm_in_kernel": False},
        {"initial_state": v.new_ones(1, 2, 8, 8)},
        {"cu_seqlens": torch.tensor([0, 2, 6])},
    ):
        assert functions.delta_rule(None, q, k, v, g, beta, **covered | change) is None
    x, weight = v.new_ones(1, 8, 6), v.new_ones(8, 4)
    assert functions.convolution(None, x, weight, activation="silu", dilation=2) is None


@pytest.mark.parametrize(
    ("change", "cause"), [(lambda x: 1.1 * x, "other results"), (lambda x: x[9], "IndexError")]
)
def test_a_kernel_that_fails_its_check_is_not_used(change, cause):
    inputs = torch.randn(1, 5, 3), torch.randn(3, 4), torch.randn(3), torch.arange(5)[None]
    faulty = SimpleNamespace(convolve=lambda *args: change(recurrence_torch.convolve(*args)))
    with pytest.warns(UserWarning, match=cause):
        assert backends._checked(faulty, lambda m: [m.convolve(*inputs)]) is recurrence_torch
