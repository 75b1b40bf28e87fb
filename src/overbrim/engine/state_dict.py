"""``state_dict`` and ``load_state_dict`` of a prepared model, in master precision.

The hooks sit on each module, so they also serve a submodule or a wrapper around the model.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.chunks.chunk import Slot
from overbrim.chunks.quantized import edit_refused
from overbrim.chunks.storage_format import master_dtype
from overbrim.engine.engine import Engine
from overbrim.engine.lone_reads import LoneReader
from overbrim.errors import Unsupported
from overbrim.memory.arrays import ALL, read
from overbrim.platform.torch_private import module_fields

_HOST = torch.device("cpu")


def whole_master(slot: Slot, where: torch.device = _HOST) -> Tensor:
    """Return a new tensor with a parameter's master values. Collective; the engine is at rest."""
    master = slot.assemble(slot.chunk.shard.read_master(slot.piece), where)
    return master.to(master_dtype(master.dtype))


def _lazy_values(slot: Slot) -> Tensor:
    """Return a quantized parameter as a lazy fp32 tensor. Collective; the engine is at rest.

    peft lists the whole base model to save an adapter, and that would take seven times its size.
    """
    format, place, shape = slot.chunk.format, slot.record_range(), slot.shape
    records, part = slot.chunk.shard.weights, place.piece  # They never change, so need no copy.
    if slot.chunk.group.size > 1:
        records, part = place.assemble(read(records, part), _HOST), ALL

    def load() -> Tensor:
        assert format.codec is not None
        flat = format.codec.values(read(records, part), format.compute_dtype)
        return flat[: shape.numel()].view(shape).to(_HOST, torch.float32)

    return lazy.deferred(load, shape, torch.float32)


def write_masters(engine: Engine, pieces: Mapping[Slot, Tensor]) -> None:
    """Replace this rank's pieces of some masters. The engine is at rest."""
    dense = {slot: piece for slot, piece in pieces.items() if not slot.chunk.quantized}
    for slot in (slot for slot in pieces if slot not in dense):
        stored = slot.chunk.shard.read_master(slot.piece)
        if not all(engine.exchange_objects(torch.equal(stored, pieces[slot].to(stored)))):
            raise edit_refused(slot.name)
    for slot, piece in dense.items():
        slot.chunk.shard.write_master(slot.piece, piece)
    engine.weights_changed(list(dense))


class StateDictHooks:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.reader: LoneReader | None = None  # With one, ``state_dict`` is not collective.
        self.original_dtypes = False  # Whether it gives each master as it was before ``prepare``.
        # Where each parameter was last listed, so that tied names share one tensor.
        self._listed: dict[Slot, tuple[str, weakref.ref[Tensor]]] = {}

    @property
    def engine(self) -> Engine:
        return self._engine

    def allow_lone_reads(self) -> LoneReader:
        """From now on any rank may take a ``state_dict`` without the others. Call it on all."""
        self.reader = self.reader or LoneReader(self._engine)
        return self.reader

    def install(self, module: nn.Module) -> None:
        vars(module)[module_fields.SAVE_METHOD] = _Method(self._save_own, module)
        vars(module)[module_fields.APPLY_METHOD] = _Method(self._apply, module)
        module.register_load_state_dict_pre_hook(self._load_own)

    def _own_slots(self, module: nn.Module, prefix: str) -> dict[str, Slot]:
        params = module.named_parameters(recurse=False, remove_duplicate=False)
        slots = self._engine.slots
        return {prefix + name: slots[id(p)] for name, p in params if id(p) in slots}

    def _save_own(self, module: nn.Module, state: Any, prefix: str, keep_vars: bool) -> None:
        engine = self._engine
        save = getattr(type(module), module_fields.SAVE_METHOD)
        stock = save is getattr(nn.Module, module_fields.SAVE_METHOD)
        engine.param_fetcher.in_state_dict = stock
        try:
            save(module, state, prefix, keep_vars)
        finally:
            engine.param_fetcher.in_state_dict = False
        if keep_vars:
            return
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if prefix + name in state:
                state[prefix + name] = buffer.detach().cpu()
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if id(param) in engine.locals:
                local = engine.locals[id(param)]
                dtype = local.original_dtype if self.original_dtypes else None
                state[prefix + name] = local.master().to(_HOST, dtype, copy=True)
        slots = {
            key: slot
            for key, slot in self._own_slots(module, prefix).items()
            if key in state and (stock or _is_weight_itself(state[key], slot))
        }
        if not slots:
            return
        for key in slots:
            state[key] = None  # A view left here would make its chunk look in use.
        call = f"state_dict (at {next(iter(slots.values())).name})"
        with nullcontext() if self.reader else engine.at_rest(call, list(slots.values())):
            for key, slot in slots.items():
                state[key] = self._shared_master(slot, key, state)

    def _shared_master(self, slot: Slot, key: str, state: Any) -> Tensor:
        if slot in self._listed:
            earlier_key, earlier = self._listed[slot]
            if (listed := earlier()) is not None and state.get(earlier_key) is listed:
                return listed
        tensor = self._master(slot)
        if self.original_dtypes:
            tensor = tensor.to(slot.original_dtype)
        self._listed[slot] = key, weakref.ref(tensor)
        self._engine.state_dict_edits.given(slot.name, tensor)
        return tensor

    def _master(self, slot: Slot) -> Tensor:
        if self.reader is None:
            return _lazy_values(slot) if slot.chunk.quantized else whole_master(slot)
        if not slot.chunk.quantized:
            return self.reader.master(slot)
        return lazy.deferred(functools.partial(self.reader.master, slot), slot.shape, torch.float32)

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
            if id(param) in self._engine.locals:
                self._engine.locals[id(param)].write_master(lazy.compute(state[key]))
                state[key] = param
        if slots := {k: s for k, s in self._own_slots(module, prefix).items() if k in given}:
            values = {slot: lazy.compute(state[key]) for key, slot in slots.items()}
            call = f"load_state_dict (at {next(iter(values)).name})"
            with self._engine.at_rest(call, list(values)):
                write_masters(
                    self._engine, {s: s.cut(self._agreed(s, v)) for s, v in values.items()}
                )
            for key, slot in slots.items():
                self._engine.state_dict_edits.loaded(slot.name)
                state[key] = slot.param  # torch then copies it onto itself, which is free.

    def _agreed(self, slot: Slot, value: Tensor) -> Tensor:
        """All ranks take rank 0's values, as in ``prepare``."""
        world = self._engine.mesh.world
        if world.size > 1:
            dtype, layout = slot.chunk.format.master_dtype, torch.contiguous_format
            value = value.to(_HOST, dtype, copy=True, memory_format=layout)
            world.broadcast(value)
        return value

    def _apply(
        self, module: nn.Module, fn: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        """``to``, ``cuda``, ``half`` and the like may not move or cast managed parameters."""
        for name, param in module.named_parameters():
            if id(param) in self._engine.slots:
                moved = fn(param.new_empty([1] * param.dim()))
                if moved.is_cpu and moved.is_shared():
                    raise Unsupported(
                        "A prepared model's weights cannot be shared with other processes. Share "
                        "model.state_dict() instead."
                    )
                if (moved.dtype, moved.device) != (param.dtype, param.device):
                    raise Unsupported(
                        f"A prepared model cannot be moved or cast ({name} would become "
                        f"{moved.dtype} on {moved.device}). Set Config.precision, or take "
                        "model.state_dict() for a copy on the CPU."
                    )
        return getattr(type(module), module_fields.APPLY_METHOD)(module, fn, *args, **kwargs)


def state_hooks_of(model: nn.Module) -> StateDictHooks | None:
    """Return the hooks of the one engine that serves ``model``, which may be a part of a model."""
    methods = (vars(module).get(module_fields.SAVE_METHOD) for module in model.modules())
    found = {method.owner for method in methods if isinstance(method, _Method)}
    return found.pop() if len(found) == 1 else None


def _is_weight_itself(value: object, slot: Slot) -> bool:
    """A module that saves itself its own way may have put something else under that name."""
    return isinstance(value, Tensor) and value.is_set_to(slot.param)


class _Method:
    """Overrides a method on one module, without changing its class or making a cycle."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self._function, self._module = function, weakref.ref(module)

    @property
    def owner(self) -> StateDictHooks:
        return self._function.__self__  # type: ignore[attr-defined]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), *args, **kwargs)
