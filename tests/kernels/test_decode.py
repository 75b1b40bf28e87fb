"""The decode kernel on a GPU. ``without_gpu.py`` runs it in Triton's interpreter."""

import pytest
import torch

from tests.kernels.decoding import LARGE_SHAPES, SHAPES, check


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", SHAPES + LARGE_SHAPES, ids=str)
def test_it_appends_and_attends(shape, dtype):
    check(shape, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fp32_keys_under_autocast(dtype):
    check(LARGE_SHAPES[0], dtype, "cuda", torch.float32)
