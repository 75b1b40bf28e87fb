"""Find a model's repeated blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torch import nn

from overbrim.platform.torch_private.meta_ops import uncompiled

_LISTS = (nn.ModuleList, nn.Sequential)
Place = tuple[nn.Module, str, nn.Module]  # a parent, a name in it, and the block of that name


def _kind(module: nn.Module) -> object:
    """Return what two modules must share to count as blocks of one kind."""
    module = uncompiled(module)
    return tuple(map(type, module)) if type(module) is nn.Sequential else type(module)


def _is_declared(module: nn.Module) -> bool:
    """Has Transformers marked this as a layer? Then it is a block even if it is the only one."""
    return any(c.__name__ == "GradientCheckpointingLayer" for c in type(uncompiled(module)).__mro__)


def _could_be_block(module: nn.Module) -> bool:
    """Does it have parameters and a forward, and is it more than one stock layer?"""
    module = uncompiled(module)
    if type(module).forward is nn.Module.forward or next(module.parameters(), None) is None:
        return False
    # A stock layer saves little but its input, so there is nothing to gain.
    stock = type(module).__module__.startswith("torch.nn.")
    return not stock or any(name != "parametrizations" for name, _ in module.named_children())


def _search(parent: nn.Module, kinds: Counter[object]) -> Iterator[Place]:
    """Yield the blocks below ``parent``. ``kinds`` counts the listed modules of each kind."""
    for name, module in parent.named_children():
        if name == "experts":
            continue
        listed = isinstance(parent, _LISTS) and kinds[_kind(module)] > 1
        if _is_declared(module):
            yield parent, name, module
        elif not (listed and _could_be_block(module)):
            yield from _search(module, kinds)
        elif _groups_blocks(module) and (inside := list(_search(module, kinds))):
            yield from inside
        else:
            yield parent, name, module


def _groups_blocks(module: nn.Module) -> bool:
    """Is this a stage that holds blocks, as in a ResNet, and so not a block itself?"""
    if type(module) is nn.Sequential:  # A row of like blocks, not one block's unlike parts.
        return len({_kind(each) for each in module}) == 1
    return "Stage" in type(module).__name__ or any(map(_is_declared, module.modules()))


def find_places(model: nn.Module) -> list[Place]:
    """Return each block once, with its parent and its name there."""
    lists = (module for module in model.modules() if isinstance(module, _LISTS))
    kinds = Counter(_kind(member) for each in lists for member in each)
    return list({id(place[2]): place for place in _search(model, kinds)}.values())


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the outermost modules that are listed with others of their kind, in order."""
    return [module for _, _, module in find_places(model)]
