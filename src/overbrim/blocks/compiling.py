"""Run a model's repeated blocks through ``torch.compile``, with one graph for all that are alike.

Each call decides for itself. Whatever a graph could not do just as eager code does, such as run a
hook, makes that call eager.
"""

from __future__ import annotations

import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.blocks import fp8
from overbrim.blocks.cache_stand_in import CacheStandIn, empty_layer, is_cache
from overbrim.blocks.execution_path import PathChoices, WeightHolder
from overbrim.platform.torch_private import compiler, internals

# Below this many tokens times parameters, a block takes under a millisecond on a large GPU.
_LEAST_WORK, LEAST_NUMEL = 1 << 36, 1 << 23


def _forward(block: nn.Module, args: Any, kwargs: Any, cache_at: Any) -> Any:
    cache = CacheStandIn()
    if isinstance(cache_at, str):
        kwargs = {**kwargs, cache_at: cache}
    elif cache_at is not None:
        args = (*args[:cache_at], cache, *args[cache_at + 1 :])
    return type(block).forward(block, *args, **kwargs), cache.updates


class _NotWorthwhile(Exception):
    pass


class _Graphs:
    """The code for one class of block: static for the first shapes, dynamic where others differ.

    Given shapes always get the same function, so a recomputation meets the graph of its forward.
    """

    def __init__(self, *, only_attention: bool) -> None:
        self._only_attention, self.failed, self.declined = only_attention, False, False
        self._varying: frozenset[tuple[int, int]] = frozenset()  # arguments and their dimensions
        self._varying_for: dict[tuple[torch.Size, ...], frozenset[tuple[int, int]]] = {}
        self._functions: dict[frozenset[tuple[int, int]], Callable[..., Any]] = {}

    def _compile(self, dynamic: bool | None) -> Callable[..., Any]:
        # The compiler keeps its graphs, and counts them against a limit, for each code object.
        own = types.FunctionType(_forward.__code__.replace(), globals())
        reference = weakref.ref(self)

        def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            graphs: Any = reference()
            graphs._check(graph)
            return compiler.inductor(graph, inputs)

        return torch.compile(own, backend=backend, fullgraph=True, dynamic=dynamic)

    def _check(self, graph: torch.fx.GraphModule) -> None:
        parts = (each for each in graph.modules() if isinstance(each, torch.fx.GraphModule))
        code = "\n".join(str(node.target) for each in parts for node in each.graph.nodes)
        # The compiler turns an assignment to ``.data`` into ``set_``, and hides its new version.
        if any(name in code for name in ("get_data_attr", "set_data", "'set_'")):
            raise RuntimeError("its code uses .data, through which an edit would go unseen")
        if compiler.edits_a_parameter(graph):
            raise RuntimeError("its code edits a weight, which has to reach the master")
        # Compiled code has no second derivative, which only fused attention has given up already.
        if self._only_attention and not any(name in code for name in ("dot_product", "varlen")):
            self.declined = True
            raise _NotWorthwhile

    def function_for(self, tensors: list[Tensor]) -> Callable[..., Any]:
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self._varying_for:
            first = next(iter(self._varying_for), shapes)
            self._varying_for[shapes] = self._varying = self._varying | {
                (number, dim)
                for number, (then, now) in enumerate(zip(first, shapes, strict=False))
                for dim in range(min(len(then), len(now)))
                if then[dim] != now[dim]
            }
        varying = self._varying_for[shapes]
        for number, dim in varying:
            if number < len(tensors) and dim < tensors[number].dim():
                compiler.mark_dynamic(tensors[number], dim)
        if varying not in self._functions:
            self._functions[varying] = self._compile(None if varying else False)
        return self._functions[varying]


class CompiledBlocks:
    """The handler of each block's ``ForwardWrapper``. The thread that runs the block calls it.

    ``setting`` is ``Config.compile``. ``cast_hook`` is the one type of hook that graphs include.
    """

    def __init__(
        self,
        setting: str | bool,
        hold: WeightHolder,
        cast_hook: type,
        *,
        selective: bool,
        in_fp8: bool,
    ) -> None:
        self._setting, self._hold, self._cast_hook = setting, hold, cast_hook
        self._selective, self._in_fp8, self._noted = selective, in_fp8, False
        self._graphs: dict[type, _Graphs] = {}
        self._paths = PathChoices()
        self._succeeded: set[tuple[Any, ...]] = set()

    def __call__(
        self, block: nn.Module, eager: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        stock = getattr(eager, "__func__", None) is type(block).forward
        modules = list(block.modules())

        def is_unwatched() -> bool:
            return compiler.is_unwatched(modules) and not compiler.has_dispatch_mode()

        wanted = self._setting and stock and self._paths.choose(block, None, is_unwatched)
        with fp8.products(modules) if self._in_fp8 else nullcontext():
            done = self._try(modules, args, kwargs) if wanted else None
            return done[0] if done else eager(*args, **kwargs)

    def _try(self, modules: list[nn.Module], args: Any, kwargs: Any) -> tuple[Any] | None:
        block, cache, cache_at, layer = modules[0], None, None, None
        for at, value in (*enumerate(args), *kwargs.items()):
            if is_cache(value):
                if cache is not None or (layer := empty_layer(value, modules)) is None:
                    return None
                cache, cache_at = value, at
        if isinstance(cache_at, str):
            kwargs = kwargs | {cache_at: None}
        elif cache_at is not None:
            args = (*args[:cache_at], None, *args[cache_at + 1 :])
        tensors = [x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not tensors or any(type(x) not in (Tensor, nn.Parameter) for x in tensors):
            return None
        if self._setting == "auto" and not (
            tensors[0].is_cuda and _may_fuse_attention() and pays(block, tensors[0])
        ):
            return None
        if type(block) not in self._graphs:
            self._graphs[type(block)] = _Graphs(only_attention=self._setting == "auto")
        graphs = self._graphs[type(block)]
        # After a failure, graphs that exist stay in use: a recomputation may need them.
        kind = id(block), *((x.shape, x.requires_grad) for x in tensors)
        if graphs.failed and kind not in self._succeeded:
            return None
        function = graphs.function_for(tensors)
        for tensor in tensors:  # A recomputation keeps the inputs that it has seen in use.
            tensor.dim()
        try:
            with (
                compiler.without_function_modes(),
                self._hold(block, (tensors[0],)),
                compiler.plain_modules(modules, self._cast_hook, compiler.weights_in_use(modules)),
                compiler.partitioning(selective=self._selective),
            ):
                result, updates = function(block, args, kwargs, cache_at)
        except compiler.compile_errors() as error:
            graphs.failed = True
            self._succeeded.discard(kind)
            if not graphs.declined:
                self._note(block, error)
            return None
        self._succeeded.add(kind)
        for keys, values in updates:
            assert cache is not None
            cache.update(keys, values, layer)
        return (result,)

    def _note(self, block: nn.Module, error: Exception) -> None:
        if not self._noted:
            self._noted = True
            reason = " ".join(str(error).strip().splitlines()[:2])[:300]
            warnings.warn(
                f"{type(block).__name__} cannot be compiled, so it runs eagerly, with the same "
                f"result. Set compile=False to skip the attempt. The compiler said: {reason}",
                stacklevel=2,
            )


def _may_fuse_attention() -> bool:
    """A program that turns off every fused kernel may want second derivatives."""
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()


def pays(block: nn.Module, hidden: Tensor) -> bool:
    """On a GPU, would compiling this call gain more than it costs?"""
    if not (hidden.dim() > 1 and hidden.numel()):
        return False
    with internals.no_subclasses():
        numel = sum(param.numel() for param in block.parameters())
    return numel >= LEAST_NUMEL and hidden.numel() // hidden.size(-1) * numel >= _LEAST_WORK
