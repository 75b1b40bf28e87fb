"""Implement ``to``, ``float``, ``half`` and the like for a prepared model.

They change the dtype in which the user sees the parameters. Forward and backward go on in the
working dtype. A move to the CPU frees the model's device memory, and a move back takes it again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.chunks.chunk import Presence, Slot
from overbrim.chunks.shard import is_exact_in
from overbrim.engine.engine import Engine
from overbrim.engine.grads.sharded_grad import ShardedGrad
from overbrim.engine.phase import Phase
from overbrim.engine.weights import working_weights
from overbrim.engine.weights.managed import sharing_refused
from overbrim.engine.weights.module_hooks import hook_again
from overbrim.engine.weights.module_methods import override
from overbrim.errors import Unsupported
from overbrim.platform.torch_private import absence, internals, module_fields

_CPU = torch.device("cpu")


class Casts:
    """Overrides ``Module._apply`` on each module of one model."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._doubled: dict[Slot, None] = {}  # cast to fp64, though they work in less
        engine.before_forward.append(weakref.WeakMethod(self._refuse_doubled))

    def _refuse_doubled(self) -> None:
        """Raise before a forward that would run a parameter cast to fp64 in a narrower dtype."""
        for slot in self._doubled:
            raise Unsupported(
                f"{slot.name} was cast to float64 after prepare, but would still be used in "
                f"{slot.chunk.dtype}. Cast it back, or cast the model before prepare."
            )

    def install(self, module: nn.Module) -> None:
        override(module, module_fields.APPLY_METHOD, self._apply)

    def _apply(self, module: nn.Module, fn: Callable[..., Tensor], recurse: bool = True) -> Any:
        """Cast the parameters in chunks as ``fn`` would, and let torch apply it to all the rest."""
        engine, dtypes = self._engine, {}
        slots = list(filter(None, map(engine.slot_of, module.parameters(recurse))))
        now = where = _CPU if engine.room.is_parked else engine.where
        for slot in slots:
            dtype, where = self._result_for(slot, fn, now)
            if dtype != slot.dtype:
                dtypes[slot] = dtype
        if (dtypes or where != now) and engine.phases.current is not Phase.IDLE:
            raise Unsupported(
                "A prepared model cannot be cast or moved in forward or backward. Do that after."
            )
        if where != now and len(slots) < len(engine.slots):
            raise Unsupported(
                f"A part of a prepared model cannot be moved alone ({slots[0].name} would go to "
                f"{where}). Move the whole model, or prepare its parts apart."
            )
        if where != now:
            self._move(to_cpu=where == _CPU)
        with internals.plain_torch():
            for slot, dtype in dtypes.items():
                self._cast(slot, dtype)
        if dtypes:
            hook_again(engine)

        def for_the_rest(tensor: Tensor) -> Tensor:
            is_stored = engine.slot_of(tensor) or isinstance(tensor, ShardedGrad)
            return tensor if is_stored else fn(tensor)

        stock = getattr(type(module), module_fields.APPLY_METHOD)
        result = stock(module, for_the_rest, *([] if recurse else [recurse]))
        if where != now:
            self._after_move()
        return result

    def _move(self, *, to_cpu: bool) -> None:
        """Give up the device memory of all chunks, or take it back. Each rank does so alone."""
        engine = self._engine
        if not to_cpu:
            engine.room.unpark()
            return
        if engine.room.is_held:
            raise Unsupported("A prepared model cannot be moved inside generate(). Move it after.")
        engine.settle_edits()
        if engine.world_size == 1:  # A chunk cannot move until its edits are merged.
            with engine.barrier_for("model.to", None):
                pass
        engine.room.park()
        engine.replayer.graphs.clear()

    def _after_move(self) -> None:
        """Let the state of the rank-local parameters follow them, and free torch's cache."""
        engine = self._engine
        for local in engine.local_params():
            local.follow()
        for listener in filter(None, [reference() for reference in engine.after_move]):
            listener()
        if engine.device.meter is not None:
            engine.device.meter.release_cache()

    def _result_for(
        self, slot: Slot, fn: Callable[..., Tensor], now: torch.device
    ) -> tuple[torch.dtype, torch.device]:
        """Return the dtype and device that ``fn`` would give a parameter, by trying one element.

        Raise if it would share the parameter, or give it an unsupported dtype or device.
        """
        result = fn(torch.empty([1] * len(slot.shape), dtype=slot.dtype, device=now))
        if result.is_cpu and result.is_shared():
            raise sharing_refused()
        if result.device not in (self._engine.where, _CPU):
            raise Unsupported(
                f"A prepared model cannot be moved to {result.device}, but only between "
                f"{self._engine.where} and the CPU. model.state_dict() gives its weights."
            )
        floating = result.dtype.is_floating_point and slot.dtype.is_floating_point
        if result.dtype != slot.dtype and not (floating and result.itemsize > 1):
            raise Unsupported(
                f"A prepared model can be cast only between 16, 32 and 64 bits of floating point, "
                f"and {slot.name} would go from {slot.dtype} to {result.dtype}. Cast it before "
                "prepare, or cast a copy."
            )
        return result.dtype, result.device

    def _cast(self, slot: Slot, dtype: torch.dtype) -> None:
        """Change the dtype in which the user sees one parameter and its gradient.

        The slot ends up split unless ``dtype`` is the working dtype. A narrowing cast also rounds
        the master, as it would round the values in torch.
        """
        engine, chunk = self._engine, slot.chunk
        engine.settle_edits([slot])
        engine.state_values.detach_for_cast(slot)
        rounds = dtype.itemsize <= slot.dtype.itemsize and not chunk.quantized
        master_dtype = chunk.format.master_dtype
        values = engine.master_access.read(slot, engine.where, master_dtype) if rounds else None
        # As in torch, views that the user holds keep the old memory, and stop following.
        engine.edits.collect([chunk])
        chunk.adopted.pop(slot, None)
        if not slot.is_split:
            working_weights.split(slot)
        engine.loans.end(slot)
        absence.set_data(slot.param, slot.placeholder(dtype))
        engine.grad_store.retype(slot)
        (working_weights.join if dtype == chunk.dtype else working_weights.link)(slot)
        if chunk.presence is Presence.PRESENT:
            chunk.bind()
            engine.edits.preserve_saved_values(slot)
        engine.param_fetcher.register(slot)
        engine.edits.retrack(chunk)
        if values is not None and not is_exact_in(values.view(-1), dtype):
            engine.master_access.write(slot, values.to(dtype).to(master_dtype))
        self._doubled.pop(slot, None)
        if dtype == torch.float64 != chunk.dtype:
            self._doubled[slot] = None
