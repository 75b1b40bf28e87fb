"""Find a model's layers of experts, and give them ``RoutedForward`` wherever it is equal.

The choice is made for each call, since adapters, hooks and settings may change between calls.
Whatever is not known here runs the model's own code, on whole stacks.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.hooks.forward_wrapper import ForwardWrapper, has_own_forward, shadowing
from overbrim.ops.experts import adapters, stacks
from overbrim.ops.experts.forward import Projection, RoutedForward
from overbrim.platform.ownership import is_internal
from overbrim.platform.torch_private import compiler, internals

_REGISTRY = "transformers.integrations.moe"
# What a model gets if the user names no ``experts_implementation``.
_DEFAULTS = ("auto", "grouped_mm")
_DECODING = "batched_mm"  # Transformers 5.17 switches to it in ``generate``.
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True)
class ExpertLayer:
    """A module of stacked experts, inside any of peft's wrappers, outermost first."""

    experts: Any
    wrappers: list[Any]

    @property
    def outermost(self) -> nn.Module:
        return self.wrappers[0] if self.wrappers else self.experts

    def _names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.experts.has_gate else "up_proj", "down_proj"

    def stacks(self) -> list[Any]:
        """Return the two parameters, without fetching them. One that is not there is None."""
        table = internals.parameter_table(self.experts)
        return [dict.get(table, name) for name in self._names()]

    def is_routable(self) -> bool:
        """Would ``RoutedForward`` equal the layer's own code, for all that the program can see?"""
        name, stock = self.experts.config._experts_implementation, sys.modules[_REGISTRY]
        inner = [*self.wrappers, self.experts][1:]
        with internals.no_subclasses():
            fit = [s is not None and s.dim() == 3 and s.dtype in _DTYPES for s in self.stacks()]
        return (
            (name in _DEFAULTS or (name == _DECODING and not torch.is_grad_enabled()))
            and stock.ALL_EXPERTS_FUNCTIONS[name].__module__ == _REGISTRY
            and all(fit)
            and all(map(has_own_forward, (self.outermost, *inner)))
            and all(wrapper.parameter_name in self._names() for wrapper in self.wrappers)
            and all(map(adapters.has_known_factors, self.wrappers))
            # A hook inside a wrapper would be skipped, or would not find the adapted stack.
            and (not inner or all(map(is_internal, compiler.hooks_of(inner))))
            and not compiler.is_transformed()
        )

    def bind(self) -> RoutedForward:
        """Return the forward for one call, on the tensors that the modules hold now."""
        return RoutedForward(self.experts, *map(self._projection, self._names(), self.stacks()))

    def _projection(self, name: str, stack: Tensor) -> Projection:
        experts, wrappers = self.experts, [w for w in self.wrappers if w.parameter_name == name]
        reader = stacks.reader_of(stack)
        weights = getattr(experts, name) if reader is None else None
        is_watched = wrappers and torch.is_grad_enabled() and not (reader and reader.quantized)
        return Projection(
            weights,
            stacks.key_of(reader, stacks.watch_of(experts, name) if is_watched else None),
            tuple(stack.shape),
            (reader or weights).dtype,  # type: ignore[union-attr]
            experts.is_transposed,
            getattr(experts, f"{name}_bias") if experts.has_bias else None,
            [adapters.factors(w, each) for w in wrappers for each in adapters.applied_adapters(w)],
        )


def layer_at(module: Any) -> ExpertLayer | None:
    """Return the layer if ``module`` is stacked experts of Transformers, or a wrapper of them."""
    wrappers = []
    while adapters.is_wrapper(module):
        wrappers.append(module)
        module = module.base_layer
    home = getattr(type(module).forward, "__globals__", {}).get("__name__")
    return ExpertLayer(module, wrappers) if home == _REGISTRY else None


def layers_among(modules: Iterable[nn.Module]) -> list[ExpertLayer]:
    """Return the layers of experts among modules that are listed before their children."""
    layers: dict[nn.Module, ExpertLayer] = {}
    for module in modules:  # It runs for each call of a block, so most are ruled out cheaply.
        attributes = vars(module)
        if ("has_gate" in attributes or "parameter_name" in attributes) and (
            layer := layer_at(module)
        ):
            layers.setdefault(layer.experts, layer)
    return list(layers.values())


def routed_stacks(module: nn.Module) -> list[Tensor]:
    """Return the stacks that a call of ``module`` would now give to ``RoutedForward``."""
    return BlockExperts(module.modules()).stacks


class BlockExperts:
    """The layers of experts among some modules, and how a call of them would run now."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._layers = layers_among(modules)
        self._routed = list(filter(ExpertLayer.is_routable, self._layers))
        self.stacks = [stack for layer in self._routed for stack in layer.stacks()]
        # The ids of the parameters that the call does not need whole.
        self.in_pieces = {id(stack) for stack in self.stacks if stacks.reader_of(stack)}

    @contextmanager
    def traceable(self) -> Iterator[None]:
        """Inside, compiled code finds ``RoutedForward`` in the layers that can run it.

        The other layers lose our wrappers, which would tie a graph to one of them.
        """
        forwards = {layer.outermost: layer.bind().run for layer in self._routed}
        with ExitStack() as swaps:
            for layer in self._layers:
                for each in filter(has_own_forward, (*layer.wrappers, layer.experts)):
                    swaps.enter_context(_with_forward(each, forwards.get(each)))
            yield


def route_experts(model: nn.Module) -> None:
    """Intercept the eager calls of every layer, also inside wrappers that peft may take off."""
    for layer in layers_among(model.modules()):
        ForwardWrapper(layer.experts, "forward", _call)
        for wrapper in layer.wrappers:
            # In code that the user compiles, peft's own forward would break the graph too.
            ForwardWrapper(wrapper, "forward", _call, breaks_graph=True)


def without_routing(module: nn.Module, until: ExitStack) -> None:
    """If the module is stacked experts, let it run its own code for a while, unless adapted."""
    if "has_gate" in vars(module) and layer_at(module) and has_own_forward(module):
        shadowing(module, "forward", MethodType(type(module).forward, module), until)


def is_plain_call(args: Any, kwargs: Any) -> bool:
    """Are these hidden states, chosen experts and their weights, with a line for each token?"""
    if kwargs or len(args) != 3 or not all(isinstance(x, Tensor) and x.dim() == 2 for x in args):
        return False
    return args[1].shape == args[2].shape and len(args[0]) == len(args[1]) > 0


def _call(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    layer = layer_at(module)
    if layer is None or not (is_plain_call(args, kwargs) and layer.is_routable()):
        return forward(*args, **kwargs)
    if not layer.wrappers:
        return layer.bind().run(*args)
    # Call the experts' module, so that the engine's hooks on it run.
    with _with_forward(layer.experts, lambda *args: layer.bind().run(*args)):
        return layer.experts(*args)


@contextmanager
def _with_forward(module: nn.Module, forward: Callable[..., Any] | None) -> Iterator[None]:
    """Replace the module's ``forward`` attribute for the block. None leaves it its class's."""
    attributes = vars(module)
    before = {"forward": attributes.pop("forward")} if "forward" in attributes else {}
    try:
        if forward is not None:
            attributes["forward"] = forward
        yield
    finally:
        attributes.pop("forward", None)
        attributes.update(before)
