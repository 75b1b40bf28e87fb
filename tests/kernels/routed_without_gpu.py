"""Run the grouped matmuls' Triton kernels in its interpreter, or else compile them for an H100."""

import os
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

from overbrim.kernels import routed_gpu
from overbrim.ops.experts import linear
from tests.ops.experts.test_linear import FLAGS, check, check_sort, operands, ours, results


def compile_for_hopper(sizes, flags):
    """Return the kernels of a forward and backward, and check that a second one launches alike.

    The first goes through Triton's own search, and the second must not.
    """
    launches = []

    def record(kernel, *args):
        shown = [(x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in args]
        launches.append((kernel, shown[:6], shown[7:]))  # Between them is a new object each time.

    hopper = mock.Mock(get_current_device=lambda: 0, get_current_stream=lambda device: 7)
    hopper.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    chosen, tensors = operands(*sizes, flags, torch.bfloat16)
    driver.set_active(hopper)
    with mock.patch.multiple(CompiledKernel, run=record, _init_handles=mock.DEFAULT):
        routing = routed_gpu.sort(chosen.flatten(), sizes[2])
        assert launches.pop()[0].asm["cubin"]
        with mock.patch.object(routed_gpu, "sort", return_value=routing):
            results(ours, chosen, flags, tensors)
            count = len(launches)
            with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError):
                results(ours, chosen, flags, tensors)
    assert count and launches[:count] == launches[count:]
    return [kernel for kernel, *_ in launches]


if __name__ == "__main__":
    with (
        mock.patch.object(linear, "_kernels", lambda x: routed_gpu),
        mock.patch.object(routed_gpu, "_processors", lambda where: (2, 227 << 10)),
    ):
        if os.environ["TRITON_INTERPRET"] == "1":
            check_sort(2500, 2, 3, torch.int64)
            check((90, 2, 3, 40, 70, 3), FLAGS[2], torch.float32)
            check((90, 2, 3, 128, 264, 40), FLAGS[5], torch.float16)
        else:
            for kernel in compile_for_hopper((64, 2, 4, 128, 256, 0), FLAGS[2]):
                assert "wgmma" in kernel.asm["ptx"] and kernel.metadata.shared <= 227 << 10
    print("passed")
