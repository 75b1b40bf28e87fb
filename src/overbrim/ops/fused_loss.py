"""A language model's output layer and loss, a slice of the tokens at a time.

The output layer gives ``LazyLogits``. If they reach Transformers' own causal loss unread, it makes
each slice's logits, loss and gradients in turn. Any other use goes through their operators, so the
result is the model's own whatever its code does.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from overbrim.hooks.forward_wrapper import ForwardWrapper
from overbrim.kernels import cross_entropy_kernel
from overbrim.ops.lazy_logits import SLICE_NUMEL, LazyLogits, lazy_linear
from overbrim.ops.logits.expression import Applied, Linear
from overbrim.ops.logits.linear_grads import LinearGrads
from overbrim.ops.sliced_loss import SlicedLoss
from overbrim.platform.torch_private import autograd, compiler, internals, recomputation

LEAST_LOGITS = 1 << 25
# With torch's operators a logit takes up to 16 bytes. The kernel works in place.
_SLICE_NUMEL, _KERNEL_SLICE_NUMEL = SLICE_NUMEL, 1 << 28


def fuse_losses(model: nn.Module) -> None:
    """Fuse the output layer into each loss that ``slice_losses`` has installed."""
    for module in model.modules():
        if isinstance(loss := vars(module).get("_loss_function"), SlicedLoss):
            find_layer: Callable[[], Any] = module.get_output_embeddings  # type: ignore[assignment]
            if type(layer := find_layer()) is nn.Linear:
                ForwardWrapper(layer, "forward", _output_layer)
                loss.fused = _fused_if_possible


def _output_layer(layer: Any, stock: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The handler of the output layer's ``ForwardWrapper``."""
    hidden = args[0] if len(args) == 1 and not kwargs else None
    if (
        type(hidden) is Tensor
        and _is_worthwhile(hidden, layer)
        and getattr(stock, "__func__", None) is nn.Linear.forward
    ):
        return lazy_linear(hidden, layer.weight, layer.bias, _SLICE_NUMEL)
    return stock(*args, **kwargs)


def _is_worthwhile(hidden: Tensor, layer: nn.Linear) -> bool:
    """Are the logits large? Not in fp16: the gradient is made unscaled, and would underflow."""
    rows = hidden.numel() // layer.in_features
    # With few rows, a copy of the weight would outweigh the logits.
    if rows * layer.out_features <= LEAST_LOGITS or rows * 4 <= layer.in_features:
        return False
    kind = hidden.device.type
    casts = not hidden.is_meta and torch.is_autocast_enabled(kind)
    is_decoding = hidden.shape[1:-1] == (1,) and not torch.is_grad_enabled()
    return (
        not is_decoding  # Sampling reads every logit.
        and hidden.size(-1) == layer.in_features
        and hidden.dtype == layer.weight.dtype
        and hidden.dtype in (torch.bfloat16, torch.float32)
        and (not casts or torch.get_autocast_dtype(kind) == hidden.dtype)
        and not compiler.is_transformed()
        and not (hidden.is_cuda and torch.cuda.is_current_stream_capturing())
    )


@dataclass(frozen=True)
class _Recipe:
    """An output layer, and what the model then did to each row, such as soft-capping or a cast."""

    layer: Linear
    steps: tuple[Applied, ...]

    @property
    def only_widened(self) -> bool:
        return all(step.is_cast and step.dtype == torch.float32 for step in self.steps)

    def finish(self, values: Tensor) -> Tensor:
        for step in self.steps:
            values = step.function(values)
        return values


def _recipe_of(logits: Any) -> _Recipe | None:
    """Return None unless these are all of an output layer's logits, unread and not edited."""
    if not isinstance(logits, LazyLogits) or not logits.view_.is_lazy:
        return None
    node, steps = logits.view_.expression(), []
    while isinstance(node, Applied) and len(node.operands) == 1:
        steps.append(node)
        node = node.operands[0]
    if not isinstance(node, Linear) or logits.shape[:-1].numel() != len(node.hidden):
        return None
    if torch.is_grad_enabled() and logits.requires_grad and not _leads_to(logits.grad_fn, node):
        return None
    return _Recipe(node, tuple(reversed(steps)))


def _leads_to(node: Any, layer: Linear) -> bool:
    """Is the graph a chain of torch's own nodes to the layer? The fused loss bypasses them."""
    while node is not None and not autograd.is_custom_function(node):
        earlier = list(autograd.successors(node))
        node = earlier[0] if len(earlier) == 1 else None
    return getattr(node, "watch", None) is layer.watch


def _fused_if_possible(*args: Any, **kwargs: Any) -> Tensor | None:
    is_possible = _recipe_of(args[0] if args else kwargs.get("logits")) is not None
    return causal_loss(*args, **kwargs) if is_possible else None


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
    if (recipe := _recipe_of(logits)) is None:
        return None
    layer = recipe.layer
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.reshape(-1).to(logits.device, copy=True)
    if (len(targets), vocab_size, targets.dtype) != (
        len(layer.hidden),
        len(layer.weight),
        torch.int64,
    ):
        return None
    wanted = torch.is_grad_enabled() and logits.requires_grad
    inputs = [layer.hidden, layer.weight, layer.bias]
    if not wanted:
        inputs = [None if each is None else each.detach() for each in inputs]
    # The clone computes nothing, and keeps a later edit of the logits out of backward.
    kept = logits.clone() if wanted else None
    total = _FusedLoss.apply(kept, *inputs, targets, ignore_index, recipe)
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    count = count.to(total.device) if isinstance(count, Tensor) else total.new_full((), count)
    # With nothing to learn the loss is NaN and its gradient zero, as in the stock code.
    return torch.where(count == 0, total.detach() / count, total / count.masked_fill(count == 0, 1))


def _summed(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    return F.cross_entropy(logits.float(), targets, ignore_index=ignore_index, reduction="sum")


def _by_operators(
    recipe: _Recipe, raw_logits: Tensor, targets: Tensor, ignore_index: int, wanted: bool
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
        logits: LazyLogits | None,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        ignore_index: int,
        recipe: _Recipe,
    ) -> Tensor:
        needs, context = ctx.needs_input_grad[1:4], recipe.layer.context
        kernel = cross_entropy_kernel(hidden) if recipe.only_widened else None
        if kernel is not None:
            context = replace(context, slice_numel=_KERNEL_SLICE_NUMEL)
        if kernel is not None and not hidden.is_meta:
            known = (targets >= 0) & (targets < len(weight)) | (targets == ignore_index)
            compiler.assert_async(known.all(), "A label is outside the vocabulary.")
        grads, losses = LinearGrads(hidden, weight, needs), []
        with internals.no_autocast():
            for at in context.slices(len(hidden)):
                grad = F.linear(hidden[at], weight, bias)
                if kernel is not None:
                    loss = kernel(grad, targets[at], ignore_index, any(needs))
                else:
                    loss, grad = _by_operators(recipe, grad, targets[at], ignore_index, any(needs))
                losses.append(loss)
                grads.add(at, grad)
                del grad
        # Not by save_for_backward, whose hooks would read the logits. The first backward that does
        # not keep the graph lets them go.
        ctx.kept = *grads.totals(), logits
        ctx.save_for_backward(targets)
        ctx.ignore_index, ctx.layer_watch, ctx.dtype = (
            ignore_index,
            recipe.layer.watch,
            hidden.dtype,
        )
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        (targets,), (*grads, logits) = ctx.saved_tensors, ctx.kept
        watch, dtype, again = ctx.layer_watch, ctx.dtype, torch.is_grad_enabled()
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
