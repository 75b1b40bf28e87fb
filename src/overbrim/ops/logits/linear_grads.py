"""The gradients of an output layer, summed over slices of the rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

_SLICES_IN_A_SUM = 8


class LinearGrads:
    """``needs`` says which of the input, the weight and the bias need a gradient."""

    def __init__(self, hidden: Tensor, weight: Tensor, needs: Sequence[bool]) -> None:
        self._hidden, self._weight = hidden, weight
        self._for_hidden = torch.empty_like(hidden) if needs[0] else None
        self._for_weight = _SumOfMatmuls() if needs[1] else None
        self._for_bias = weight.new_zeros(len(weight), dtype=torch.float32) if needs[2] else None

    def add(self, at: slice, grad: Tensor) -> None:
        """Take the gradient of these rows of the logits. Each row must come exactly once."""
        if self._for_hidden is not None:
            torch.mm(grad, self._weight, out=self._for_hidden[at])
        if self._for_weight is not None:
            self._for_weight.add(grad.T, self._hidden[at])
        if self._for_bias is not None:
            self._for_bias += grad.sum(0, dtype=torch.float32)

    def totals(self) -> tuple[Tensor | None, ...]:
        """Return the three gradients, the bias's in fp32. Call it once."""
        for_weight = None if self._for_weight is None else self._for_weight.total()
        return self._for_hidden, for_weight, self._for_bias


class _SumOfMatmuls:
    """A few terms are summed in their own dtype, and those sums in fp32."""

    def __init__(self) -> None:
        self._recent: Tensor | None = None
        self._earlier: Tensor | None = None
        self._terms = 0

    def add(self, a: Tensor, b: Tensor) -> None:
        if self._recent is None:
            self._recent = a @ b
        elif self._terms % _SLICES_IN_A_SUM or a.dtype == torch.float32:
            self._recent.addmm_(a, b)
        else:
            recent = self._recent
            self._earlier = recent.float() if self._earlier is None else self._earlier.add_(recent)
            torch.mm(a, b, out=recent)
        self._terms += 1

    def total(self) -> Tensor | None:
        if self._earlier is not None and self._recent is not None:
            self._recent.copy_(self._earlier.add_(self._recent))
        return self._recent
