"""The speeds of GPUs: common ones by their published figures, others by their properties."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch

from overbrim.errors import InvalidInput


@dataclass(frozen=True)
class GpuModel:
    name: str
    # What the driver reports, which is less than the nominal size where ECC takes some.
    memory_gib: float
    # Dense bf16 matmuls that accumulate in fp32, and matmuls in fp32 without tensor cores.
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


def _normalized(name: str) -> str:
    """Make ``RTX 4090``, ``rtx-4090``, ``4090`` and ``NVIDIA GeForce RTX 4090`` equal."""
    name = re.sub(r"nvidia|geforce|rtx|sxm\d?(?!\d)|[\W_]", "", name.lower())
    return re.sub(r"(?<=[ah]100)80gb?(hbm3)?$", "", name)


_BY_NAME = {_normalized(model.name): model for model in GPU_MODELS}
# From each compute capability on: the FLOPs of one multiprocessor in a cycle, in half precision
# and in fp32, and the usual generation of PCIe. GeForce cards reach half of the first figure.
_ARCHITECTURES = {
    (0, 0): (256, 256, 3),
    (7, 0): (1024, 128, 3),
    (8, 0): (2048, 128, 4),
    (8, 6): (1024, 256, 4),
    (9, 0): (4096, 256, 5),
    (10, 0): (8192, 256, 5),
    (12, 0): (1024, 256, 5),
}


def model_at(where: torch.device) -> GpuModel:
    """Return the card of a device: by its name, or else from its properties. A CPU gets an H100."""
    if where.type != "cuda":
        return H100
    card = torch.cuda.get_device_properties(where)
    if (known := _BY_NAME.get(_normalized(card.name))) is not None:
        return known
    nearest = max(each for each in _ARCHITECTURES if each <= (card.major, card.minor))
    half, single, pcie = _ARCHITECTURES[nearest]
    half //= 2 if "GeForce" in card.name else 1
    # Clocks are in kHz, and memory transfers twice in a cycle. Some drivers report no clock.
    teracycles = card.multi_processor_count * (getattr(card, "clock_rate", 0) or 1.5e6) / 1e9
    bits = getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0)
    memory = 2 * bits / 8e6 or 500
    flops = half * teracycles, single * teracycles
    return GpuModel(card.name, card.total_memory / 2**30, *flops, memory, pcie)


def find_gpu_model(name: str) -> GpuModel:
    """Return the listed card of this name, or raise ``InvalidInput``."""
    if (known := _BY_NAME.get(_normalized(name))) is not None:
        return known
    raise InvalidInput(
        f"--gpu {name} is unknown. Choose one of: {', '.join(each.name for each in GPU_MODELS)}. "
        "For another card, name the nearest and give --device-memory."
    )
