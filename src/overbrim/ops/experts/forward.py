"""The forward of a layer of experts, as plain data and code that ``torch.compile`` can trace.

The classes have named methods, since Dynamo would tie its graph to one callable object.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from overbrim.kernels.routed import Routing
from overbrim.ops.experts.adapters import left_and_right
from overbrim.ops.experts.linear import plain_linear, routed_linear, sort_choices


@dataclass
class Projection:
    """One stack of experts, with its bias and its adapters, for one call."""

    weights: Tensor | None
    key: Tensor | None  # see ``stacks.key_of``; it stands for ``weights`` that are None
    shape: tuple[int, ...]
    dtype: torch.dtype
    transposed: bool  # the stack is experts x inputs x outputs
    bias: Tensor | None
    adapters: list[tuple[Tensor, Tensor, float, bool]]  # results of ``adapters.factors``

    def apply(self, x: Tensor, routing: Routing, shares: Tensor | None, first: bool) -> Tensor:
        """Project tokens to rows if ``first``, and else rows to rows.

        Given each row's routing weight in ``shares``, return the weighted sum for each token.
        """
        sums, x = shares is not None, x.to(self.dtype)
        shares = None if shares is None else shares.to(self.dtype)
        # Weighting the input spares backward the outputs of each row, which are wider.
        x = x if shares is None else x * shares
        operands = x, self.weights, self.key, *self._down_and_up()
        width = self.shape[2 if self.transposed else 1]
        out = routed_linear(*operands, *routing, width, self.transposed, first, sums)[0]
        if self.bias is None:
            return out
        # As a matmul, a bias has its gradient summed in fp32 and in a fixed order.
        column = x.new_ones(routing.order.size(0), 1) if shares is None else shares
        return out + plain_linear(column, self.bias.to(self.dtype)[..., None], routing, False, sums)

    def _down_and_up(self) -> tuple[Tensor | None, Tensor | None]:
        """Join the adapters into one of their total rank."""
        if not self.adapters:
            return None, None
        pairs = [left_and_right(self.shape[0], *adapter) for adapter in self.adapters]
        left, right = pairs[0]
        if len(pairs) > 1:
            left, right = torch.cat([p[0] for p in pairs], 2), torch.cat([p[1] for p in pairs], 1)
        left, right = left.to(self.dtype), right.to(self.dtype)
        return (left.mT, right.mT) if self.transposed else (right, left)


def activate(experts: Any, rows: Tensor) -> Tensor:
    """Apply the model's own code between the two projections."""
    return experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)


@dataclass
class RoutedForward:
    """Equals Transformers' ``grouped_mm`` forward of ``experts``, under peft's wrappers."""

    experts: Any
    up: Projection
    down: Projection

    def run(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        count, top_k = self.up.shape[0], top_k_index.size(-1)
        # Some routers also choose numbers past the last expert, which stand for none.
        shares = top_k_weights.masked_fill(top_k_index >= count, 0)
        chosen = top_k_index.clamp(0, count - 1)
        order, offsets = sort_choices(chosen, count)
        routing, shares = Routing(order, offsets, top_k), shares.flatten().gather(0, order)[:, None]
        rows = activate(self.experts, self.up.apply(hidden_states, routing, None, True))
        if not getattr(self.experts, "has_post_expert_norm", False):
            return self.down.apply(rows, routing, shares, False).to(hidden_states.dtype)
        rows = self.down.apply(rows, routing, None, False)
        rows = self.experts._apply_post_expert_norm(rows, chosen.flatten()[order]) * shares
        by_choice = torch.empty_like(rows).index_copy(0, order, rows)
        return by_choice.unflatten(0, (-1, top_k)).sum(1).to(hidden_states.dtype)
