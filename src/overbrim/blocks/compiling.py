"""Run a block through ``torch.compile``, with one graph for all blocks that are alike.

A block that cannot be one graph runs as written, and each of its children is compiled if it can be.
"""

from __future__ import annotations

import functools
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.blocks.cache_stand_in import CacheStandIn, empty_layer, is_cache
from overbrim.blocks.host import BlockHost
from overbrim.blocks.huggingface import has_fused_attention
from overbrim.blocks.parts import run_with_parts
from overbrim.platform.torch_private import compiler, internals

_Dimensions = frozenset[tuple[int, int]]  # each is a tensor's position, and one of its dimensions
_NOT_RUN = object()


def _with_argument(args: Any, kwargs: Any, at: int | str | None, value: Any) -> tuple[Any, Any]:
    """Return the arguments with ``value`` at a position or keyword. None changes nothing."""
    if isinstance(at, str):
        return args, {**kwargs, at: value}
    return (args if at is None else (*args[:at], value, *args[at + 1 :])), kwargs


def _forward(module: nn.Module, args: Any, kwargs: Any, cache_at: int | str | None) -> Any:
    """The function that is compiled. It returns the result, and what goes into the KV cache."""
    cache = CacheStandIn()
    args, kwargs = _with_argument(args, kwargs, cache_at, cache)
    return type(module).forward(module, *args, **kwargs), cache.updates


class _Graphs:
    """The compiled code for one kind of module: static at first, dynamic where shapes have varied.

    Given shapes always get the same function, so a recomputation meets the graph of its forward.
    """

    def __init__(self, *, only_attention: bool) -> None:
        self._only_attention = only_attention
        self.failed = False  # a compilation has failed, so no new one is tried
        self.declined = False  # it failed because the graph has no fused attention
        self.succeeded: set[tuple[Any, ...]] = set()  # the calls that have a graph
        self._varying: _Dimensions = frozenset()
        self._varying_for: dict[tuple[torch.Size, ...], _Dimensions] = {}
        self._functions: dict[_Dimensions, Callable[..., Any]] = {}

    def _compile(self, dynamic: bool | None) -> Callable[..., Any]:
        # Copy the code object: Dynamo keeps graphs, and counts them against a limit, for each one.
        own = types.FunctionType(_forward.__code__.replace(), globals())
        reference = weakref.ref(self)

        def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            graphs: Any = reference()
            graphs._check(graph)
            return compiler.inductor(graph, inputs)

        return torch.compile(own, backend=backend, fullgraph=True, dynamic=dynamic)

    def _check(self, graph: torch.fx.GraphModule) -> None:
        """Raise if the program could tell this graph from its eager code."""
        parts = (each for each in graph.modules() if isinstance(each, torch.fx.GraphModule))
        code = "\n".join(str(node.target) for each in parts for node in each.graph.nodes)
        # Dynamo turns an assignment to ``.data`` into ``set_``, and hides the new version.
        if any(name in code for name in ("get_data_attr", "set_data", "'set_'")):
            raise RuntimeError("its code uses .data, through which an edit would go unseen")
        if compiler.edits_a_parameter(graph):
            raise RuntimeError("its code edits a weight, which has to reach the master")
        # Compiled code has no second derivative. A block with fused attention has none anyway.
        if self._only_attention and not any(name in code for name in ("dot_product", "varlen")):
            self.declined = True
            raise RuntimeError("it has no fused attention")

    def function_for(self, tensors: list[Tensor]) -> Callable[..., Any]:
        """Return the function for these inputs, and mark their dimensions that have varied."""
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


class Compiler:
    """Holds the graphs of one model's blocks. The thread that runs a block calls it.

    With ``only_attention``, as under ``compile="auto"``, a block needs fused attention.
    """

    def __init__(self, host: BlockHost, *, only_attention: bool) -> None:
        self._host, self._only_attention, self._warned = host, only_attention, False
        self._graphs: dict[tuple[Any, ...], _Graphs] = {}

    def accepts(self, block: nn.Module, forward: Callable[..., Any]) -> bool:
        """Is ``forward`` the class's own, with no hook or mode of the program's to see inside?"""
        return (
            _is_own_forward(block, forward)
            and compiler.is_unwatched(list(block.modules()))
            and not compiler.has_dispatch_mode()
            and (not self._only_attention or _may_fuse_attention())
        )

    def run(
        self,
        block: nn.Module,
        eager: Callable[..., Any],
        args: Any,
        kwargs: Any,
        *,
        selective: bool,
    ) -> Any:
        """Run an accepted call as one graph, or else compile each child that can be one."""
        graphs = self._graphs_for(block, self._only_attention)
        if (result := self._try(graphs, block, args, kwargs, selective)) is not _NOT_RUN:
            return result
        if graphs.declined or not graphs.failed:
            return eager(*args, **kwargs)
        only_attention = self._only_attention and not has_fused_attention(block)
        run_part = functools.partial(self._run_part, only_attention, selective)
        return run_with_parts(run_part, block.children(), eager, args, kwargs)

    def _run_part(
        self,
        only_attention: bool,
        selective: bool,
        part: nn.Module,
        eager: Callable[..., Any],
        args: Any,
        kwargs: Any,
    ) -> Any:
        result = _NOT_RUN
        if _is_own_forward(part, eager):
            graphs = self._graphs_for(part, only_attention)
            result = self._try(graphs, part, args, kwargs, selective)
        return eager(*args, **kwargs) if result is _NOT_RUN else result

    def _graphs_for(self, module: nn.Module, only_attention: bool) -> _Graphs:
        """Layers of one class may differ, as the dense and the sparse ones of a mixture do."""
        key = type(module), only_attention, *(type(each).__name__ for each in module.modules())
        if key not in self._graphs:
            self._graphs[key] = _Graphs(only_attention=only_attention)
        return self._graphs[key]

    def _try(
        self, graphs: _Graphs, module: nn.Module, args: Any, kwargs: Any, selective: bool
    ) -> Any:
        """Return the module's result from its graph, or ``_NOT_RUN`` if none of its code ran."""
        modules = list(module.modules())
        caches = {at: x for at, x in (*enumerate(args), *kwargs.items()) if is_cache(x)}
        cache_at, cache = next(iter(caches.items()), (None, None))
        layer = empty_layer(cache, modules) if len(caches) == 1 else None
        if caches and layer is None:
            return _NOT_RUN
        args, kwargs = _with_argument(args, kwargs, cache_at, None)
        tensors = [x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not tensors or any(type(x) not in (Tensor, nn.Parameter) for x in tensors):
            return _NOT_RUN
        # After a failure, graphs that exist stay in use: a recomputation may need them.
        call = id(module), *((x.shape, x.requires_grad) for x in tensors)
        if graphs.failed and call not in graphs.succeeded:
            return _NOT_RUN
        function = graphs.function_for(tensors)
        for tensor in tensors:  # Touch each input: a recomputation keeps only those that were read.
            tensor.dim()
        try:
            with (
                compiler.without_function_modes(),
                self._host.hold(module, (tensors[0],), compiled=True),
                compiler.plain_modules(modules, compiler.weights_in_use(modules)),
                compiler.partitioning(selective=selective),
            ):
                result, updates = function(module, args, kwargs, cache_at)
        except compiler.compile_errors() as error:
            graphs.failed = True
            graphs.succeeded.discard(call)
            if not graphs.declined:
                self._warn_once(module, error)
            return _NOT_RUN
        graphs.succeeded.add(call)
        for keys, values in updates:
            caches[cache_at].update(keys, values, layer)
        return result

    def _warn_once(self, block: nn.Module, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            reason = " ".join(str(error).strip().splitlines()[:2])[:300]
            warnings.warn(
                f"{type(block).__name__} cannot be compiled whole, so its own code runs eagerly, "
                "with the same result, and only its parts are compiled. Set compile=False to skip "
                f"the attempt. The compiler said: {reason}",
                stacklevel=2,
            )


def _is_own_forward(module: nn.Module, forward: Callable[..., Any]) -> bool:
    return getattr(forward, "__func__", None) is type(module).forward


def _may_fuse_attention() -> bool:
    """Is a fused SDPA kernel on? A program that turns them all off may want second derivatives."""
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()
