"""Grouped matmuls on the rows that a router sent to each expert, in torch's own operators.

``routed_gpu`` has the same functions in Triton. The matmuls here read the offsets on the host, so
they serve a CPU, and a GPU only in fp64 or without Triton.

Note [Routed rows]
A router makes ``top_k`` choices for each token, numbered ``token * top_k + k``. A *row* is a choice
in the order of the experts: row ``s`` is choice ``order[s]``, and expert ``e`` has the rows from
``offsets[e]`` to ``offsets[e + 1]``. An operand that has a line for each token is read through
``order``, so tokens are never copied for each of their experts.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """See Note [Routed rows]. ``offsets`` may cover only some consecutive experts."""

    order: Tensor
    offsets: Tensor
    top_k: int


def sort(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return ``order`` and ``offsets`` for flat choices, with each expert's in their order."""
    ascending, order = chosen.sort(stable=True)
    numbers = torch.arange(experts + 1, dtype=chosen.dtype, device=chosen.device)
    return order, torch.searchsorted(ascending, numbers, out_int32=True)


def _spans(routing: Routing) -> Iterator[slice]:
    return (slice(*pair) for pair in pairwise(routing.offsets.tolist()))


def _rows(x: Tensor, routing: Routing, span: slice, by_token: bool) -> Tensor:
    return x[routing.order[span] // routing.top_k] if by_token else x[span]


def matmul(
    x: Tensor,
    weights: Tensor,
    adapter: tuple[Tensor, Tensor] | None,
    out: Tensor,
    routing: Routing,
    *,
    by_token: bool,
    by_choice: bool,
) -> None:
    """Write ``x[row] @ weights[expert]`` to ``out``, for each row of these experts.

    ``adapter`` is ``(low, up)``, and adds ``low[row] @ up[expert]``. ``by_token``: ``x`` has a line
    for each token. ``by_choice``: ``out`` is in the order of the choices.
    """
    for expert, span in enumerate(_spans(routing)):
        if span.start < span.stop:
            result = x.new_empty(span.stop - span.start, out.size(1))
            # Autocast leaves alone an operator that is given its output.
            torch.mm(_rows(x, routing, span, by_token), weights[expert], out=result)
            if adapter is not None:
                result.addmm_(adapter[0][span], adapter[1][expert])
            out[routing.order[span] if by_choice else span] = result


def outer(left: Tensor, right: Tensor, routing: Routing, *, by_token: tuple[bool, bool]) -> Tensor:
    """Return ``left[rows].T @ right[rows]`` for each expert, or zeros if it has no rows."""
    out = left.new_empty(len(routing.offsets) - 1, left.size(1), right.size(1))
    for expert, span in enumerate(_spans(routing)):
        operands = _rows(left, routing, span, by_token[0]), _rows(right, routing, span, by_token[1])
        torch.mm(operands[0].T, operands[1], out=out[expert])
    return out
