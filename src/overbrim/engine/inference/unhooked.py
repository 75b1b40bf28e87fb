"""Take our hooks off the modules whose weights stay on the device, while a model generates.

Note [Unhooked modules]. Such a module's weights are pinned, and put in its ``__dict__``, where
attribute lookup finds them before it would ask the parameter table. Nothing then notices a use of
a weight, so the hooks go back on as soon as the program uses a master or edits a split weight.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.blocks.runner import is_block_hook, without_runner
from overbrim.chunks.chunk import Chunk, Presence, Slot
from overbrim.engine.engine import Engine
from overbrim.engine.weights import registry
from overbrim.engine.weights.call_guard import CallGuard
from overbrim.engine.weights.input_casts import CastInputs
from overbrim.engine.weights.module_hooks import is_fetch_hook, refusing_edits
from overbrim.engine.weights.parameter_table import ParameterTable
from overbrim.engine.weights.working_weights import WatchedWeight
from overbrim.hooks.forward_wrapper import shadowing
from overbrim.memory.arrays import in_memory
from overbrim.ops.experts.layers import without_routing
from overbrim.ops.experts.stacks import reader_of
from overbrim.platform import signals
from overbrim.platform.ownership import internal, is_internal
from overbrim.platform.torch_private import internals, module_fields, recomputation

_EDITED_VIEW = (
    "Through a view or out=, generate()",
    "Edit the weight itself, or outside generate().",
)


class _UnhookedWeight(WatchedWeight):
    """A split slot's working weight. Reads cost nothing, and an edit first puts the hooks back."""

    def rehooked(self) -> Any:
        """Return this weight, with the class that carries its edits to the master."""
        loans = registry.fetcher_of(registry.slot_of(self)).edits.loans
        assert loans.before_use is not None
        loans.before_use()
        return self

    data: Any = property(
        lambda self: self.rehooked().data, lambda self, x: setattr(self.rehooked(), "data", x)
    )


def _after_rehooking(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.rehooked(), name)(*args, **kwargs)


for _name in dir(Tensor):
    if internals.is_in_place(getattr(Tensor, _name)):
        setattr(_UnhookedWeight, _name, _after_rehooking(_name))


@internal
class _CastingForward:
    """A stock layer's ``forward`` with its ``CastInputs`` hook built in, at one call's cost."""

    def __init__(self, module: nn.Module, hook: CastInputs) -> None:
        self.shadowed, self._forward, self._hook = vars(module).get("forward"), module.forward, hook

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        match args:
            case [Tensor(dtype=self._hook.dtype | torch.int64)] if not kwargs:
                return self._forward(*args)
        args, kwargs = self._hook(None, args, kwargs)
        return self._forward(*args, **kwargs)


@internal
class _DequantizingForward:
    """Expands a layer's quantized weight for each call, from blocks that stay on the device."""

    def __init__(self, module: nn.Module, slot: Slot) -> None:
        self.shadowed, self._forward = vars(module).get("forward"), module.forward
        self._fields, self._slot, self._part = vars(module), slot, slot.packed_range().piece

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        slot, fields, codec = self._slot, self._fields, self._slot.chunk.format.codec
        if codec is None or fields.get("weight") is not slot.working:
            return self._forward(*args, **kwargs)
        values = codec.values(in_memory(slot.chunk.shard.weights)[self._part], slot.chunk.dtype)
        try:
            fields["weight"] = values[: slot.numel].view(slot.shape)
            return self._forward(*args, **kwargs)
        finally:
            if "weight" in fields:
                fields["weight"] = slot.working


class Unhooked:
    """Switches one model's modules between hooked and not. See Note [Unhooked modules].

    The thread that generates calls it, between two forwards, or from inside one to rehook.
    """

    def __init__(self, engine: Engine, modules: Sequence[nn.Module]) -> None:
        self._engine, self._fetcher, self._modules = engine, engine.param_fetcher, modules
        self._on_cpu_in_fp32 = engine.where.type == "cpu" and engine.precision_name == "fp32"
        self._undo: ExitStack | None = None
        self._chunks: list[Chunk] = []
        self._tables: list[ParameterTable] = []  # that show their weights
        # Tables of hooks, each with a copy from before, and the keys that were removed.
        self._taken: list[tuple[dict[Any, Any], dict[Any, Any], list[Any]]] = []
        # False once the program has used a master, since it probably will again.
        self.is_possible = not engine.loans.write_backs.known
        self.is_complete = False  # no module needs a fetch

    @property
    def is_active(self) -> bool:
        return self._undo is not None

    def unhook(self) -> None:
        """Fetch the weights that stay, and unhook each module that has no others."""
        if self._undo is not None or not self.is_possible:
            return
        with signals.deferred, ExitStack() as undo:
            self._engine.settle_edits()
            tables = {module: self._slots_of(module) for module in self._modules}
            slots = list({slot: None for table in tables.values() for slot in table.values()})
            self._chunks = list({slot.chunk: None for slot in slots})
            staying = set(filter(self._stays, self._chunks))
            plain = [
                s for s in slots if s.chunk in staying and (s.is_split or not s.chunk.resident)
            ]
            self._fetch_staying()
            self._fetcher.pin_plain(plain, undo, _UnhookedWeight)
            undo.enter_context(refusing_edits([s for s in plain if s.is_split], *_EDITED_VIEW))
            undo.callback(self._put_back)
            done = [self._unhook(*each, staying, undo) for each in tables.items()]
            self.is_complete, self._engine.loans.before_use = all(done), self._for_good
            if self.is_complete:  # What a hooked prefill left there would count as an address.
                self._fetcher.evict_idle()
            self._undo = undo.pop_all()

    def rehook(self) -> None:
        """Put back all that ``unhook`` took off."""
        undo, self._undo, self._engine.loans.before_use = self._undo, None, None
        if undo is not None:
            with signals.deferred:
                undo.close()

    def _put_back(self) -> None:
        """Return the hooks to their places. The program may have added or removed others."""
        while self._tables:
            self._tables.pop().stop_showing()
        while self._taken:
            hooks, before, removed = self._taken.pop()
            merged = {key: hook for key, hook in before.items() if key in hooks or key in removed}
            merged.update(hooks)
            hooks.clear()
            hooks.update(merged)

    def _for_good(self) -> None:
        """Rehook, and count the weights as computed with. See Note [write-backs]."""
        self.is_possible = False
        for slot in (slot for chunk in self._chunks for slot in chunk.slots):
            self._engine.loans.write_backs.note_computation(slot)
        self.rehook()

    def addresses(self) -> tuple[int, ...]:
        """Fetch any weights that have changed, and return where all of them lie on the device."""
        self._fetch_staying()
        units = (*self._chunks, *(unit for unit in self._fetcher.kept if not unit.slots))
        buffers = [unit.buffer for unit in units]
        buffers += [in_memory(c.shard.weights) for c in self._chunks if _is_stored_whole(c)]
        return tuple(0 if buffer is None else buffer.data_ptr() for buffer in buffers)

    def _slots_of(self, module: nn.Module) -> dict[str, Slot]:
        slots, table = self._engine.slots, internals.parameter_table(module)
        return {name: slots[key] for name, p in table.items() if (key := id(p)) in slots}

    def _stays(self, chunk: Chunk) -> bool:
        return chunk.resident or chunk in self._fetcher.kept

    def _fetch_staying(self) -> None:
        resident = (chunk for chunk in self._chunks if chunk.resident)
        for unit in (*resident, *sorted(self._fetcher.kept, key=lambda unit: unit.index)):
            if unit.presence is not Presence.PRESENT:
                self._fetcher.acquire(unit)

    def _unhook(
        self, module: nn.Module, slots: dict[str, Slot], staying: set[Chunk], undo: ExitStack
    ) -> bool:
        """Unhook one module and return True, unless one of its weights has to be fetched."""
        shown, quantized = {}, None
        for name, slot in slots.items():
            if slot.chunk in staying:
                shown[name] = slot.working
            elif _is_stored_whole(slot.chunk) and name == "weight" and type(module) is nn.Linear:
                shown[name], quantized = slot.working, slot
            elif not (reader_of(slot.param) and self._has_all_pieces(slot.chunk)):
                return False
        if shown and isinstance(table := internals.parameter_table(module), ParameterTable):
            self._tables.append(table)
            table.show(module, shown)
        if quantized is not None:
            shadowing(module, "forward", _DequantizingForward(module, quantized), undo)
        without_runner(module, undo)
        # On a CPU, our operators loop over the experts in Python, and torch's does so in C++.
        if self._on_cpu_in_fp32 and len(shown) == len(slots):
            without_routing(module, undo)

        fields, casts, others = vars(module), None, []
        for kind in module_fields.FORWARD_HOOKS:
            if hooks := fields[kind]:
                self._taken.append((hooks, dict(hooks), removed := list[Any]()))
                for key, hook in list(hooks.items()):
                    if is_fetch_hook(hook) or is_block_hook(hook):
                        removed.append(key)
                        del hooks[key]
                    elif isinstance(hook, CastInputs) and len(hooks) == 1:
                        removed.append(key)
                        casts = hooks.pop(key)
                    else:
                        others.append(hook)
        if casts is not None:
            shadowing(module, "forward", _CastingForward(module, casts), undo)
        guard = fields.get(recomputation.COMPILED_CALL)
        if isinstance(guard, CallGuard) and not any(map(is_internal, others)):
            shadowing(module, recomputation.COMPILED_CALL, None, undo)
        return True

    def _has_all_pieces(self, chunk: Chunk) -> bool:
        pieces = self._fetcher.units_of(chunk)
        return _is_stored_whole(chunk) or self._fetcher.kept.issuperset(pieces)


def _is_stored_whole(chunk: Chunk) -> bool:
    """Are all of a quantized chunk's blocks on the device?"""
    return chunk.quantized and chunk.placement.resident
