"""Run Transformers' language-model loss on a slice of the tokens at a time.

In one piece it makes three fp32 tensors of the logits' shape, which with a large vocabulary are
most of a step's activations. Each slice goes through the same function, so gradients are equal.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.ops.lazy_logits import LazyLogits
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import internals

# Enough rows to fill a GPU with one kernel, and few enough slices that launches stay hidden.
_SLICE_NUMEL = 1 << 25
WHOLE_BYTES_PER_LOGIT = 12
# Of the memory that the state leaves. A smaller loss stays whole, since slices are computed twice.
_AFFORDABLE_SHARE = 1 / 3
# A GPU sums a row in an order that follows from its alignment, which such heights preserve.
_ROWS_TO_ALIGN = 4


def slice_losses(model: nn.Module, activations: str, spare_bytes: int | None) -> None:
    """Install the sliced loss in the Transformers models inside ``model``, where it pays.

    ``activations`` is ``Config.activations``. ``spare_bytes`` is the GPU memory that model state
    leaves free, or None on a CPU.
    """
    if activations in ("recompute", "offload"):
        affordable_bytes = 0
    elif activations == "auto" and spare_bytes is not None:
        affordable_bytes = int(_AFFORDABLE_SHARE * spare_bytes)
    elif activations == "auto":
        affordable_bytes = sys.maxsize  # On a CPU it is installed only for the sake of fusing.
    else:
        return
    for module in filter(_has_stock_loss, model.modules()):
        vars(module)["_loss_function"] = SlicedLoss(module, affordable_bytes)


def _has_stock_loss(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return (
        modeling is not None
        and getattr(type(module), "loss_function", None) is modeling.PreTrainedModel.loss_function
        and not hasattr(module, "_loss_function")
    )


@internal
class SlicedLoss:
    def __init__(self, model: nn.Module, affordable_bytes: int) -> None:
        from transformers.loss import loss_utils

        self._model, self._affordable_bytes = weakref.ref(model), affordable_bytes
        # Takes the stock loss's arguments, and returns None unless it can do without the logits.
        self.fused: Callable[..., Tensor | None] | None = None
        self._by_type, self._causal = loss_utils.LOSS_MAPPING, loss_utils.ForCausalLMLoss

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Looked up at each call, as the model itself does.
        kind = getattr(self._model(), "loss_type", None)
        stock = self._by_type.get(kind, self._by_type["ForCausalLM"])
        may_fuse = stock is self._causal and not torch.compiler.is_compiling()
        if may_fuse and self.fused and (loss := self.fused(*args, **kwargs)) is not None:
            return loss
        if stock is self._causal and self._is_worthwhile(args[0] if args else kwargs.get("logits")):
            return _in_slices(stock, *args, **kwargs)
        return stock(*args, **kwargs)

    def _is_worthwhile(self, logits: object) -> bool:
        if torch.compiler.is_compiling() or internals.inside_a_transform():
            return False
        if not isinstance(logits, Tensor) or (type(logits) is not Tensor and not self.fused):
            return False
        if isinstance(logits, LazyLogits) and logits.view_.is_lazy:
            return False  # They evaluate the stock loss in slices themselves.
        if logits.numel() * WHOLE_BYTES_PER_LOGIT <= self._affordable_bytes:
            return False
        # For good: a smaller batch in one piece could take more than the plan left for this one.
        self._affordable_bytes = 0
        return logits.numel() > _SLICE_NUMEL


def _in_slices(
    stock: Callable[..., Tensor],
    /,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows, targets = logits.reshape(-1, vocab_size), shift_labels.reshape(-1).to(logits.device)
    if len(rows) != len(targets):  # Its own error says so.
        return stock(logits, labels, vocab_size, None, ignore_index, shift_labels, **kwargs)

    def summed(rows: Tensor, targets: Tensor) -> Tensor:
        return stock(rows, None, vocab_size, 1, ignore_index, targets, **kwargs)

    height = max(1, _SLICE_NUMEL // vocab_size // _ROWS_TO_ALIGN) * _ROWS_TO_ALIGN
    if rows.requires_grad and torch.is_grad_enabled():
        rows, targets = rows.clone(), targets.clone()  # The caller may edit them before backward.
    total = _SumOfSlices.apply(rows, targets, summed, height)
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


class _SumOfSlices(torch.autograd.Function):
    """Checkpointing each slice would do too, but its many pieces would fragment a full GPU."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, targets: Tensor, summed: Callable[..., Tensor], height: int
    ) -> Tensor:
        ctx.save_for_backward(rows, targets)
        ctx.summed, ctx.height = summed, height
        return torch.stack(list(map(summed, rows.split(height), targets.split(height)))).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None, None]:
        (rows, targets), again = ctx.saved_tensors, torch.is_grad_enabled()
        grad = torch.empty_like(rows)
        for start in range(0, len(rows), ctx.height):
            at = slice(start, start + ctx.height)
            part = rows[at] if again else rows[at].detach().requires_grad_()
            with torch.enable_grad():
                loss = ctx.summed(part, targets[at])
            (grad[at],) = torch.autograd.grad(loss, part, scale, create_graph=again)
        return grad, None, None, None
