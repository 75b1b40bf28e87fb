"""What a hook can learn about the backward pass that calls it. Torch keeps all this private."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_RUN_FUNCTION = {
    method.__code__ for name, method in vars(BackwardCFunction).items() if name.startswith("apply")
}


def running_node() -> Node:
    return torch._C._current_autograd_node()


def next_node_number() -> int:
    """Return the number that this thread's next node will get."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    """Nodes are numbered as forward makes them, and backward runs the highest first."""
    return node._sequence_nr()


def run_at_once(node: Node) -> None:
    """Give a node an accumulator's priority, so that gradients do not pile up before it."""
    node._set_sequence_nr(2**63 - 1)  # type: ignore[attr-defined]


def hook_count(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ())


def node_notes(node: Node) -> dict[Any, Any]:
    """Return a dict that lives as long as the node, which its Python wrapper does not."""
    notes: Any = node.metadata  # Torch declares a method, but it is an attribute.
    return notes


def is_accumulator(node: Node) -> bool:
    return isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def is_saved(leaf: Tensor) -> bool:
    """Does anything in C++ refer to this tensor, beside its own gradient accumulator?"""
    users = leaf._use_count  # type: ignore[attr-defined]
    with torch._C.DisableTorchFunction():
        if users() == 1 or leaf.is_inference() or not (leaf.requires_grad and leaf.is_leaf):
            return users() > 1
        with torch.inference_mode(False):
            accumulator = get_gradient_edge(leaf)  # Made if there is none, so that it counts once.
        return accumulator is not None and users() > 2


def with_next_version(tensor: Tensor) -> Tensor:
    """Return an alias that is one version ahead, on a counter of its own."""
    alias = tensor.data
    torch._C._autograd._unsafe_set_version_counter((alias,), (tensor._version + 1,))
    return alias


def is_custom_function(node: Node) -> bool:
    return isinstance(node, BackwardCFunction)


def inside_custom_forward() -> bool:
    """A custom function turns forward-mode gradients off too, which ``no_grad`` does not."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def inside_custom_function() -> bool:
    """Is the caller in a custom function's forward or backward?"""
    return is_custom_function(running_node()) or inside_custom_forward()


def successors(node: Node) -> Iterator[Node]:
    return (each for each, _ in node.next_functions if each is not None)


def enclosing_node() -> Node | None:
    """Return the custom function whose backward started the running one, if there is one."""
    for frame in call_stack(sys._getframe()):
        if frame.f_code in _RUN_FUNCTION:
            return frame.f_locals["self"]
    return None


def running_graph() -> set[Node] | None:
    """Return the nodes of the running backward, or None if it did not start from Python."""
    current = running_node()
    frontier = list(_roots())
    seen = set(frontier)
    # Torch does not count a lone root as part of its graph.
    nodes = {root for root in seen if root is current or will_run(root)}
    while frontier:
        for node in successors(frontier.pop()):
            if node not in seen and will_run(node):
                seen.add(node)
                nodes.add(node)
                frontier.append(node)
    return nodes if current in nodes else None


def _roots() -> Iterator[Node]:
    # Torch lists a graph only before its first node runs, so ask the callers of backward
    # instead. On a GPU, they wait in another thread than the one that runs hooks.
    frames = sys._current_frames()
    # A frame that refers to itself would keep its callers' tensors until the next collection.
    frames[threading.get_ident()] = sys._getframe(1)
    for innermost in frames.values():
        for frame in call_stack(innermost):
            if frame.f_code is _RUN_BACKWARD:
                for root in frame.f_locals.get("t_outputs", ()):
                    yield (get_gradient_edge(root) if isinstance(root, Tensor) else root).node


def will_run(node: Node) -> bool:
    """Is the node a part of the running backward?"""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # A leaf whose gradient ``autograd.grad`` returns rather than adds.
        return False


def call_stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and then its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back
