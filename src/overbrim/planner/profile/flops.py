"""Count the FLOPs that training needs for a token, which is what MFU is measured by."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from overbrim.planner.profile.widths import find_matmuls


def flops_per_token(roots: Iterable[nn.Module], seq_len: int = 0) -> float:
    """Count forward and backward of the matmuls in ``roots``, without recomputation.

    Of a stack of experts, only those that a token is routed to count. Attention's scores count
    if ``seq_len`` is given.
    """
    found = {module: own for root in roots for module, own in find_matmuls(root).items()}
    multiplies = 0.0
    for module, matmuls in found.items():
        # Forward and the input's gradient, and for a trained weight its own.
        trained = any(p.requires_grad and p.dim() > 1 for p in module.parameters(recurse=False))
        for matmul in matmuls:
            multiplies += (3 if trained else 2) * matmul.numel * matmul.uses
            if (attention := matmul.after_attention) is not None:
                # Two matmuls in forward and four in backward, which a causal mask halves.
                keys = min(seq_len, attention.most_keys)
                multiplies += (3 if attention.causal else 6) * attention.width * keys
    return 2 * multiplies
