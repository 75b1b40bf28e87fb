"""diffusers' Flux transformer: the model, a batch, its loss and its FLOPs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.bench.workloads import Workload

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
_GUIDANCE = 3.5


def build_model(workload: Workload, dtype: torch.dtype) -> Any:
    from diffusers import FluxTransformer2DModel

    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return FluxTransformer2DModel(**workload.shape.fields)
    finally:
        torch.set_default_dtype(default_dtype)


def random_batches(workload: Workload, dtype: torch.dtype) -> list[dict[str, Tensor]]:
    """Return a step's micro-batches on the CPU: square images, their prompts and targets."""
    fields, rows = workload.shape.fields, workload.batch_size
    side = torch.arange(math.isqrt(workload.seq_len - workload.text_len), dtype=torch.float32)
    places = torch.cartesian_prod(torch.zeros(1), side, side)
    generator = torch.Generator().manual_seed(0)

    def noise(*sizes: int) -> Tensor:
        return torch.randn(rows, *sizes, generator=generator).to(dtype)

    return [
        {
            "hidden_states": noise(len(places), fields["in_channels"]),
            "encoder_hidden_states": noise(workload.text_len, fields["joint_attention_dim"]),
            "pooled_projections": noise(fields["pooled_projection_dim"]),
            "timestep": noise().sigmoid(),
            "guidance": torch.full((rows,), _GUIDANCE),
            "img_ids": places,
            "txt_ids": torch.zeros(workload.text_len, 3),
            "target": noise(len(places), fields["in_channels"]),
        }
        for _ in range(workload.micro_batches)
    ]


def model_inputs(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in batch.items() if name != "target"}


def loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    predicted = model(**model_inputs(batch)).sample
    return nn.functional.mse_loss(predicted.float(), batch["target"].float())


def flops_per_token(workload: Workload) -> float:
    """Count forward and backward of the frozen blocks' matmuls and attention.

    A count of the weights would be too high: a double block has a set each for image and text
    tokens, and the modulations run once for each image.
    """
    fields = workload.shape.fields
    width = fields["num_attention_heads"] * fields["attention_head_dim"]
    # In either kind of block, a token meets 12 x width x width weights, in forward and in backward.
    # Attention has two matmuls in forward and four in backward.
    multiplies = 2 * 12 * width * width + 6 * width * workload.seq_len
    return 2.0 * multiplies * (fields["num_layers"] + fields["num_single_layers"])
