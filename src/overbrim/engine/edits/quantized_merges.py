"""peft's ``merge`` and ``unmerge`` for LoRA layers whose base weight is quantized.

Note [merging without a write]. Quantized blocks cannot hold a sum, so ``merge`` only lists the
adapter in the layer's ``merged_adapters``, and the stored and working weights stay the base. Each
read of the parameter dequantizes a copy, and runs peft's own merge on that (``layer_merge.py``).
For the length of its forward, the layer is made to look unmerged with those adapters active, so
peft applies them as usual, and reads give the base. Whatever would part the base from its adapters
while they are merged raises.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from overbrim.chunks import merges
from overbrim.chunks.chunk import Slot
from overbrim.engine.edits import merged_values
from overbrim.engine.edits.layer_merge import (
    LayerMerge,
    adapter_params,
    is_reproducible,
    layer_missing,
)
from overbrim.engine.engine import Engine
from overbrim.engine.weights.module_methods import override
from overbrim.errors import Unsupported
from overbrim.hooks.forward_wrapper import ForwardWrapper
from overbrim.platform.ownership import internal

_UNLOAD = "unload_and_optionally_merge_module"  # peft calls it on any layer that has it.
_KEPT_AS = "_overbrim_merges"


@internal
class ModuleMerges:
    """The merges into the quantized weights of one module, which keeps this object alive.

    peft nests a layer around the module for each adapted stack of experts. The outermost one may
    run them all, so one object serves the whole nest. Only the thread that runs the model uses it.
    """

    def __init__(self, engine: Engine, layers: Sequence[Any], *, is_shared: bool) -> None:
        """``is_shared``: another module uses one of the quantized weights too."""
        self._engine, self._is_shared = engine, is_shared
        self._layers = list(map(weakref.ref, layers))
        self._merges: dict[Slot, LayerMerge] = {}
        self._is_suspended = False
        self._installed = ExitStack()  # removes the wrappers and the hook that merges need

    # --- In place of the layers' own methods ---

    def merge(
        self, layer: Any, safe_merge: bool = False, adapter_names: list[str] | None = None
    ) -> None:
        """Record a merge. With ``safe_merge``, first let peft check the sum for NaNs."""
        from peft.tuners.tuners_utils import check_adapters_to_merge

        slot = _quantized_slot(self._engine, layer)
        assert slot is not None
        if slot in self._merges:
            self._merges[slot].check_listed()
        wanted = dict.fromkeys(check_adapters_to_merge(layer, adapter_names))
        if not (new := [name for name in wanted if adapter_params(layer, [name])]):
            return
        names = [*layer.merged_adapters, *new]
        if self._is_shared or not is_reproducible(layer, names):
            raise Unsupported(
                f"{names} cannot be merged into {slot.name}, which is quantized. That works for "
                "LoRA without lora_bias, and for one DoRA adapter, on a weight that no other layer "
                "shares. Use overbrim.export with merge=True, or leave the adapters unmerged."
            )
        merge = LayerMerge(self._engine, slot, layer, names)
        if safe_merge:
            merge.read(slot.dtype, safe_merge=True)
        # C++ code reads a present weight without asking, and would get the base.
        self._engine.settle_edits([slot])
        if slot.is_split:
            self._engine.loans.end(slot)
        self._engine.param_fetcher.kept.discard(slot.chunk)
        self._engine.evict_idle()
        if not self._merges:
            self._install(layer)
        layer.merged_adapters.extend(new)
        self._merges[slot], merges.by_slot[slot] = merge, self
        slot.revision += 1

    def unmerge(self, layer: Any) -> None:
        """Forget a layer's merges. If it has none, peft's own method warns."""
        slot = _quantized_slot(self._engine, layer)
        if slot is None or self._merges.pop(slot, None) is None:
            type(layer).unmerge(layer)
            return
        layer.merged_adapters.clear()
        del merges.by_slot[slot]
        slot.revision += 1
        merged_values.pointed_at.clear()
        if not self._merges:
            self._installed.close()

    def unload(self, layer: Any, merge: bool, **options: Any) -> Any:
        """Return the module that replaces ``layer``, unless a merge would be lost with it."""
        self.check_unload(merge=merge)
        stock = getattr(type(layer), _UNLOAD, None)
        return layer.get_base_layer() if stock is None else stock(layer, merge=merge, **options)

    def check_unload(self, *, merge: bool) -> None:
        if merge or self._merges:
            raise Unsupported(
                "Adapters cannot be merged into quantized weights and then unloaded, because those "
                "weights cannot be changed. Use overbrim.export with merge=True, or "
                "merge_adapter() alone. To drop the adapters, call unmerge_adapter() first."
            )

    # --- Reads ---

    def is_merged(self, slot: Slot) -> bool:
        """Ask the layer, since a recomputation puts its attributes back as they were in forward."""
        layer = self._merges[slot].layer()
        return layer is None or bool(layer.merged_adapters)

    def reader(self, slot: Slot) -> Callable[[torch.dtype], Tensor]:
        return self._merges[slot].read

    # --- Forward ---

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside, the layers apply their merged adapters as unmerged ones. It is reentrant."""
        with ExitStack() as undo:
            if not self._is_suspended:
                undo.callback(setattr, self, "_is_suspended", False)
                self._is_suspended = True
                for merge in self._merges.values():
                    undo.enter_context(merge.suspended())
            yield

    def _install(self, layer: Any) -> None:
        """Intercept the calls of the nest's modules, until the last merge is undone."""
        handlers = {each: self._call_layer for ref in self._layers if (each := ref()) is not None}
        for module, handler in (handlers | {layer.get_base_layer(): self._call_base}).items():
            wrapper = ForwardWrapper(module, "forward", handler, breaks_graph=True)
            self._installed.callback(wrapper.remove)
        self._installed.enter_context(layer.lora_dropout.register_forward_hook(_keep_eager))

    def _call_layer(self, _: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a layer's forward with its merged adapters applied. Backward through it raises."""
        for layer in [merge.layer() for merge in self._merges.values()]:
            if layer is not None and layer.disable_adapters:  # peft's own forward unmerges too.
                self.unmerge(layer)
        if self._is_suspended or not self._merges:
            return forward(*args, **kwargs)
        with self.suspended():
            result = forward(*args, **kwargs)
        if result.requires_grad:
            result.register_hook(_refuse_backward)
        # As in ``merge``, leave no base present for C++ code to read.
        if calls := self._engine.param_fetcher.call_stack:
            calls[0].held.callback(self._engine.evict_idle)
        return result

    def _call_base(self, _: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._is_suspended:
            raise layer_missing(next(iter(self._merges)))
        return forward(*args, **kwargs)


def _keep_eager(*_: Any) -> None:
    """A hook that never runs. It is unmarked, so its block is not compiled past our wrappers."""


def _refuse_backward(_: Tensor) -> NoReturn:
    raise Unsupported(
        "Backward cannot pass through an adapter that was merged into a quantized weight in "
        "forward. Call unmerge_adapter() and zero_grad(), and run forward again."
    )


def _quantized_slot(engine: Engine, layer: Any) -> Slot | None:
    """Return the slot of the weight that one of peft's layers adapts, if that is quantized."""
    wanted = getattr(layer, "parameter_name", None)
    params = (p for name, p in layer.get_base_layer().named_parameters() if wanted in (None, name))
    return next((s for s in map(engine.slot_of, params) if s and s.chunk.quantized), None)


def _unload_checked(tuner: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run ``unload`` or ``merge_and_unload``, or refuse before any dense layer is unloaded."""
    for fields in map(vars, tuner.modules()):
        if _UNLOAD in fields:
            fields[_UNLOAD].owner.check_unload(merge=method.__name__ != "unload")
    return method(*args, **kwargs)


def install_merges(engine: Engine, model: nn.Module) -> None:
    """Take over the merging and unloading of each of peft's layers on a quantized weight."""
    peft = sys.modules.get("peft.tuners.tuners_utils")
    if peft is None or not any(chunk.quantized for chunk in engine.chunks):
        return
    nests: dict[nn.Module, list[Any]] = {}
    for module in model.modules():
        if isinstance(module, peft.BaseTunerLayer):
            nests.setdefault(module.get_base_layer(), []).append(module)
        elif isinstance(module, peft.BaseTuner):
            ForwardWrapper(module, "unload", _unload_checked)
            ForwardWrapper(module, "merge_and_unload", _unload_checked)
    owners = Counter(id(p) for each in model.modules() for p in each.parameters(recurse=False))
    for base, layers in nests.items():
        slots = {layer: slot for layer in layers if (slot := _quantized_slot(engine, layer))}
        if not slots:
            continue
        is_shared = len(set(slots.values())) < len(slots)
        is_shared |= any(owners[id(slot.param)] > 1 for slot in slots.values())
        owner = vars(base)[_KEPT_AS] = ModuleMerges(engine, layers, is_shared=is_shared)
        for layer in layers:
            override(layer, _UNLOAD, owner.unload)
        for layer in slots:
            override(layer, "merge", owner.merge)
            override(layer, "unmerge", owner.unmerge)
