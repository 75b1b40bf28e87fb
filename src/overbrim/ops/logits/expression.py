"""Immutable expressions for a matrix with one row for each token, which evaluate any set of rows.

Row numbers are NumPy arrays, so they cost no device synchronization and no mode sees them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from overbrim.platform.torch_private import internals

Rows = np.ndarray
Pull = Callable[["Node", Rows], Tensor]
_ROW_BITS, _ROWS_TO_ALIGN = 32, 128


@dataclass(eq=False)
class Watch:
    """Has the program asked for the gradient of one forward's logits, or of any made from them?"""

    wanted: bool = False


@dataclass(frozen=True)
class Context:
    """What an expression inherits from the output layers that it reads."""

    vocab: int
    device: torch.device
    slice_numel: int
    watches: frozenset[Watch]  # one for each forward

    def slices(self, count: int) -> Iterator[slice]:
        """Cut ``count`` rows into slices. No rows give one empty slice."""
        height = max(1, self.slice_numel // self.vocab)
        height -= height % _ROWS_TO_ALIGN if height > _ROWS_TO_ALIGN else 0
        return (slice(start, start + height) for start in range(0, max(count, 1), height))


class Node:
    """A matrix. It owns every tensor that it reads, so no later edit or step changes its values."""

    def __init__(self, context: Context, dtype: torch.dtype, operands: Sequence[Node] = ()) -> None:
        watches = context.watches.union(*(each.context.watches for each in operands))
        self.context: Context = replace(context, watches=watches)
        self.dtype, self.operands = dtype, tuple(operands)
        self.depth: int = 1 + max((each.depth for each in operands), default=0)

    def compute(self, rows: Rows, pull: Pull) -> Tensor:
        """Return these rows. ``pull`` gives an operand's rows, which must not be edited."""
        raise NotImplementedError


class Linear(Node):
    """An output layer's result."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, slice_numel: int
    ) -> None:
        self.hidden, self.weight, self.bias, self.watch = hidden, weight, bias, Watch()
        context = Context(len(weight), hidden.device, slice_numel, frozenset([self.watch]))
        super().__init__(context, hidden.dtype)

    def compute(self, rows: Rows, pull: Pull) -> Tensor:
        return F.linear(self.hidden[_as_index(rows, self.hidden.device)], self.weight, self.bias)


class Zeros(Node):
    def compute(self, rows: Rows, pull: Pull) -> Tensor:
        zero = torch.zeros((), dtype=self.dtype, device=self.context.device)
        return zero.expand(len(rows), self.context.vocab)


class Scalar(Node):
    """An operand with no dimensions. It stays so, because that decides the result's dtype."""

    def __init__(self, context: Context, value: Tensor) -> None:
        super().__init__(context, value.dtype)
        self.value = value

    def compute(self, rows: Rows, pull: Pull) -> Tensor:
        return self.value


class Stored(Node):
    """An ordinary operand. ``values`` is a matrix whose columns broadcast to ``width``."""

    def __init__(self, context: Context, values: Tensor, width: int) -> None:
        super().__init__(context, values.dtype)
        self._values, self._width = values, width

    def compute(self, rows: Rows, pull: Pull) -> Tensor:
        if len(self._values) == 1:
            return self._values.clone().expand(len(rows), self._width)
        picked = self._values[_as_index(rows, self._values.device)]
        return picked.clone().expand(len(rows), self._width)


class Applied(Node):
    """``function(*operands)``, for a function that treats each row alone."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        dtype: torch.dtype,
        operands: Sequence[Node],
        *,
        is_cast: bool = False,
    ) -> None:
        super().__init__(operands[0].context, dtype, operands)
        self.function, self.is_cast = function, is_cast

    def compute(self, rows: Rows, pull: Pull) -> Tensor:
        return self.function(*[pull(each, rows) for each in self.operands])


def addresses(operand: int, rows: Rows) -> Rows:
    """Name some rows of the operand at this position of a ``Moved``. Zero names a row of zeros."""
    return rows + (operand + 1 << _ROW_BITS)


class Moved(Node):
    """Rows of its operands in another order. ``table`` holds the ``addresses`` of its rows."""

    def __init__(self, operands: Sequence[Node], table: Rows) -> None:
        super().__init__(operands[0].context, operands[0].dtype, operands)
        self._table = table.reshape(-1)

    def compute(self, rows: Rows, pull: Pull) -> Tensor:
        owners, sources = np.divmod(self._table[rows], 1 << _ROW_BITS)
        present, context = np.unique(owners), self.context
        if len(present) == 1 and present[0]:
            return pull(self.operands[present[0] - 1], sources)
        result = torch.zeros(len(rows), context.vocab, dtype=self.dtype, device=context.device)
        for owner in present[present > 0]:
            (places,) = np.nonzero(owners == owner)
            part = pull(self.operands[owner - 1], sources[places])
            result[_as_index(places, context.device)] = part
        return result


def _is_run(rows: Rows) -> bool:
    return bool((np.diff(rows) == 1).all())


def _as_index(rows: Rows, device: torch.device) -> slice | Tensor:
    if _is_run(rows):
        return slice(int(rows[0]), int(rows[-1]) + 1) if len(rows) else slice(0)
    return torch.from_numpy(rows.copy()).to(device, non_blocking=True)


def select_rows(node: Node, rows: Rows) -> Node:
    """Return an expression whose rows, from the first, are these rows of ``node``."""
    rows = rows.reshape(-1)
    is_prefix = not len(rows) or (rows[0] == 0 and _is_run(rows))
    return node if is_prefix else Moved([node], addresses(0, rows))


@contextmanager
def evaluating() -> Iterator[None]:
    """Replay operators as they were recorded, below autograd and autocast.

    Dispatch modes stay on, so that the forecast counts the memory.
    """
    with internals.no_torch_functions(), torch.no_grad(), internals.no_autocast():
        yield


class Evaluator:
    """Evaluates one expression. Within a call, a shared subexpression is computed once."""

    def __init__(self, root: Node) -> None:
        self._root, self._uses, waiting = root, Counter[Node](), [root]
        for node in waiting:
            for each in node.operands:
                self._uses[each] += 1
                if self._uses[each] == 1:
                    waiting.append(each)
        self._memo: dict[tuple[Node, bytes], Tensor] = {}

    def __call__(self, rows: Rows) -> Tensor:
        try:
            return self._pull(self._root, rows)
        finally:
            self._memo.clear()

    def _pull(self, node: Node, rows: Rows) -> Tensor:
        if self._uses[node] < 2:
            return node.compute(rows, self._pull)
        if (key := (node, rows.tobytes())) not in self._memo:
            self._memo[key] = node.compute(rows, self._pull)
        return self._memo[key]
