"""``state_dict`` and ``load_state_dict`` of a prepared model.

The hooks sit on each module, so they also serve a submodule or a wrapper around the model.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.chunks import merges
from overbrim.chunks.chunk import Slot
from overbrim.chunks.quantized import edit_refused
from overbrim.engine.edits.master_access import HOST
from overbrim.engine.engine import Engine
from overbrim.engine.weights.managed import plain_alias
from overbrim.engine.weights.module_methods import ModuleMethod, override
from overbrim.errors import Unsupported
from overbrim.lazy.history import LazyStorage, Version
from overbrim.lazy.storage import lazy_storage_of
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import module_fields


def _write_masters(engine: Engine, pieces: Mapping[Slot, Tensor]) -> None:
    """In a barrier, replace this rank's pieces of some masters. Collective.

    A quantized weight accepts only the values that it already has.
    """
    dense = {slot: piece for slot, piece in pieces.items() if not slot.chunk.quantized}
    for slot in (slot for slot in pieces if slot not in dense):
        stored = slot.chunk.shard.read_master(slot.piece)
        if not all(engine.exchange_objects(torch.equal(stored, pieces[slot].to(stored)))):
            raise edit_refused(slot.name)
    for slot, piece in dense.items():
        if piece.dtype == slot.dtype:  # Keep the exact master where the rounded value is unchanged.
            slot.chunk.shard.edit_master(slot.piece, piece, undoable=True)
        else:
            slot.chunk.shard.write_master(slot.piece, piece)
    engine.weights_changed(list(dense), undoable=True)


class _LazyValue(NamedTuple):
    """A lazy value that was given out for a quantized parameter, and its state at that time."""

    value: weakref.ref[Tensor]
    storage: LazyStorage
    version: Version | None
    revision: int  # the slot's, which a merge changes


@internal
class StateDictHooks:
    """Saves and loads each module's own parameters through the engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._quantized: dict[Slot, _LazyValue] = {}
        engine.before_forward.append(weakref.WeakMethod(self._refuse_quantized_edits))

    def install(self, module: nn.Module) -> None:
        """Route the saving and loading of a module's own parameters through this object."""
        override(module, module_fields.SAVE_METHOD, self._save_own)
        module.register_load_state_dict_pre_hook(self._load_own)

    def _own_slots(self, module: nn.Module, prefix: str) -> dict[str, Slot]:
        """Return the slots of a module's direct parameters, by their state dict keys."""
        params = module.named_parameters(recurse=False, remove_duplicate=False)
        slots = self.engine.slots
        return {prefix + name: slots[id(p)] for name, p in params if id(p) in slots}

    def _save_own(self, module: nn.Module, state: Any, prefix: str, keep_vars: bool) -> None:
        """Run a module's ``_save_to_state_dict``, then replace its values with host mirrors.

        With torch's own method no weight is fetched. A quantized parameter gets a lazy tensor.
        """
        engine = self.engine
        save = getattr(type(module), module_fields.SAVE_METHOD)
        stock = save is getattr(nn.Module, module_fields.SAVE_METHOD)
        engine.edits.in_state_dict = stock
        try:
            save(module, state, prefix, keep_vars)
        finally:
            engine.edits.in_state_dict = False
        if keep_vars:
            return
        params = module.named_parameters(recurse=False, remove_duplicate=False)
        whole = [(name, param) for name, param in params if id(param) in engine.locals]
        for name, tensor in (*module.named_buffers(recurse=False, remove_duplicate=False), *whole):
            if prefix + name in state:
                state[prefix + name] = engine.state_values.of_tensor(tensor)
        for key, slot in self._own_slots(module, prefix).items():
            if key in state and (stock or _is_weight_itself(state[key], slot)):
                state[key] = None  # Drop the view first, or its chunk would look in use.
                value_of = self._lazy_value if slot.chunk.quantized else engine.state_values.of_slot
                state[key] = value_of(slot)

    def _lazy_value(self, slot: Slot) -> Tensor:
        """Return a lazy tensor that dequantizes a parameter only if it is used.

        peft lists the whole base model to save an adapter, which in full would take 7 times the
        quantized size.
        """
        self._refuse_quantized_edits()
        earlier = self._quantized.get(slot)
        if earlier and earlier.revision == slot.revision and (value := earlier.value()) is not None:
            return value
        value = deferred_master(self.engine, slot, slot.dtype)
        storage = lazy_storage_of(value)
        self._quantized[slot] = _LazyValue(
            weakref.ref(value), storage, storage.version, slot.revision
        )
        return value

    def _refuse_quantized_edits(self) -> None:
        """Raise if the user has edited a result of ``_lazy_value``, and forget the dropped ones."""
        for slot, (value, storage, version, _) in list(self._quantized.items()):
            edited = storage.version is not None and storage.version is not version
            if edited or value() is None:
                del self._quantized[slot]
            if edited:
                raise edit_refused(f"state_dict()[{slot.name!r}]")

    def _load_own(self, module: nn.Module, state: Any, prefix: str, metadata: Any, *_: Any) -> None:
        """As a pre-hook of ``load_state_dict``, write a module's own values to their masters.

        Each loaded entry is replaced with the parameter itself, so that torch's copy does nothing.
        Collective.
        """
        if metadata.get("assign_to_params_buffers"):
            raise Unsupported("A prepared model keeps its own parameters. Drop assign=True.")
        # Whatever is missing or misshapen is left for torch to report.
        given = {
            prefix + name: param
            for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
            if isinstance(value := state.get(prefix + name), Tensor) and value.shape == param.shape
        }
        for key, param in given.items():
            if id(param) in self.engine.locals:
                self.engine.locals[id(param)].write_master(lazy.compute(state[key]))
                state[key] = param
        if slots := {k: s for k, s in self._own_slots(module, prefix).items() if k in given}:
            values = {slot: _plain_values(state[key]) for key, slot in slots.items()}
            call = f"load_state_dict (at {next(iter(values)).name})"
            with self.engine.at_rest(call, list(values)):
                pieces = {s: s.cut(self._from_first_rank(v)) for s, v in values.items()}
                _write_masters(self.engine, pieces)
            for key, slot in slots.items():
                state[key] = slot.param  # torch then copies it onto itself, which is free.

    def _from_first_rank(self, value: Tensor) -> Tensor:
        """Return rank 0's ``value`` on every rank, as ``prepare`` does. Collective."""
        world = self.engine.mesh.world
        if world.size > 1:
            dtype, layout = world.exchange_objects(value.dtype)[0], torch.contiguous_format
            value = value.to(HOST, dtype, copy=True, memory_format=layout)
            world.broadcast(value)
        return value


def _plain_values(value: Tensor) -> Tensor:
    """Return a state dict value as a plain tensor.

    A mirror stays present while this alias lives.
    """
    values = lazy.compute(value)
    return values if type(values) is Tensor else plain_alias(values)


def deferred_master(engine: Engine, slot: Slot, dtype: torch.dtype) -> Tensor:
    """Return a lazy tensor that calls ``read_master`` when it is used.

    A quantized weight gets the adapters that are merged now, since a clone may be read much later.
    """
    if slot in merges.by_slot:
        read = merges.by_slot[slot].reader(slot)
        return lazy.deferred(lambda: read(dtype).to(HOST), slot.shape, dtype)
    return lazy.deferred(functools.partial(read_master, engine, slot, dtype), slot.shape, dtype)


def read_master(engine: Engine, slot: Slot, dtype: torch.dtype) -> Tensor:
    """Return a copy of a master on the host. Any rank may call it alone."""
    engine.settle_edits([slot])
    return engine.master_access.read(slot, HOST, dtype)


def engine_behind(model: nn.Module) -> Engine | None:
    """Return the engine of ``model``, which may be part of a prepared model or wrap one.

    Return None unless its modules belong to exactly one engine.
    """
    methods = (vars(module).get(module_fields.SAVE_METHOD) for module in model.modules())
    found = {method.owner.engine for method in methods if isinstance(method, ModuleMethod)}
    found = {engine for engine in found if not engine.is_provisional}
    return found.pop() if len(found) == 1 else None


def _is_weight_itself(value: object, slot: Slot) -> bool:
    """Return whether a module's custom save method listed the weight itself under its key."""
    return isinstance(value, Tensor) and any(map(value.is_set_to, {slot.param, slot.working}))
