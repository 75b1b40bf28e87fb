"""The aten operators that move whole rows, whose results stay lazy.

Each rule runs its operator on the rows' addresses, as a tensor with one column. Arguments and
results are those of the rules in ``operators``.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from overbrim.ops.logits.expression import Moved, Node, Rows, Zeros, addresses
from overbrim.ops.logits.operators import Named, Rule, as_node, in_backward, is_last
from overbrim.ops.logits.views import View
from overbrim.platform.torch_private import dispatch, internals

_aten = torch.ops.aten


def _column(operand: int, rows: Rows) -> Tensor:
    return torch.from_numpy(addresses(operand, rows[..., None]))


def _moved(nodes: Sequence[Node], column: Tensor) -> View:
    return View.of(Moved(nodes, column.numpy()), column.shape[:-1])


def _padded(op: Any, named: Named) -> View | None:
    """The backward of a slice or a select."""
    view, sizes = named["grad_output"], named["input_sizes"]
    if is_last(named["dim"], len(sizes)):
        return None
    with internals.plain_torch():
        column = {"grad_output": _column(0, view.rows()), "input_sizes": [*sizes[:-1], 1]}
        return _moved([view.node], op(**named | column))


def _joined(op: Any, named: Named) -> View | None:
    """``stack``, and ``cat`` in backward. A program's ``cat`` collects results to keep them."""
    parts, dim = named["tensors"], named.get("dim", 0)
    first = next(each for each in parts if isinstance(each, View))
    context, ndim = first.storage.context, len(first.shape)
    if op is _aten.cat.default and not in_backward():
        return None
    if is_last(dim, ndim + (op is _aten.stack.default)):
        return None
    nodes, columns = [], []
    for position, part in enumerate(parts):
        if len(part.shape) != ndim or part.shape[-1] != context.vocab:
            return None
        leading = tuple(part.shape[:-1])
        node = as_node(part, leading, context)
        if node is None or node.dtype != first.like.dtype:
            return None
        nodes.append(node)
        with internals.plain_torch():
            columns.append(_column(position, np.arange(math.prod(leading)).reshape(leading)))
    with internals.plain_torch():
        return _moved(nodes, op(columns, dim))


def _row_indices(indices: list[Any], ndim: int) -> list[Tensor | None] | None:
    """Return the indices on the host, or None unless they leave the last dimension whole."""
    given = [each for each in indices if each is not None]
    if any(isinstance(each, View) or each.is_meta for each in given):
        return None
    masks = [each for each in given if each.dtype in (torch.bool, torch.uint8)]
    if len(indices) + sum(each.dim() - 1 for each in masks) >= ndim:
        return None
    return [None if each is None else each.cpu() for each in indices]


def _indexed(op: Any, named: Named) -> View | None:
    view = named["self"]
    if not isinstance(view, View) or not view.is_row_major:
        return None
    with internals.plain_torch():
        indices = _row_indices(named["indices"], len(view.shape))
        return (
            None if indices is None else _moved([view.node], op(_column(0, view.rows()), indices))
        )


def _index_backward(op: Any, named: Named) -> View | None:
    """Add a gradient's rows to zeros. A row that was chosen twice needs the whole values."""
    target, values = named["self"], named["values"]
    if not (isinstance(target, View) and isinstance(values, View) and in_backward()):
        return None
    if not isinstance(target.node, Zeros) or values.like.dtype != target.like.dtype:
        return None
    with internals.plain_torch():
        if (indices := _row_indices(named["indices"], len(target.shape))) is None:
            return None
        source = _column(0, values.rows())
        table = source.new_zeros(*target.shape[:-1], 1)
        _aten.index_put_.default(table, indices, source)
        if not table.count_nonzero() == source.numel() == _aten.index(table, indices).numel():
            return None
        result = _moved([values.node], table)
    if op is _aten.index_put.default:
        return result
    target.assign(result.node)
    return target


RULES: dict[Any, Rule] = {
    _aten.slice_backward.default: _padded,
    _aten.select_backward.default: _padded,
    _aten.cat.default: _joined,
    _aten.stack.default: _joined,
    _aten.index.Tensor: _indexed,
    _aten.index_put.default: _index_backward,
    dispatch.PUT_INDEX_IN_PLACE: _index_backward,
}
