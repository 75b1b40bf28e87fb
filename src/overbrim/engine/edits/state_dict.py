"""``state_dict`` and ``load_state_dict`` of a prepared model.

The hooks sit on each module, so they also serve a submodule or a wrapper around the model.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from overbrim import lazy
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
    """Replace this rank's pieces of some masters. The engine is at rest."""
    dense = {slot: piece for slot, piece in pieces.items() if not slot.chunk.quantized}
    for slot in (slot for slot in pieces if slot not in dense):
        stored = slot.chunk.shard.read_master(slot.piece)
        if not all(engine.exchange_objects(torch.equal(stored, pieces[slot].to(stored)))):
            raise edit_refused(slot.name)
    for slot, piece in dense.items():
        if piece.dtype == slot.dtype:  # A half-precision model's own state dict may come back.
            slot.chunk.shard.edit_master(slot.piece, piece, undoable=True)
        else:
            slot.chunk.shard.write_master(slot.piece, piece)
    engine.weights_changed(list(dense), undoable=True)


@internal
class StateDictHooks:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        # The lazy values of quantized parameters, with the history that they were given out with.
        self._quantized: dict[Slot, tuple[weakref.ref[Tensor], LazyStorage, Version | None]] = {}
        engine.before_forward.append(weakref.WeakMethod(self._refuse_quantized_edits))

    def install(self, module: nn.Module) -> None:
        override(module, module_fields.SAVE_METHOD, self._save_own)
        module.register_load_state_dict_pre_hook(self._load_own)

    def _own_slots(self, module: nn.Module, prefix: str) -> dict[str, Slot]:
        params = module.named_parameters(recurse=False, remove_duplicate=False)
        slots = self.engine.slots
        return {prefix + name: slots[id(p)] for name, p in params if id(p) in slots}

    def _save_own(self, module: nn.Module, state: Any, prefix: str, keep_vars: bool) -> None:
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
                state[key] = None  # A view left here would make its chunk look in use.
                quantized = slot.chunk.quantized
                state[key] = self._lazy(slot) if quantized else engine.state_values.of_slot(slot)

    def _lazy(self, slot: Slot) -> Tensor:
        """peft lists the whole base model to save an adapter, which would take 7 times its size."""
        self._refuse_quantized_edits()
        if slot in self._quantized and (value := self._quantized[slot][0]()) is not None:
            return value
        value = deferred_master(self.engine, slot, slot.dtype)
        storage = lazy_storage_of(value)
        self._quantized[slot] = weakref.ref(value), storage, storage.version
        return value

    def _refuse_quantized_edits(self) -> None:
        for slot, (value, storage, version) in list(self._quantized.items()):
            edited = storage.version is not None and storage.version is not version
            if edited or value() is None:
                del self._quantized[slot]
            if edited:
                raise edit_refused(f"state_dict()[{slot.name!r}]")

    def _load_own(self, module: nn.Module, state: Any, prefix: str, metadata: Any, *_: Any) -> None:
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
                _write_masters(
                    self.engine, {s: s.cut(self._agreed(s, v)) for s, v in values.items()}
                )
            for key, slot in slots.items():
                state[key] = slot.param  # torch then copies it onto itself, which is free.

    def _agreed(self, slot: Slot, value: Tensor) -> Tensor:
        """All ranks take rank 0's values, as in ``prepare``."""
        world = self.engine.mesh.world
        if world.size > 1:
            dtype, layout = world.exchange_objects(value.dtype)[0], torch.contiguous_format
            value = value.to(HOST, dtype, copy=True, memory_format=layout)
            world.broadcast(value)
        return value


def _plain_values(value: Tensor) -> Tensor:
    """A value that mirrors a prepared model stays present while this view of it lives."""
    values = lazy.compute(value)
    return values if type(values) is Tensor else plain_alias(values)


def deferred_master(engine: Engine, slot: Slot, dtype: torch.dtype) -> Tensor:
    """Return a lazy tensor that reads a master when it is used, on any rank alone."""
    return lazy.deferred(functools.partial(read_master, engine, slot, dtype), slot.shape, dtype)


def read_master(engine: Engine, slot: Slot, dtype: torch.dtype) -> Tensor:
    """Return a copy of a master on the host. Any rank may call it alone."""
    engine.settle_edits([slot])
    return engine.master_access.read(slot, HOST, dtype)


def engine_behind(model: nn.Module) -> Engine | None:
    """Return the one engine that serves ``model``, which may be a part of a prepared model."""
    methods = (vars(module).get(module_fields.SAVE_METHOD) for module in model.modules())
    found = {method.owner.engine for method in methods if isinstance(method, ModuleMethod)}
    return found.pop() if len(found) == 1 else None


def _is_weight_itself(value: object, slot: Slot) -> bool:
    """A module that saves itself its own way may have put something else under that name."""
    return isinstance(value, Tensor) and any(map(value.is_set_to, {slot.param, slot.working}))
