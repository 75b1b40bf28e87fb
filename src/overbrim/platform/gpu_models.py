"""Common GPUs, by their makers' published figures."""

from __future__ import annotations

import re
from dataclasses import dataclass

from overbrim.errors import InvalidInput


@dataclass(frozen=True)
class GpuModel:
    name: str
    # What the driver reports, which is less than the box says where error correction takes some.
    memory_gib: float
    # Dense products in bf16 that are summed in fp32, and products in fp32 without tensor cores.
    half_teraflops: float
    single_teraflops: float
    memory_gigabytes_per_second: float
    pcie_generation: int


H100 = GpuModel("H100", 79.2, 989, 67, 3350, 5)
GPU_MODELS = (
    GpuModel("RTX 3090", 23.6, 71, 35.6, 936, 4),
    GpuModel("RTX 4090", 23.6, 165, 82.6, 1008, 4),
    GpuModel("RTX 5090", 31.4, 210, 105, 1792, 5),
    GpuModel("L4", 22.0, 121, 30.3, 300, 4),
    GpuModel("L40S", 44.4, 362, 91.6, 864, 4),
    GpuModel("A100 40GB", 39.4, 312, 19.5, 1555, 4),
    GpuModel("A100", 79.2, 312, 19.5, 2039, 4),
    H100,
    GpuModel("H200", 139.8, 989, 67, 4800, 5),
)


def find_gpu_model(name: str) -> GpuModel:
    """Take ``RTX 4090``, ``rtx-4090``, ``4090`` and ``NVIDIA GeForce RTX 4090`` alike."""

    def key(text: str) -> str:
        text = re.sub(r"nvidia|geforce|rtx|sxm\d?(?!\d)|[\W_]", "", text.lower())
        return re.sub(r"(?<=[ah]100)80gb?(hbm3)?$", "", text)

    for model in GPU_MODELS:
        if key(model.name) == key(name):
            return model
    raise InvalidInput(
        f"--gpu {name} is unknown. Choose one of: {', '.join(each.name for each in GPU_MODELS)}. "
        "For another card, name the nearest and give --device-memory."
    )
