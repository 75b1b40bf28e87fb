import math

import pytest
import torch

from overbrim.memory.norms import norms


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_norms_in_blocks_equal_those_in_fp64(dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(numel).to(dtype) for numel in (0, 5, 1 << 18, (3 << 18) + 7)]
    expected = torch.stack([tensor.double().norm() for tensor in tensors]).float()
    torch.testing.assert_close(norms(tensors, torch.float32), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_value_that_is_not_finite_shows_in_its_norm_alone(value):
    tensors = list(torch.ones(2, 3 << 18, dtype=torch.bfloat16))
    tensors[0][-1] = value
    assert norms(tensors, torch.float32).isfinite().tolist() == [False, True]
