"""Run torch functions on quantized weights with their merged adapters added.

See Note [merging without a write].
"""

from __future__ import annotations

from collections import deque
from typing import Any

from torch import Tensor

from overbrim.chunks import merges
from overbrim.chunks.quantized import edit_refused
from overbrim.engine.weights import registry
from overbrim.engine.weights.managed import (
    POINTERS_IN_ONE_KERNEL,
    REBINDS,
    TELLS_ADDRESS,
    LikeAnyTensor,
    Managed,
    ManagedParam,
    as_plain,
    operands_of,
)
from overbrim.errors import Unsupported
from overbrim.platform.torch_private import absence, internals

# The last values whose address was taken, since a raw pointer keeps nothing alive.
pointed_at: deque[Tensor] = deque(maxlen=POINTERS_IN_ONE_KERNEL)


class MergedValues(Managed, metaclass=LikeAnyTensor):
    """A real tensor with a merged weight's values, or a view of one. Editing it raises.

    It is a copy, so an edit would silently miss the model.
    """

    @classmethod
    def run_with_values(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call ``func`` on plain tensors, and give this class to the views that it returns."""
        own = operands_of(MergedValues, args, kwargs)
        with as_plain(own):
            versions = list(map(internals.version, own))
            result = func(*args, **kwargs)
            if versions != list(map(internals.version, own)):
                raise edit_refused("one with a merged adapter")
            storages = set(map(internals.storage_id_of, own))
        if func in TELLS_ADDRESS:
            pointed_at.extend(own)
        for each in result if isinstance(result, tuple | list) else [result]:
            if type(each) is Tensor and internals.storage_id_of(each) in storages:
                each.__class__ = MergedValues
        return result


def merged_operands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the weights among a torch function's arguments that must read as merged."""
    return [each for each in operands_of(ManagedParam, args, kwargs) if _reads_as_merged(each)]


def _reads_as_merged(weight: Tensor) -> bool:
    """Not in a backward node, which must get the base that its forward multiplied by."""
    slot = registry.slot_of(weight)
    if slot not in merges.by_slot or not merges.by_slot[slot].is_merged(slot):
        return False
    return not registry.fetcher_of(slot).call_stack.is_in_backward_node()


def run_merged(func: Any, args: tuple[Any, ...], kwargs: Any, weights: list[Tensor]) -> Any:
    """Call ``func`` with new ``MergedValues`` in place of ``weights``."""
    values = {}
    for weight in weights:
        slot = registry.slot_of(weight)
        if func in REBINDS and weight is args[0]:
            raise edit_refused(slot.name)
        if func is absence.MAY_SHARE_MEMORY:
            raise Unsupported(
                f"{slot.name} is quantized and has an adapter merged, so it has no memory for "
                "`tensor.data = ...` to share. Assign its .data instead."
            )
        dtype = slot.dtype if weight is slot.param else slot.chunk.dtype
        values[id(weight)] = merges.by_slot[slot].reader(slot)(dtype)
        values[id(weight)].__class__ = MergedValues
    args, kwargs = internals.tree_map_only(Tensor, lambda x: values.get(id(x), x), (args, kwargs))
    return MergedValues.run_with_values(func, args, kwargs)
