"""Hooks that see each parameter's whole gradient, once in each backward.

Autograd already sums the uses within one backward. Reentrant checkpointing runs further
backwards inside it, and nothing says which of them is a parameter's last. Only then are the
partial gradients withheld, summed, and sent through autograd again as the outermost backward ends.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node
from torch.utils.hooks import RemovableHandle

from overbrim.errors import InvalidInput, Unsupported
from overbrim.hooks.handle import Handle
from overbrim.hooks.per_backward import PerBackward
from overbrim.platform.torch_private import autograd, internals

GradientHook = Callable[[Tensor, Tensor], Tensor | None]


def on_gradient(parameters: nn.Module | Tensor | Iterable[Tensor], hook: GradientHook) -> Handle:
    """Call ``hook(parameter, gradient)`` once for each trainable parameter in each backward.

    The gradient is the sum over all uses in that backward, before it is added to ``.grad``. On a
    prepared model it is this rank's own, before averaging and before any loss scale is removed.

    Args:
        parameters: A module, a parameter, or an iterable of parameters. Frozen ones are left out.
        hook: Returns None, or a tensor that replaces the gradient. It must not edit it in place.

    Returns:
        A ``Handle`` that removes the hook.

    Raises:
        InvalidInput: ``hook`` is not callable, or ``parameters`` has something other than leaf
            tensors. In backward, if the hook returns another shape, dtype or device.
        Unsupported: In backward, if a custom function's nested backward adds to a gradient that the
            hook was already given.

    Example:
        >>> with hooks.on_gradient(model, lambda parameter, gradient: gradient.clamp(-1, 1)):
        ...     loss.backward()
    """
    if not callable(hook):
        raise InvalidInput(f"The gradient hook must be callable, not a {type(hook).__name__}.")
    if isinstance(parameters, nn.Module):
        parameters = parameters.parameters()
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not all(isinstance(each, Tensor) and each.is_leaf for each in given):
        raise InvalidInput(
            "on_gradient takes a module or its parameters. Names, computed tensors and the "
            "pairs from named_parameters() have no gradient of their own."
        )
    trainable = {id(each): each for each in given if each.requires_grad}
    return Handle(_GradientHooks(list(trainable.values()), hook).remove)


@dataclass(eq=False)
class _Backward:
    """The state of one backward. ``enclosing`` is the node that started it, if it is nested."""

    id: int
    enclosing: Node | None
    withholds: bool
    # Both go by the parameter's index.
    withheld: dict[int, tuple[Node, Tensor]] = field(default_factory=dict)
    delivered: set[int] = field(default_factory=set)

    def withhold(self, index: int, accumulator: Node, gradient: Tensor) -> None:
        if index in self.withheld:
            earlier = self.withheld[index][1]
            # A sparse tensor can only be the second term of a sum with a dense one.
            gradient = gradient + earlier if earlier.is_sparse else earlier + gradient
        self.withheld[index] = accumulator, gradient


class _GradientHooks:
    """The autograd hooks behind one ``on_gradient``.

    They run on autograd's threads, one for each device, and each touches only its own parameter's
    entries. Between backwards no gradient is held: withheld ones belong to their ``_Backward``.
    """

    def __init__(self, parameters: list[Tensor], hook: GradientHook) -> None:
        self._parameters, self._hook = parameters, hook
        self._backwards = PerBackward(_begin, self._end)
        self._sums: dict[int, Tensor] = {}  # Filled only while withheld gradients are resent.
        self._node_hooks: dict[int, RemovableHandle] = {}
        self._tensor_hooks = [
            parameter.register_hook(partial(self._hook_accumulator, index))
            for index, parameter in enumerate(parameters)
        ]
        self._removed = False

    def remove(self) -> None:
        self._removed = True
        for handle in (*self._tensor_hooks, *self._node_hooks.values()):
            handle.remove()

    def _hook_accumulator(self, index: int, gradient: Tensor | None) -> None:
        # Only a hook on the accumulating node can withhold a gradient, and stays quiet under
        # ``autograd.grad``. But a cast or a move replaces that node, so find it just in time.
        if index in self._node_hooks:
            self._node_hooks[index].remove()
        node = autograd.running_node()
        self._node_hooks[index] = node.register_prehook(partial(self._receive, index))

    def _receive(self, index: int, gradients: tuple[Tensor | None]) -> tuple[Tensor | None]:
        if index in self._sums:
            return (self._deliver(index, self._sums.pop(index)),)
        (gradient,) = gradients
        if gradient is None:
            return gradients
        backward = self._backwards.current()
        if backward.withholds:
            backward.withhold(index, autograd.running_node(), gradient)
            return (None,)
        backward.delivered.add(index)
        return (self._deliver(index, gradient),)

    def _deliver(self, index: int, gradient: Tensor) -> Tensor:
        result = None if self._removed else self._hook(self._parameters[index], gradient)
        if result is None:
            return gradient
        if not isinstance(result, Tensor) or _describe(result) != _describe(gradient):
            returned = _describe(result) if isinstance(result, Tensor) else type(result).__name__
            raise InvalidInput(
                f"A gradient hook was given {_describe(gradient)} and returned {returned}. "
                "Return None, or a tensor of the same shape, dtype and device."
            )
        return result

    def _end(self, backward: _Backward) -> None:
        if backward.enclosing is None:
            self._resend(backward.withheld)
            return
        # The enclosing node's own hook is the next thing to run in the outer backward.
        enclosing, backward.enclosing = backward.enclosing, None
        name = enclosing.name()

        def hand_over(*gradients: object) -> None:
            handle.remove()
            # A later backward gets here only if the one that we belonged to failed.
            if internals.backward_id() < backward.id:
                self._merge(backward, self._backwards.current(), name)

        handle = enclosing.register_hook(hand_over)

    def _merge(self, inner: _Backward, outer: _Backward, function_name: str) -> None:
        outer.withholds = True
        while inner.withheld:
            index, partial_gradient = inner.withheld.popitem()
            if index in outer.delivered:
                raise Unsupported(
                    f"{function_name} ran a backward of its own, which added to a gradient "
                    "that a hook had already been given. Keep the function that it recomputes "
                    "on its ctx, as torch.utils.checkpoint does, so that hooks wait for it."
                )
            outer.withhold(index, *partial_gradient)

    def _resend(self, withheld: dict[int, tuple[Node, Tensor]]) -> None:
        if not withheld:
            return
        self._sums = {index: gradient for index, (_, gradient) in withheld.items()}
        edges = [GradientEdge(accumulator, 0) for accumulator, _ in withheld.values()]
        withheld.clear()
        # Other hooks on the tensors have seen each partial gradient, and must not apply twice.
        # So autograd is given zeros, and ``_receive`` swaps the sums in.
        zeros = [_zeros_like(gradient) for gradient in self._sums.values()]
        create_graph = any(gradient.requires_grad for gradient in self._sums.values())
        try:
            torch.autograd.backward(edges, zeros, create_graph=create_graph)
        finally:
            self._sums = {}


def _begin() -> _Backward:
    enclosing = autograd.enclosing_node()
    graph = autograd.running_graph() if enclosing is None else None
    withholds = graph is None or any(_may_reenter(node) for node in graph)
    return _Backward(internals.backward_id(), enclosing, withholds)


def _may_reenter(node: Node) -> bool:
    """A checkpoint keeps the function that it will recompute; a custom kernel has no need to."""
    return autograd.is_custom_function(node) and (
        "checkpoint" in node.name().lower() or any(map(callable, vars(node).values()))
    )


def _zeros_like(gradient: Tensor) -> Tensor:
    if gradient.is_sparse:
        return torch.zeros_like(gradient)
    return gradient.new_zeros(()).expand(gradient.shape)


def _describe(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
