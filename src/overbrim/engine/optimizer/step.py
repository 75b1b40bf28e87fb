"""One optimizer's step and state, over the chunks and the rank-local parameters it holds."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from overbrim import lazy
from overbrim.chunks.chunk import Chunk, Slot
from overbrim.chunks.storage_format import StorageFormat, master_dtype
from overbrim.engine.edits.adoption import refuse_overlap
from overbrim.engine.engine import Engine
from overbrim.engine.grads.sharded_grad import ShardedGrad
from overbrim.engine.optimizer.aliasing import refuse_aliased_inputs
from overbrim.engine.optimizer.generic_update import GenericUpdater
from overbrim.engine.optimizer.grad_scaler import check_scaling
from overbrim.engine.phase import Phase
from overbrim.errors import InvalidInput, Unsupported
from overbrim.memory.thread_pool import ThreadPool
from overbrim.ops.experts import stack_watch
from overbrim.optim.adam import FusedAdamUpdater
from overbrim.optim.local_param import LocalParam
from overbrim.optim.moments import scale_numel
from overbrim.optim.state_size import StateSize, state_size
from overbrim.optim.stock import StockRule, StockUpdater
from overbrim.optim.support import UpdatePath, update_path
from overbrim.optim.updater import SlotState, UpdateJob, Updater, elementwise_keys, placed
from overbrim.optim.whole import WholeUpdater
from overbrim.platform.torch_private import internals

_WORTH_TRIMMING_BYTES = 32 << 20
_HOST = torch.device("cpu")


def _choose_updater(engine: Engine, optimizer: Optimizer, state_bytes: dict[Chunk, int]) -> Updater:
    """Return the updater for the optimizer's class. ``add_chunks`` adds fused Adam beside it."""
    path = update_path(optimizer)
    if path is UpdatePath.GENERIC:
        return GenericUpdater(engine, optimizer, state_bytes)
    if path is UpdatePath.WHOLE:
        return WholeUpdater(StockRule(optimizer), engine.tiers, engine.migrator.update_room_bytes)
    return StockUpdater(StockRule(optimizer))


class OptimizerStep:
    """Steps one optimizer through its updaters, and reads and loads the optimizer's state.

    The thread that runs the model uses it. Fused Adam's updates on the host and on disk are still
    running when ``step`` returns.
    """

    def __init__(
        self,
        engine: Engine,
        optimizer: Optimizer,
        chunks: Sequence[Chunk],
        threads: ThreadPool,
        moments: str = "fp32",
        gradients: str = "auto",
    ) -> None:
        """``threads`` run the host's updates.

        ``moments`` and ``gradients`` are those of ``Config``.
        """
        self.engine, self._threads = engine, threads
        self.moments, self.gradients = moments, gradients
        self.needs_hooks = False  # the plan has changed since the modules were hooked
        self._set_optimizer(optimizer, chunks)
        engine.after_move.append(weakref.WeakMethod(self._follow_locals))

    def _follow_locals(self) -> None:
        """Move the state of the rank-local parameters to the device that they are on now."""
        for local, state in self._local_states.items():
            state |= {key: placed(value, local.param.device) for key, value in state.items()}

    def reset(self, optimizer: Optimizer) -> None:
        """Drop all optimizer state, and train the same chunks with ``optimizer`` from now on."""
        self._updater.close()
        for chunk, nbytes in self.state_bytes.items():
            chunk.shard.drop_optimizer_state()
            chunk.shard.reserve_optimizer_state(-nbytes)
        self._set_optimizer(optimizer, list(self.state_bytes))

    def _set_optimizer(self, optimizer: Optimizer, chunks: Sequence[Chunk]) -> None:
        """Choose the updater for ``optimizer``, and reserve its state in the chunks' shards."""
        self.state_bytes: dict[Chunk, int] = {}  # reserved in each shard
        # Kept for ``state_size``, since settings such as momentum and later groups change the size.
        self._optimizer, self._kind = weakref.ref(optimizer), type(optimizer)
        # It steps the rank-local parameters, and each chunk that fused Adam does not.
        self._updater = _choose_updater(self.engine, optimizer, self.state_bytes)
        self._updaters: dict[Chunk, Updater] = {}
        self.engine.optimizer_names[id(self)] = self._kind.__name__
        self.add_chunks(chunks)
        self._local_states: dict[LocalParam, dict[str, Any]] = {}
        # Unsharded state that ``optimizer.state`` gave out or was given. It overrides the shards'.
        self.lent: dict[Tensor, dict[str, Any]] = {}

    @property
    def generic(self) -> GenericUpdater | None:
        """The updater, if the optimizer keeps its own state, which checkpoints store as a tree."""
        return self._updater if isinstance(self._updater, GenericUpdater) else None

    def serves(self, optimizer: Optimizer) -> bool:
        """Return whether this step is still ``optimizer``'s, which ``reset`` may have replaced."""
        return self._optimizer() is optimizer

    def state_size(self, format: StorageFormat) -> StateSize:
        """Return the size of the optimizer's state for a format, with its groups as they are."""
        optimizer = self._optimizer()
        assert optimizer is not None
        # Undo the class change of ``prepare`` on a copy, or the optimizer would look generic.
        if self.generic is None:
            attributes, optimizer = vars(optimizer), object.__new__(self._kind)
            vars(optimizer).update(attributes)
        return state_size(optimizer, format, self.moments)

    def add_chunks(self, chunks: Sequence[Chunk]) -> None:
        """Reserve optimizer state in these chunks' shards, and give each chunk its updater.

        The plan must already have room for the state.
        """
        sizes = {format: self.state_size(format) for format in {chunk.format for chunk in chunks}}
        for chunk in chunks:
            size = sizes[chunk.format]
            scales = scale_numel(self.moments, chunk.shard_numel, len(chunk.slots)) * size.fused
            self.state_bytes[chunk] = chunk.shard_numel * size.itemsize
            chunk.shard.reserve_optimizer_state(self.state_bytes[chunk], scales)
        ordered = sorted(self.state_bytes, key=lambda chunk: chunk.index)
        self.slots = [slot for chunk in ordered for slot in chunk.slots]
        fused = [chunk for chunk in chunks if sizes[chunk.format].fused]
        adam = FusedAdamUpdater(fused, self._threads, self.engine.update_schedule, self.moments)
        self._updaters |= dict.fromkeys(chunks, self._updater) | dict.fromkeys(fused, adam)

    def step(self, param_groups: Sequence[Mapping[str, Any]]) -> None:
        """Update the parameters that have gradients, or skip if any is not finite. Collective.

        First the user's edits of state and gradients are stored. The rest runs in one barrier,
        where the replanner may also move chunks.
        """
        engine, prefetch = self.engine, self.engine.update_schedule.prefetch
        engine.phases.check(Phase.STEP, "optimizer.step")
        engine.room.before_step()
        groups = {id(param): group for group in param_groups for param in group["params"]}
        locals_ = [
            local
            for key, local in engine.locals.items()
            if key in groups and local.param.grad is not None
        ]
        with internals.plain_torch():
            for param in self.lent:
                self.store_lent(param)
            refuse_aliased_inputs(self.slots, self._lent_tensors())
            engine.grad_hooks.reconciler.reconcile()
            check_scaling(engine, groups)
        with engine.at_rest("optimizer.step", phase=Phase.STEP), ExitStack() as at_end:
            at_end.callback(engine.grad_hooks.reconciler.return_borrowed, changed=False)
            at_end.callback(prefetch.drop)
            engine.grad_store.settle_in_barrier()
            refuse_overlap(self.state_bytes.keys(), engine.loans)
            slots = [slot for slot in self.slots if id(slot.param) in groups]
            scales, broken = engine.grad_store.for_update(slots)
            engine.param_fetcher.end_step()
            prefetch.begin_step(is_first=engine.grad_reducer.end_step())
            if engine.whole_weights_bytes() > _WORTH_TRIMMING_BYTES:
                engine.device.trim()
            engine.barrier.communicator.release_gradients()
            skips = self._decide_skip([s.name for s in broken] + self._nonfinite_locals(locals_))
            stack_watch.check_in_step()
            if skips:
                return
            if engine.replanner is not None:
                engine.replanner.before_update()
            engine.device.synchronize()
            engine.update_schedule.assist.allowance_bytes = engine.grad_reducer.transit_bytes
            self._update(scales, locals_, groups)
            prefetch.drop()
            if engine.replanner is not None:
                engine.replanner.after_update()

    def _update(
        self,
        scales: Mapping[Slot, float],
        locals_: Sequence[LocalParam],
        groups: Mapping[int, Mapping[str, Any]],
    ) -> None:
        """Run each updater on its slots, and then update the rank-local parameters.

        ``scales`` has each gradient's multiplier, and ``groups`` each parameter's group by its id.
        Tied parameters are updated in turns. A failure part of the way makes the shards unusable.
        """
        engine = self.engine
        jobs: dict[Updater, list[UpdateJob]] = {
            each: [] for each in (*self._updaters.values(), self._updater)
        }
        for slot, scale in scales.items():
            jobs[self._updaters[slot.chunk]].append(UpdateJob(slot, groups[id(slot.param)], scale))
        for updater, own in jobs.items():
            updater.check(own)
        in_order = filter(None, map(engine.slots.get, groups))
        if any(updater.needs_device_room for updater in jobs):
            engine.evict_idle()
        with engine.all_or_nothing("An earlier step", only_if=self._updater.has_written):
            changed: list[Slot] = []
            try:
                for turn in map(set, engine.loans.in_turns([s for s in in_order if s in scales])):
                    for updater, own in jobs.items():
                        updater.step([job for job in own if job.slot in turn])
                    changed += engine.loans.share_updates(turn)
            finally:
                changed += (s for updater, own in jobs.items() for s in updater.written_slots(own))
                engine.weights_changed(changed)
            for local in locals_:
                state = self._local_states.setdefault(local, {})
                self._updater.step_local(local, groups[id(local.param)], state)
        self._updater.after_step()

    def _nonfinite_locals(self, locals_: Sequence[LocalParam]) -> list[str]:
        """Return the names of all ranks' rank-local gradients that are not finite. Collective."""
        if not self.engine.barrier.has_local_parameters:
            return []
        grads = ((local.name, local.param.grad) for local in locals_)
        mine = [name for name, grad in grads if grad is not None and not grad.isfinite().all()]
        return [name for names in self.engine.mesh.world.exchange_objects(mine) for name in names]

    def _decide_skip(self, broken: Sequence[str]) -> bool:
        """Return whether to skip the step, and warn if so. Adjust the loss scale, if it was used.

        ``broken`` names the gradients that are not finite.
        """
        scale, note = self.engine.scale, ""
        if scale is not None and not self.engine.grad_store.lacks_our_scale:
            scale.record(id(self), overflowed=bool(broken))
            note = f" The loss scale is now {scale.value:g}."
        if broken:
            self.engine.skipped_steps += 1  # The count varies the text, or Python would warn once.
            warnings.warn(
                f"The gradient of {broken[0]} is not finite, so every rank skips this step "
                f"({self.engine.skipped_steps} skipped so far).{note}",
                RuntimeWarning,
                stacklevel=5,
            )
        return bool(broken)

    # --- Optimizer state. The caller enters the barrier for the collective methods. ---

    def has_state_for(self, slot: Slot) -> bool:
        """Return whether this optimizer has reserved state in the slot's chunk."""
        return slot.chunk in self.state_bytes

    def is_empty(self, param: Tensor) -> bool:
        """Return whether a parameter has no optimizer state yet. This is not collective."""
        if param in self.lent:
            return not self.lent[param]
        if (slot := self.engine.slots.get(id(param))) is None:
            return not self._local_states.get(self.engine.locals[id(param)])
        return slot.chunk not in self._updaters or self._updaters[slot.chunk].is_empty(slot)

    def store_lent(self, param: Tensor) -> None:
        """Copy a parameter's lent state, with any edits, into this rank's shard.

        It is not collective.
        """
        if (state := self.lent.get(param)) is not None:
            with internals.plain_torch():
                self.check_state(param, state)
                self._store(param, state)

    def _lent_tensors(self) -> dict[str, Tensor]:
        """Return the state tensors that the user holds for sharded parameters, by a description."""
        return {
            f"the {key} of {slot.name}": value
            for param, state in self.lent.items()
            if (slot := self.engine.slots.get(id(param))) is not None
            for key, value in state.items()
            if isinstance(value, Tensor) and value.dim()
        }

    def slot_state(self, slot: Slot) -> SlotState:
        """Return this rank's piece of a parameter's state, after storing the user's edits of it."""
        self.store_lent(slot.param)
        return self._updaters[slot.chunk].state(slot)

    def load_slot_state(self, slot: Slot, state: SlotState) -> None:
        """Replace this rank's piece of a parameter's state, and drop any lent copy."""
        self.lent.pop(slot.param, None)
        self._updaters[slot.chunk].load(slot, state)

    def whole_state(self, param: Tensor, where: torch.device = _HOST) -> dict[str, Any]:
        """Gather a copy of a parameter's state, as a plain optimizer would hold it. Collective."""
        self.store_lent(param)
        if (slot := self.engine.slots.get(id(param))) is None:
            state = self._local_states.get(self.engine.locals[id(param)], {})
            return {key: placed(value, where) for key, value in state.items()}
        return self.slot_state(slot).assemble(slot, where) if slot.chunk in self._updaters else {}

    def check_state(self, param: Tensor, state: Mapping[str, Any]) -> None:
        """Raise if ``state`` lacks a key that the updater needs, or does not suit the parameter.

        Each tensor must be a scalar, or have the parameter's dimensions, of which any may be 1.
        """
        if any(isinstance(value, ShardedGrad) for value in state.values()):
            raise Unsupported("A gradient cannot be optimizer state too. Assign p.grad.clone().")
        slot = self.engine.slots.get(id(param))
        updater = self._updaters.get(slot.chunk, self._updater) if slot else self._updater
        shapes = (value.shape for value in state.values() if isinstance(value, Tensor))
        fits = all(
            len(shape) in (0, param.dim())
            and all(n in (1, size) for n, size in zip(shape, param.shape, strict=False))
            for shape in shapes
        )
        if not fits or (state and not set(updater.required_keys) <= set(state)):
            owner = slot or self.engine.locals[id(param)]
            raise InvalidInput(
                f"The state for {owner.name} ({', '.join(sorted(state))}) does not suit its "
                "shape or this optimizer. Load it into the model and optimizer that saved it."
            )

    def load_whole_state(self, param: Tensor, state: Mapping[str, Any]) -> None:
        """Replace a parameter's state with this rank's piece of ``state``; drop any lent copy."""
        state = {key: lazy.compute(x) if lazy.is_lazy(x) else x for key, x in state.items()}
        self.lent.pop(param, None)
        self._store(param, state)

    def _store(self, param: Tensor, state: Mapping[str, Any]) -> None:
        """Copy unsharded state into this rank's shard, or in full for a rank-local parameter."""
        slot = self.engine.slots.get(id(param))
        if slot is None:
            whole = elementwise_keys(param.shape, state)
            self._local_states[self.engine.locals[id(param)]] = {
                key: value.to(param.device, master_dtype(param.dtype), copy=True)
                if key in whole
                else placed(value, param.device)
                for key, value in state.items()
            }
        elif slot.chunk in self._updaters:
            self._updaters[slot.chunk].load(slot, SlotState.cut(slot, state))
