"""A language model's output layer and loss, a slice of the tokens at a time.

The output layer gives ``LazyLogits``. If they reach Transformers' own causal loss unread, it makes
each slice's logits, loss and gradients in turn. Any other use computes them, so the result is the
model's own whatever its code does.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from overbrim.hooks.forward_wrapper import ForwardWrapper
from overbrim.kernels import cross_entropy_kernel
from overbrim.ops.lazy_logits import LazyLogits, Recipe, lazy_linear
from overbrim.ops.sliced_loss import SlicedLoss
from overbrim.platform.torch_private import compiler, internals, recomputation

LEAST_LOGITS = 1 << 25
# With torch's operators a logit takes up to 16 bytes. The kernel works in place.
_SLICE_NUMEL, _KERNEL_SLICE_NUMEL = 1 << 24, 1 << 28
_SLICES_IN_A_SUM, _MOST_FRAMES, _ROWS_TO_ALIGN = 8, 12, 128


def fuse_losses(model: nn.Module) -> None:
    """Fuse the output layer into each loss that ``slice_losses`` has installed."""
    for module in model.modules():
        if isinstance(loss := vars(module).get("_loss_function"), SlicedLoss):
            find_layer: Callable[[], Any] = module.get_output_embeddings  # type: ignore[assignment]
            if type(layer := find_layer()) is nn.Linear:
                ForwardWrapper(layer, "forward", _OutputLayer(module))
                loss.fused = _fused_if_possible


class _OutputLayer:
    """The handler of the output layer's ``ForwardWrapper``."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __call__(self, layer: Any, stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        hidden = args[0] if len(args) == 1 and not kwargs else None
        if not (
            type(hidden) is Tensor
            and getattr(stock, "__func__", None) is nn.Linear.forward
            and _is_worthwhile(hidden, layer)
            and self._has_labels(sys._getframe(1))
        ):
            return stock(*args, **kwargs)
        return lazy_linear(hidden, layer.weight, layer.bias)

    def _has_labels(self, frame: FrameType | None) -> bool:
        """Find the model's ``labels`` on the stack. peft calls ``forward`` directly, past hooks."""
        for _ in range(_MOST_FRAMES):
            if frame is None:
                break
            if "labels" in frame.f_code.co_varnames and frame.f_locals.get("self") is self._model():
                return frame.f_locals.get("labels") is not None
            frame = frame.f_back
        return False


def _is_worthwhile(hidden: Tensor, layer: nn.Linear) -> bool:
    """Are the logits large? Not in fp16: the gradient is made unscaled, and would underflow."""
    kind, rows = hidden.device.type, hidden.numel() // layer.in_features
    casts = not hidden.is_meta and torch.is_autocast_enabled(kind)
    return (
        rows * layer.out_features > LEAST_LOGITS
        and rows * 4 > layer.in_features  # Or a copy of the weight would outweigh the logits.
        and hidden.dtype == layer.weight.dtype
        and hidden.dtype in (torch.bfloat16, torch.float32)
        and (not casts or torch.get_autocast_dtype(kind) == hidden.dtype)
        and not internals.inside_a_transform()
    )


def _fused_if_possible(*args: Any, **kwargs: Any) -> Tensor | None:
    """Return None if the logits were read, or were made a leaf that needs its own gradient."""
    logits = args[0] if args else kwargs.get("logits")
    if not isinstance(logits, LazyLogits) or logits.values_ is not None:
        return None
    return None if logits.requires_grad and logits.is_leaf else causal_loss(*args, **kwargs)


def causal_loss(
    logits: LazyLogits,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor | None:
    """Transformers' ``ForCausalLMLoss``. Return None for arguments that it would refuse."""
    recipe = logits.recipe
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.reshape(-1).to(logits.device, copy=True)
    if (len(targets), vocab_size, targets.dtype) != (
        len(recipe.hidden),
        len(recipe.weight),
        torch.int64,
    ):
        return None
    wanted = torch.is_grad_enabled() and logits.requires_grad
    inputs = [recipe.hidden, recipe.weight, recipe.bias]
    if not wanted:
        inputs = [None if each is None else each.detach() for each in inputs]
    total = _FusedLoss.apply(logits, *inputs, targets, ignore_index, wanted)
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    count = count.to(total.device) if isinstance(count, Tensor) else total.new_full((), count)
    # With nothing to learn the loss is NaN and its gradient zero, as in the stock code.
    return torch.where(count == 0, total.detach() / count, total / count.masked_fill(count == 0, 1))


def _summed(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    return F.cross_entropy(logits.float(), targets, ignore_index=ignore_index, reduction="sum")


def _by_operators(
    recipe: Recipe, raw_logits: Tensor, targets: Tensor, ignore_index: int, wanted: bool
) -> tuple[Tensor, Tensor]:
    # The caller's saved-tensor hooks would take these for the model's activations.
    plain = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.set_grad_enabled(wanted), plain:
        loss = _summed(recipe.finish(raw_logits.requires_grad_(wanted)), targets, ignore_index)
    return loss.detach(), torch.autograd.grad(loss, raw_logits)[0] if wanted else raw_logits


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: LazyLogits,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        ignore_index: int,
        wanted: bool,
    ) -> Tensor:
        recipe, needs = logits.recipe, [wanted and need for need in ctx.needs_input_grad[1:4]]
        kernel = cross_entropy_kernel(hidden) if recipe.only_widened else None
        height = max(1, (_KERNEL_SLICE_NUMEL if kernel else _SLICE_NUMEL) // len(weight))
        height -= height % _ROWS_TO_ALIGN if height > _ROWS_TO_ALIGN else 0
        if kernel is not None and not hidden.is_meta:
            known = (targets >= 0) & (targets < len(weight)) | (targets == ignore_index)
            compiler.assert_async(known.all(), "A label is outside the vocabulary.")
        for_hidden = torch.empty_like(hidden) if needs[0] else None
        for_bias = weight.new_zeros(len(weight), dtype=torch.float32) if needs[2] else None
        for_weight, losses = _SumOfMatmuls(), []
        with internals.no_autocast():
            for start in range(0, len(hidden), height):
                at = slice(start, start + height)
                grad = F.linear(hidden[at], weight, bias)
                if kernel is not None:
                    loss = kernel(grad, targets[at], ignore_index, any(needs))
                else:
                    loss, grad = _by_operators(recipe, grad, targets[at], ignore_index, any(needs))
                losses.append(loss)
                if for_hidden is not None:
                    torch.mm(grad, weight, out=for_hidden[at])
                if needs[1]:
                    for_weight.add(grad.T, hidden[at])
                if for_bias is not None:
                    for_bias += grad.sum(0, dtype=torch.float32)
                del grad
        # Not by save_for_backward, whose hooks would read the logits. The first backward that does
        # not keep the graph lets them go.
        ctx.kept = for_hidden, for_weight.total(), for_bias, logits
        ctx.save_for_backward(targets)
        ctx.ignore_index = ignore_index
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        (targets,), (*grads, logits) = ctx.saved_tensors, ctx.kept
        watch, dtype, again = (
            logits.recipe.watch,
            logits.recipe.hidden.dtype,
            torch.is_grad_enabled(),
        )
        if last := not recomputation.graph_is_kept():
            ctx.kept = None
        if not (watch.wanted or again):
            scaled = [None if g is None else _scaled(g, scale, dtype, in_place=last) for g in grads]
            return None, *scaled, None, None, None
        with torch.enable_grad():  # The whole gradient is wanted, or one that has a graph.
            whole = logits.view(len(targets), -1)
            loss = _summed(whole, targets, ctx.ignore_index)
        (grad,) = torch.autograd.grad(loss, whole, scale, create_graph=again)
        return grad.view(logits.shape), *[None] * 6


def _scaled(grad: Tensor, scale: Tensor, dtype: torch.dtype, *, in_place: bool) -> Tensor:
    """A 0-dim factor would be rounded to the gradient's dtype, and so bias every element alike."""
    out = grad if in_place and grad.dtype == dtype else torch.empty_like(grad, dtype=dtype)
    return torch.mul(grad, scale.reshape(1), out=out)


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
