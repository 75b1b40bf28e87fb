"""Run the Triton kernels in its interpreter, or else compile them for an H100."""

import itertools
import os
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from overbrim.kernels import gpu, gpu_dequantize
from tests.kernels import coded, decoding
from tests.kernels.blocks import CODECS, assert_same_bits, random_blocks

POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.int16: "*i16",
    torch.uint8: "*u8",
}


def interpret(dtype, lead, is_coded):
    from overbrim.kernels import host

    results = (coded.run(each.adam, dtype, lead, coded=is_coded) for each in (gpu, host))
    coded.assert_same(*results)


def compile_for_hopper(dtype, lead, is_coded):
    kernel, built = gpu._adam_coded if is_coded else gpu._adam, []

    def build(*values, grid, warmup, enable_fp_fusion, **constants):
        if built:
            return
        signature = dict.fromkeys(kernel.arg_names, "constexpr")
        for name, value in zip(kernel.arg_names, values, strict=False):
            if name == "lead" and value == 1:  # As a launch would specialise it.
                constants[name] = 1
            elif isinstance(value, torch.Tensor):
                signature[name] = POINTERS[value.dtype]
            else:
                assert isinstance(value, float) or -(2**31) <= value < 2**31
                signature[name] = "fp32" if isinstance(value, float) else "i32"
        source, options = (
            ASTSource(kernel, signature, constants),
            {"enable_fp_fusion": enable_fp_fusion},
        )
        built.append(triton.compile(source, GPUTarget("cuda", 90, 32), options))

    with mock.patch.object(kernel, "run", build):
        coded.run(gpu.adam, dtype, lead, coded=is_coded)
    assert built[0].asm["cubin"] and "fma." not in built[0].asm["ptx"]


def interpret_dequantize(codec):
    packed = random_blocks(codec, 9000)
    wanted = codec.values(packed, torch.float32)
    into = torch.full((len(wanted) + 64,), 7.0)
    gpu.dequantize(codec, packed, into[:-64])
    assert_same_bits(into[:-64], wanted)
    assert (into[-64:] == 7).all()


def compile_dequantize(codec, dtype=torch.bfloat16):
    """Return the kernel, built for aligned tensors."""
    launcher, _, options = gpu_dequantize._launch(codec, torch.device("cpu"))
    kernel, values = launcher._kernel, dict(options)
    warps = values.pop("num_warps")
    types = {"packed": "*i32", "weights": POINTERS[dtype], "blocks": "i32", "levels": "*fp32"}
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    pointers = (at for at in (0, 1) if not kernel.params[at].do_not_specialize_on_alignment)
    aligned = {(at,): [["tt.divisibility", 16]] for at in pointers}
    source = ASTSource(kernel, signature, values, aligned)
    built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})
    assert built.metadata.shared == 0 and "st.global.v" in built.asm["ptx"]
    return built


if __name__ == "__main__":
    check = interpret if os.environ["TRITON_INTERPRET"] == "1" else compile_for_hopper
    for codec in CODECS:
        (interpret_dequantize if check is interpret else compile_dequantize)(codec)
    for shape in decoding.SHAPES if check is interpret else ():
        decoding.check(shape, torch.float32, "cpu")
    layouts = [(0, False), (0, True), (1, True), (100, True)]
    cases = list(itertools.product((torch.float32, torch.bfloat16), layouts))
    for dtype, layout in cases:
        check(dtype, *layout)
    print(len(cases), "passed")
