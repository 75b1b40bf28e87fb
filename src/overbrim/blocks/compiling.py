"""Run a block through ``torch.compile``, with one graph for all blocks that are alike.

A block that cannot be one graph runs as written, and each of its children is compiled if it can be.
Calls with and without gradients are compiled alike, so that they give equal results.
"""

from __future__ import annotations

import re
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.blocks.cache_stand_in import CacheStandIn, empty_layer, is_cache, replay
from overbrim.blocks.history import ChoiceHistory
from overbrim.blocks.host import BlockHost
from overbrim.blocks.huggingface import has_fused_attention
from overbrim.blocks.parts import run_with_parts
from overbrim.blocks.recompute.call_arguments import CallArguments
from overbrim.ops.attention import shared_keys
from overbrim.ops.experts.layers import BlockExperts
from overbrim.planner.block_plan import WHOLE, BlockPlan
from overbrim.platform.torch_private import compiler, internals

_Dimensions = frozenset[tuple[int, int]]  # each is a tensor's position, and one of its dimensions
_NOT_RUN = object()
# Fused attention and our operators have no second derivative, but for those of experts.
_DIFFERENTIABLE_ONCE = re.compile(r"dot_product|varlen|overbrim\.(?!routed_|sort_choices)")


def _with_argument(args: Any, kwargs: Any, at: int | str | None, value: Any) -> tuple[Any, Any]:
    """Return the arguments with ``value`` at a position or keyword. None changes nothing."""
    if isinstance(at, str):
        return args, {**kwargs, at: value}
    return (args if at is None else (*args[:at], value, *args[at + 1 :])), kwargs


def _with_usual_strides(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Give contiguous hidden states the strides of a new tensor, without a copy.

    A dimension of size 1 may have any stride, and Dynamo compiles a graph for each. Flux's blocks
    pass on slices, so with a batch of one they would not share the first block's graph.
    """
    views: dict[int, Tensor] = {}  # A tensor that is passed twice stays one tensor.

    def usual(x: Any) -> Any:
        is_hidden = type(x) is Tensor and not x.is_nested and x.dim() == 3 and len(x) == 1
        if (
            is_hidden
            and x.layout == torch.strided
            and x.is_contiguous()
            and x.stride(0) != x.numel()
        ):
            return views.setdefault(id(x), x.view(-1).view(x.shape))
        return x

    return tuple(map(usual, args)), {name: usual(x) for name, x in kwargs.items()}


def _forward(
    forward: Callable[..., Any],
    module: nn.Module,
    args: Any,
    kwargs: Any,
    cache_at: int | str | None,
) -> Any:
    """The function that is compiled. It returns the result, and what goes into the KV cache.

    ``forward`` is that of the module's class. Dynamo cannot look it up in a class that is marked
    ``allow_in_graph``, as most of diffusers' blocks are.
    """
    cache = CacheStandIn()
    kwargs = shared_keys.with_stand_in(module, kwargs, cache.updates)
    args, kwargs = _with_argument(args, kwargs, cache_at, cache)
    return forward(module, *args, **kwargs), cache.updates


class _Graphs:
    """The compiled code for one kind of module: static at first, dynamic where shapes have varied.

    Given shapes always get the same function, so a recomputation meets the graph of its forward.
    """

    def __init__(self, *, only_attention: bool) -> None:
        self._only_attention = only_attention
        self.failed = False  # a compilation has failed, so no new one is tried
        self.declined = False  # it failed because the graph has no fused attention
        self.succeeded: set[tuple[Any, ...]] = set()  # the calls that have a graph
        self.attempts = ChoiceHistory[bool]()  # whether each forward of a call used its graph
        self._varying: _Dimensions = frozenset()
        self._varying_for: dict[tuple[torch.Size, ...], _Dimensions] = {}
        self._functions: dict[tuple[_Dimensions, bool, bool], Callable[..., Any]] = {}

    def _compile(self, dynamic: bool | None, selective: bool) -> Callable[..., Any]:
        # Copy the code object: Dynamo keeps graphs, and counts them against a limit, for each one.
        own = types.FunctionType(_forward.__code__.replace(), globals())
        reference = weakref.ref(self)

        def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            graphs: Any = reference()
            graphs._check(graph)
            with compiler.partitioning(selective=selective):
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
        # Inductor misreads such a number, and Dynamo leaves the generator where it was.
        if compiler.draws_in_python():
            raise RuntimeError("it draws from Python's random generator")
        if compiler.exposes_an_intermediate(graph):
            raise RuntimeError("it keeps or returns an inner tensor, whose gradient would be lost")
        # Compiled code has no second derivative. A block with fused attention has none anyway.
        if self._only_attention and not _DIFFERENTIABLE_ONCE.search(code):
            self.declined = True
            raise RuntimeError("it has no fused attention")

    def function_for(self, tensors: list[Tensor], selective: bool) -> Callable[..., Any]:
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
        # Evaluation has functions of its own, so that it cannot use up training's recompile limit.
        if (key := (varying, torch.is_grad_enabled(), selective)) not in self._functions:
            self._functions[key] = self._compile(None if varying else False, selective)
        return self._functions[key]


class Compiler:
    """Holds the graphs of one model's blocks. The thread that runs a block calls it.

    With ``only_attention``, as under ``compile="auto"``, a block needs fused attention.
    """

    def __init__(self, host: BlockHost, *, only_attention: bool) -> None:
        self._host, self._only_attention, self._warned = host, only_attention, False
        self._graphs: dict[tuple[Any, ...], _Graphs] = {}
        self._generating = False

    def generate(self, _: nn.Module, generate: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The handler of ``generate``. Its prefill stays eager, like the decoding that follows."""
        before, self._generating = self._generating, True
        try:
            return generate(*args, **kwargs)
        finally:
            self._generating = before

    def compilable(self, block: nn.Module, forward: Callable[..., Any]) -> tuple[str, ...]:
        """Name the block and its children that no hook or mode of the program's sees inside."""
        if (
            not _is_own_forward(block, forward)
            or compiler.has_dispatch_mode()
            or (self._only_attention and not _may_fuse_attention())
        ):
            return ()
        children = dict(block.named_children())
        if compiler.is_unwatched(compiler.modules_in(block)):
            return WHOLE, *children
        return tuple(n for n, m in children.items() if compiler.is_unwatched(list(m.modules())))

    def run(
        self, plan: BlockPlan, block: nn.Module, eager: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Run a call as one graph, or else compile each child that can be one."""
        if self._generating and any(map(is_cache, (*args, *kwargs.values()))):
            return eager(*args, **kwargs)
        if WHOLE in plan.compiled:
            modules = compiler.modules_in(block)
            graphs = self._graphs_for(modules, self._only_attention)
            if (result := self._try(graphs, modules, args, kwargs, plan.selective)) is not _NOT_RUN:
                return result
            if graphs.declined or not graphs.failed:
                return eager(*args, **kwargs)
        only_attention = self._only_attention and not has_fused_attention(block)

        def run_part(part: nn.Module, eager: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            result = _NOT_RUN
            if _is_own_forward(part, eager):
                modules = compiler.modules_in(part)
                graphs = self._graphs_for(modules, only_attention)
                result = self._try(graphs, modules, args, kwargs, plan.selective)
            return eager(*args, **kwargs) if result is _NOT_RUN else result

        parts = (child for name, child in block.named_children() if name in plan.compiled)
        return run_with_parts(run_part, parts, eager, args, kwargs)

    def _graphs_for(self, modules: list[nn.Module], only_attention: bool) -> _Graphs:
        """Layers of one class may differ, as the dense and the sparse ones of a mixture do."""
        key = type(modules[0]), only_attention, *(type(each).__name__ for each in modules)
        if key not in self._graphs:
            self._graphs[key] = _Graphs(only_attention=only_attention)
        return self._graphs[key]

    def _try(
        self, graphs: _Graphs, modules: list[nn.Module], args: Any, kwargs: Any, selective: bool
    ) -> Any:
        """Return the result of a module's graph, or ``_NOT_RUN`` if none of its code ran.

        ``modules`` is that module, and then all those inside it.
        """
        module = modules[0]
        caches = {at: x for at, x in (*enumerate(args), *kwargs.items()) if is_cache(x)}
        cache_at, cache = next(iter(caches.items()), (None, None))
        layer = empty_layer(cache, modules) if len(caches) == 1 else None
        if caches and layer is None:
            return _NOT_RUN
        args, kwargs = _with_argument(args, kwargs, cache_at, None)
        args, kwargs = _with_usual_strides(*shared_keys.without_views(module, args, kwargs))
        tensors = [x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not tensors or any(type(x) not in (Tensor, nn.Parameter) for x in tensors):
            return _NOT_RUN
        # After a failure, graphs that exist stay in use: a recomputation may need them.
        call = id(module), *((x.shape, x.requires_grad) for x in tensors)
        if not graphs.attempts.choose(call, lambda: not graphs.failed or call in graphs.succeeded):
            return _NOT_RUN
        function = graphs.function_for(tensors, selective)
        # Touch each input, also inside objects: a recomputation keeps only those that were read.
        for tensor in CallArguments(args, kwargs).tensors:
            tensor.dim()
        experts = BlockExperts(modules)
        params = compiler.parameters_of(modules, without=experts.in_pieces)
        try:
            with (
                compiler.without_function_modes(),
                self._host.hold(module, params, tensors[0], compiled=True),
                compiler.plain_modules(modules, compiler.weights_in_use(modules, params)),
                experts.traceable(),
                compiler.tracing(),
            ):
                result, updates = function(type(module).forward, module, args, kwargs, cache_at)
        except compiler.compile_errors() as error:
            graphs.failed = True
            graphs.succeeded.discard(call)
            graphs.attempts.choose(call, lambda: False)
            if not graphs.declined:
                self._warn_once(module, error)
            return _NOT_RUN
        graphs.succeeded.add(call)
        replay(updates, cache, layer)
        shared_keys.replay(updates, kwargs)
        return result

    def _warn_once(self, block: nn.Module, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            reason = " ".join(str(error).strip().splitlines()[:2])[:300]
            warnings.warn(
                f"{type(block).__name__} cannot be compiled as one graph, so its own code runs "
                "eagerly, with the same result. Set compile=False to skip the "
                f"attempt. The compiler said: {reason}",
                stacklevel=2,
            )


def _is_own_forward(module: nn.Module, forward: Callable[..., Any]) -> bool:
    return getattr(forward, "__func__", None) is type(module).forward


def _may_fuse_attention() -> bool:
    """Is a fused SDPA kernel on? A program that turns them all off may want second derivatives."""
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()
