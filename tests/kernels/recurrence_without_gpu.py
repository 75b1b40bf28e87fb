"""Run linear attention's Triton kernels in its interpreter, or else compile them for an H100."""

import os
import warnings
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from overbrim.kernels import recurrence, short_convolution
from overbrim.ops.linear_attention import backends
from tests.kernels import test_recurrence as checks


def interpret():
    """The interpreter has no bf16."""
    for delta in (True, False):
        checks.check_scan(recurrence, delta, torch.float16, "cpu")
    checks.check_convolution(short_convolution, torch.float16, "cpu")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert backends._checked_scan(torch.device("cpu"), torch.float16, 8, 8, True) is recurrence


def compile_for_hopper():
    built, real = [], triton.JITFunction.run
    hopper = mock.Mock(get_current_device=lambda: 0)
    hopper.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    driver.set_active(hopper)

    def build(kernel, *args, warmup, **options):
        built.append(real(kernel, *args, warmup=True, **options))

    gradients, inputs = checks.scan_inputs(torch.bfloat16, "cpu", keys=128, values=128)
    with mock.patch.object(triton.JITFunction, "run", build):
        recurrence.scan_backward(*gradients, *inputs, 0.3, True)
        short_convolution.convolve_backward(*checks.convolution_inputs(torch.bfloat16, "cpu"))
    # Consumer GPUs have 99 KiB of shared memory.
    assert len(built) == 6 and max(kernel.metadata.shared for kernel in built) <= 99 << 10


if __name__ == "__main__":
    interpret() if os.environ["TRITON_INTERPRET"] == "1" else compile_for_hopper()
    print("passed")
