"""The share of the device's matrix speed that training reaches, also known as MFU."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from overbrim.engine import choose_precision
from overbrim.platform import gpu_rates

# A CPU reaches its speed on small matrices, and takes long over large ones.
_MATRIX_SIZES = {"cpu": 256, "cuda": 2048}


@dataclass(frozen=True)
class Utilization:
    flops_per_token: float
    peak_flops_per_second: float
    device_name: str

    @staticmethod
    def measure(model: Any, precision: str, device: torch.device, ranks: int) -> Utilization:
        """Call it before ``prepare``, which fills the device."""
        peak = ranks * _matmul_speed(device, choose_precision(precision, device))
        return Utilization(_flops_per_token(model), peak, "GPU" if device.type == "cuda" else "CPU")

    def describe(self, tokens_per_second: float) -> str:
        share = tokens_per_second * self.flops_per_token / self.peak_flops_per_second
        return f"{share:.0%} of the {self.device_name}'s speed"


@functools.cache
def _matmul_speed(device: torch.device, dtype: torch.dtype) -> float:
    tries = range(3 if device.type == "cpu" else 1)  # Other processes interrupt a CPU.
    size = _MATRIX_SIZES[device.type]
    return max(gpu_rates.matmul_flops_per_second(device, dtype, size) for _ in tries)


def _flops_per_token(model: Any) -> float:
    """Count products with weights. Attention and recomputation are left out."""
    config = model.config.get_text_config()
    layers = (*model.get_decoder().modules(), model.get_output_embeddings())
    matrices = {
        id(param): (param, "Experts" in type(layer).__name__)
        for layer in layers
        if layer is not None and not isinstance(layer, torch.nn.Embedding)
        for param in layer.parameters(recurse=False)
        if param.ndim > 1
    }
    total = 0.0
    for param, routed in matrices.values():
        used = getattr(config, "num_experts_per_tok", None) if routed and param.ndim == 3 else None
        # Forward and the input's gradient, and for a trained weight its own.
        products = 3 if param.requires_grad else 2
        total += 2 * products * param.numel() * (used / len(param) if used else 1)
    return total
