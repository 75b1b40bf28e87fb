"""The private torch names that compiling a block relies on."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.utils import _python_dispatch

from overbrim.platform.ownership import CastingHook, CastingMode, is_internal
from overbrim.platform.torch_private import internals

_SHARED_HOOK_KEY = -1
_HOOK_KINDS = "forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"
_HOOK_TABLES = attrgetter(*(f"_{kind}" for kind in _HOOK_KINDS))
_GLOBAL_HOOK_TABLES = attrgetter(*(f"_global_{kind}" for kind in _HOOK_KINDS))
scaled_mm, assert_async = torch._scaled_mm, torch._assert_async


def inductor(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    from overbrim.platform.torch_private.inductor import compile_graph

    return compile_graph(graph, inputs)


def compile_errors() -> tuple[type[Exception], ...]:
    """These come before any of the code has run."""
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


def tracing() -> AbstractContextManager[None]:
    """Refuse NumPy's random functions, for which Dynamo would substitute torch's generator."""
    return torch._dynamo.config.patch(use_numpy_random_stream=True)


def partitioning(*, selective: bool) -> AbstractContextManager[None]:
    """``selective`` saves only the results of matmuls and attention, and recomputes the rest."""
    from torch._functorch import config

    options = {
        "aggressive_recomputation": selective,
        "donated_buffer": False,  # Otherwise retain_graph would raise.
        "force_non_lazy_backward_lowering": True,  # In backward it is too late to fall back.
    }
    return config.patch({name: on for name, on in options.items() if hasattr(config, name)})


def is_at_work() -> bool:
    """Is the caller the compiler's own code, while it traces a function or builds its graph?"""
    return torch._guards.CompileContext.try_get() is not None


def call_eagerly(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """In a traced ``__torch_function__``: break the graph, and make the call outside it."""
    return torch.compiler.disable(_call)(func, args, kwargs)


def _call(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def edits_a_parameter(graph: torch.fx.GraphModule) -> bool:
    """Tracing runs a graph on fake tensors, which keep the versions that it gave them."""
    inputs = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    return any(isinstance(x, nn.Parameter) and x._version for x in inputs)


def draws_in_python() -> bool:
    """In a backend: did the code that was just traced call Python's ``random``?"""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().output.random_calls)


def exposes_an_intermediate(graph: torch.fx.GraphModule) -> bool:
    """Is one floating-point output of the graph used to compute another?

    Autograd sees a compiled graph as one node, so it never forms that tensor's whole gradient.
    """

    def is_float(node: torch.fx.Node) -> bool:
        value = node.meta.get("example_value")
        return isinstance(value, Tensor) and value.is_floating_point()

    outputs = set(filter(is_float, graph.graph.output_node().all_input_nodes))
    used: set[torch.fx.Node] = set()
    for node in reversed(graph.graph.nodes):
        if node in outputs or node in used:
            used.update(node.all_input_nodes)
    return any(node.op != "placeholder" for node in outputs & used)


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def engine_modes() -> list[Any]:
    """Return the active modes that cast the operands of a model's own code."""
    return [mode for mode in function_modes() if isinstance(mode, CastingMode)]


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def has_programs_mode() -> bool:
    """Is a function or dispatch mode active that is neither ours nor torch's own?"""
    modes = *function_modes(), *_python_dispatch._get_current_dispatch_mode_stack()
    homes = (type(mode).__module__ for mode in modes if not is_internal(mode))
    return not all(home.startswith(("torch.", "overbrim.")) for home in homes)


def is_observed_by_a_mode() -> bool:
    """Would a mode of the program's, or one such as torch's FLOP counter, see each operator?"""
    dispatching = _python_dispatch._get_current_dispatch_mode_stack()
    return has_programs_mode() or not all(map(is_internal, dispatching))


@contextmanager
def without_function_modes() -> Iterator[None]:
    modes = [torch.overrides._pop_mode() for _ in function_modes()]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


def modules_in(root: nn.Module) -> list[nn.Module]:
    """Return ``root.modules()``, parents before their children, at a fifth of the cost.

    This and the functions below run for each call of a block, which the GPU may be waiting for.
    """
    found = [root]
    for module in found:
        if module._modules:
            found += [child for child in module._modules.values() if child is not None]
    return list(dict.fromkeys(found))


def hooks_of(modules: Sequence[nn.Module]) -> list[Callable[..., Any]]:
    """Return every hook that would run for a call of these modules."""
    tables = chain(_GLOBAL_HOOK_TABLES(_module), *map(_HOOK_TABLES, modules))
    return [hook for table in filter(None, tables) for hook in table.values()]


def parameters_of(modules: Sequence[nn.Module], without: Container[int]) -> dict[int, Tensor]:
    """Return the modules' own parameters by id, but for those with these ids."""
    params = (param for module in modules for param in module._parameters.values())
    return {id(p): p for p in params if p is not None and id(p) not in without}


def weights_in_use(modules: Sequence[nn.Module], ids: Container[int]) -> dict[int, Tensor]:
    """Return what the modules' code gets for each of these parameters, by the parameter's id."""
    tables: list[Any] = [module._parameters for module in modules]
    return {id(p): table[name] for table in tables for name, p in table.items() if id(p) in ids}


def is_transformed() -> bool:
    """Is the caller under ``torch.func``, forward-mode differentiation or a TorchScript trace?"""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or internals.inside_a_transform() or torch.jit.is_tracing()


def is_unwatched(modules: Sequence[nn.Module]) -> bool:
    """Would none of the user's hooks, modes or graphs see inside the first module's ``forward``?"""
    return (
        all(map(is_internal, (*hooks_of(modules[1:]), *function_modes())))
        and not is_transformed()
        and not any(map(internals.is_compiled, modules))
    )


@contextmanager
def plain_modules(modules: Sequence[nn.Module], weights: Mapping[int, Tensor]) -> Iterator[None]:
    """Inside, the modules have plain tables of ``weights``, and no hook but a ``CastingHook``.

    ``weights`` is by the parameters' ids. A parameter that it lacks stays as it is.
    """
    before: list[tuple[dict[str, Any], dict[str, Any]]] = []
    try:
        for fields in map(vars, modules):
            plain: dict[str, Any] = {}
            if (table := fields["_parameters"]) or type(table) is not dict:
                plain["_parameters"] = {name: weights.get(id(p), p) for name, p in table.items()}
            if hooks := fields["_forward_pre_hooks"]:
                hook = hooks.get(_SHARED_HOOK_KEY)
                kept = {_SHARED_HOOK_KEY: hook} if isinstance(hook, CastingHook) else {}
                plain["_forward_pre_hooks"] = OrderedDict(kept)
            if fields["_forward_hooks"]:
                plain["_forward_hooks"] = OrderedDict()
            if fields.get("_compiled_call_impl") is not None:
                plain["_compiled_call_impl"] = None
            if plain:
                before.append((fields, {name: fields[name] for name in plain}))
                fields.update(plain)
        yield
    finally:
        for fields, tables in before:
            fields.update(tables)
