"""Build and connect the parts behind one prepared model: weights, edits, gradients and the plan."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.chunks.pieces import cut_stacks
from overbrim.chunks.transfers import Transfers
from overbrim.distributed.communicator import Communicator
from overbrim.distributed.coordinator import Coordinator
from overbrim.distributed.mesh import Mesh
from overbrim.engine.barrier import Barrier
from overbrim.engine.edits.edit_tracker import EditTracker
from overbrim.engine.edits.loans import Loans
from overbrim.engine.edits.master_access import MasterAccess
from overbrim.engine.edits.state_values import StateValues
from overbrim.engine.edits.weight_edits import WeightEdits
from overbrim.engine.grads.grad_hooks import GradHooks
from overbrim.engine.grads.grad_reducer import GradReducer
from overbrim.engine.grads.grad_store import GradStore
from overbrim.engine.phase import Phase, Phases
from overbrim.engine.placement.migration import Migrator
from overbrim.engine.placement.replanner import Replanner
from overbrim.engine.placement.room import Room
from overbrim.engine.timeline import Timeline
from overbrim.engine.weights import registry
from overbrim.engine.weights.param_fetcher import ParamFetcher
from overbrim.engine.weights.stack_reader import StackReader
from overbrim.errors import DiskError, DoesNotFit, OverbrimError, Unsupported
from overbrim.memory.buffer_pool import BufferPool
from overbrim.memory.tiers import Tiers
from overbrim.ops.decoding.replay import Replayer
from overbrim.optim.local_param import LocalParam
from overbrim.optim.scaler import LossScale, ScaleSchedule
from overbrim.optim.update_schedule import UpdateSchedule
from overbrim.placement import Plan, Tier
from overbrim.planner.activation_profile import Mode
from overbrim.planner.request import Request
from overbrim.platform.devices import Event
from overbrim.platform.forks import never_free_in_children
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import internals


@internal
class Engine:
    """The parts behind one prepared model, and the operations that other packages call.

    One thread calls it at a time: the user's, or autograd's while the user's waits in backward. The
    model's hooks and its optimizers keep the engine alive, and the engine holds them weakly.
    """

    def __init__(
        self,
        chunks: Sequence[Chunk],
        locals_: Sequence[LocalParam],
        request: Request,
        plan: Plan,
        tiers: Tiers,
        mesh: Mesh,
        scale: LossScale | None,
        replanner: Replanner | None = None,
    ) -> None:
        """Connect the parts, hook the gradients, and fetch the resident chunks.

        ``chunks`` already hold the weights. ``locals_`` are the parameters that live in no chunk,
        ``plan`` is the planner's answer to ``request``, and ``scale`` is None except in fp16.
        """
        self.chunks, self.tiers, self.mesh, self.scale = chunks, tiers, mesh, scale
        self.device, self.where, self.host_ledger = tiers.device, tiers.device.where, tiers.on_host
        self.rank, self.world_size = mesh.rank, mesh.size
        self.slots = {id(slot.param): slot for chunk in chunks for slot in chunk.slots}
        self.locals = {id(local.param): local for local in locals_}
        self._revised: set[Slot] = set()
        for slot in self.slots.values():
            slot.revised = self._revised
        self.replanner = replanner
        self.skipped_steps, self.partly_loaded = 0, False
        self.is_provisional = False  # See Note [provisional models].
        # Called before each forward, for example to notice parameters that were unfrozen.
        self.before_forward: list[weakref.WeakMethod[Callable[[], None]]] = []
        # Called once ``Module.to`` has moved the parameters that live in no chunk.
        self.after_move: list[weakref.WeakMethod[Callable[[], None]]] = []
        # For ``stats``. ``fixed_modes`` has each block's mode, unless the replanner is to choose.
        self.precision_name, self.fixed_modes = "", list[Mode]()
        self.optimizer_names: dict[int, str] = {}  # by the id of the ``OptimizerStep``
        alone = mesh.size == 1

        pieces = cut_stacks(chunks, [cost.piece_experts for cost in request.chunks])
        fetched = [*chunks, *(piece for each in pieces.values() for piece in each)]
        transfers = Transfers(fetched, tiers, mesh, plan.scratch_bytes)
        communicator = (
            Communicator(transfers) if alone else Coordinator(transfers, mesh, self.device)
        )
        hooks: list[RemovableHandle] = []
        schedule = self.update_schedule = UpdateSchedule(tiers, transfers, alone=alone)
        weakref.finalize(self, _close, fetched, communicator, tiers, schedule, hooks).atexit = False
        never_free_in_children(self)

        timeline = self.timeline = Timeline()
        self.phases = Phases()
        buffer_pool = BufferPool(tiers)
        self.master_access, self.state_values = MasterAccess(self), StateValues(self)
        self.loans = Loans(self.master_access, tiers, self.state_values)
        self.edits = WeightEdits(EditTracker(tiers, mesh), self.loans, self.state_values)
        assist = schedule.assist
        fetcher = self.param_fetcher = ParamFetcher(
            *(chunks, pieces, buffer_pool, transfers, communicator, self.edits, timeline, assist),
            plan.window_bytes,
        )
        self._stack_readers = [StackReader(each, fetcher, buffer_pool) for each in pieces.values()]
        reducer = self.grad_reducer = GradReducer(
            buffer_pool, communicator, timeline, assist, plan.transit_bytes, alone=alone
        )
        buffer_pool.reclaim_by(
            reducer.retire_one, fetcher.evict_one, assist.close, reducer.send_one
        )
        local_grads = any(local.param.numel() and local.param.requires_grad for local in locals_)
        barrier = self.barrier = Barrier(
            self.phases, mesh, communicator, self.device, transfers, reducer, local_grads
        )
        self.migrator = Migrator(request, plan, fetcher, barrier, schedule)
        self.room = Room(self.migrator, fetcher, self.phases, replanner)
        self.replayer = Replayer(self.device)
        self.grad_store = GradStore(chunks, barrier)
        self.grad_hooks = GradHooks(self.grad_store, barrier, fetcher, scale, replanner, hooks)
        self.grad_hooks.hook_slots(self.grad_store.slots)
        for local in locals_:
            self.grad_hooks.hook_local(local)
        for chunk in chunks:
            if chunk.resident:
                fetcher.acquire(chunk)

    @property
    def may_replan(self) -> bool:
        """False if the caller dictated the plan."""
        return self.room.may_move

    # --- Ranks. Call collectives only in a barrier; elsewhere the coordinator owns the groups. ---

    def exchange_objects(self, mine: Any) -> list[Any]:
        """Return every rank's object, in rank order. Collective."""
        return self.mesh.world.exchange_objects(mine)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        """Overwrite a contiguous tensor with that of rank ``root``. Collective."""
        self.mesh.world.broadcast(tensor, root)

    def is_first_replica(self, slot: Slot) -> bool:
        """Return whether this is the lowest rank of those that store the same piece of a slot."""
        replicas = self.mesh.world if slot.chunk.group.size == 1 else self.mesh.replicas
        return replicas.rank == 0

    # --- Parameters ---

    def slot_of(self, tensor: Tensor) -> Slot | None:
        """Return a parameter's slot, or None if the tensor is in none of this model's chunks."""
        return self.slots.get(id(tensor))

    def owner_of(self, tensor: Tensor) -> Slot | LocalParam | None:
        """Return a parameter's slot or ``LocalParam``, or None if it is not this model's."""
        return self.slots.get(id(tensor)) or self.locals.get(id(tensor))

    def all_slots(self) -> list[Slot]:
        return list(self.slots.values())

    def local_params(self) -> list[LocalParam]:
        """Return the parameters that live in no chunk."""
        return list(self.locals.values())

    def trainable_slots(self) -> list[Slot]:
        """Return the slots of all trainable chunks, even those whose parameter is frozen now."""
        return self.grad_store.slots

    def compute_dtypes(self) -> set[torch.dtype]:
        """Return the dtypes of the chunks' working weights."""
        return {chunk.format.compute_dtype for chunk in self.chunks}

    def pin(self, chunk: Chunk) -> None:
        """Fetch a chunk's working weights, and keep them on the device until ``unpin``."""
        with internals.plain_torch():
            self.param_fetcher.pin(chunk)

    def unpin(self, chunk: Chunk) -> None:
        """Undo one ``pin``, so that the chunk may be evicted again."""
        self.param_fetcher.unpin(chunk)

    def evict_idle(self) -> None:
        """Evict every streamed chunk that is not pinned, viewed or saved in a graph."""
        self.param_fetcher.evict_idle()

    def begin_forward(self, call: str) -> None:
        """Refuse a forward that may not run now, store pending edits, and tell the listeners."""
        self.phases.check(Phase.FORWARD, call)
        self.room.refuse_if_parked(call)
        if internals.backward_id() < 0:
            self.update_schedule.prefetch.make_way()
        self.settle_edits()
        for listener in filter(None, [reference() for reference in self.before_forward]):
            listener()

    def settle_edits(self, slots: Sequence[Slot] | None = None, *, undoable: bool = True) -> None:
        """Store what the user wrote to ``state_dict()`` values and lent masters.

        ``slots=None`` means all parameters; outside forward and backward that also ends the pass of
        Note [write-backs]. ``undoable`` keeps the exact masters in case the user restores the
        values.
        """
        self.state_values.settle(slots)
        self.loans.settle(slots, undoable=undoable)
        if slots is None and not self.param_fetcher.call_stack and internals.backward_id() < 0:
            self.loans.write_backs.end_pass()

    # --- Gradients ---

    def read_grad(self, slot: Slot) -> Tensor:
        """Return an unsharded copy of a gradient, with pending scaling applied. Collective."""
        return self.grad_store.read(slot)

    def write_grad(self, slot: Slot, whole: Tensor) -> None:
        """Replace a gradient with rank 0's ``whole``. Collective."""
        self.grad_store.write(slot, whole)

    def finish_reduction(self) -> None:
        """Wait until all gradients are reduced and their norms known. Collective."""
        self.grad_store.settle()

    def scaled_backward(self) -> AbstractContextManager[None]:
        """Declare that a backward inside the block starts from a loss times the loss scale."""
        return self.grad_hooks.scaled()

    def loss_scale_state(self) -> dict[str, Any] | None:
        """Return the arguments of ``set_loss_scale`` that restore it, or None unless in fp16."""
        if (scale := self.scale) is None:
            return None
        hysteresis = {"tolerated": scale.tolerated} if scale.schedule.hysteresis > 1 else {}
        return {"value": scale.value, "good_steps": scale.good_steps} | hysteresis

    def set_loss_scale(
        self, value: float, good_steps: int | None = None, tolerated: int = 0
    ) -> None:
        """Set the fp16 loss scale. With ``good_steps``, also set both of its counters."""
        if (scale := self.scale) is not None:
            scale.begin_step()
            scale.value = value
            if good_steps is not None:
                scale.good_steps, scale.tolerated = good_steps, tolerated

    def set_loss_scale_schedule(self, schedule: ScaleSchedule) -> None:
        """In fp16, start the loss scale anew on ``schedule``. Call it before a resume."""
        if self.scale is not None:
            self.scale.schedule = schedule
            self.set_loss_scale(float(schedule.init_scale), good_steps=0)

    # --- Memory and time ---

    def whole_weights_bytes(self) -> int:
        """Return the size of one unsharded copy of all working weights, except quantized ones."""
        return sum(chunk.nbytes for chunk in self.chunks if not chunk.quantized)

    def weight_bytes(self) -> tuple[int, int]:
        """Return the bytes of this rank's working weights and masters: (on device, off device)."""
        sizes = {True: 0, False: 0}
        for chunk in self.chunks:
            shard = chunk.shard
            sizes[shard.tier is Tier.DEVICE] += shard.weights.nbytes
            if shard.remainder is not None:
                sizes[shard.trainable and shard.tier is Tier.DEVICE] += shard.remainder.nbytes
            sizes[True] += chunk.nbytes * (chunk.buffer is not None and not chunk.held_once)
        return sizes[True], sizes[False]

    def sample_memory(self) -> tuple[int, int, int]:
        """Return the bytes of model state on the device, of all else there, and of host state."""
        state_bytes, meter = self.migrator.allocated_bytes(Tier.DEVICE), self.device.meter
        other_bytes = max(0, meter.read().allocated_bytes - state_bytes) if meter else 0
        return state_bytes, other_bytes, self.host_ledger.used_bytes

    def record_event(self, *, timed: bool = False) -> Event:
        """Record an event on the current stream."""
        return self.device.record_event(timed=timed)

    # --- Stored state ---

    @contextmanager
    def at_rest(
        self, call: str, slots: Sequence[Slot] | None = None, *, phase: Phase = Phase.AT_REST
    ) -> Iterator[None]:
        """Enter a barrier in which the block may read and write stored state. Collective.

        First the user's edits of ``slots`` (None means all) are stored, and transfers are drained.
        Afterwards, lent masters and ``state_dict()`` values are refreshed. ``call`` names the
        barrier, and must be the same on all ranks. A block that writes weights must call
        ``weights_changed``.
        """
        self.phases.check(phase, call)
        outermost = self.phases.current is not Phase.AT_REST
        if outermost:
            self.settle_edits(slots, undoable=phase is not Phase.STEP)
        with self.barrier_for(call, slots, phase):
            yield
        if outermost:
            # Sort, so that all ranks read the masters in one order and their collectives match.
            revised = sorted(self._revised, key=lambda slot: (slot.chunk.index, slot.offset))
            self._revised.clear()
            with internals.plain_torch():
                self.loans.follow(revised)
                self.state_values.follow(None if slots is None else revised)

    @contextmanager
    def barrier_for(
        self, call: str, slots: Sequence[Slot] | None, phase: Phase = Phase.AT_REST
    ) -> Iterator[None]:
        """Enter a barrier, and merge all ranks' edits of the slots' chunks into the shards.

        Unlike ``at_rest``, this leaves lent masters and ``state_dict()`` values alone, so the code
        that stores their edits can call it. On exit, outdated chunks that the user has views of are
        fetched again.
        """
        chunks = self.chunks if slots is None else list(dict.fromkeys(s.chunk for s in slots))
        fetcher, undoable = self.param_fetcher, phase is not Phase.STEP
        self.phases.check(phase, call)
        with internals.plain_torch():
            try:
                with self.barrier.enter(call, phase):
                    if slots is None:
                        self.edits.collect(chunks, undoable=undoable)
                    else:
                        self.edits.collect_before_writing(slots, undoable=undoable)
                    fetcher.invalidate(self.master_access.merge(chunks, undoable=undoable))
                    fetcher.invalidate(self.edits.tracker.merge(chunks, undoable=undoable))
                    self.device.synchronize()
                    yield
            finally:
                fetcher.refresh(prefetch=slots is None)

    @contextmanager
    def all_or_nothing(
        self, what: str, only_if: Callable[[], bool] = lambda: True
    ) -> Iterator[None]:
        """If the block raises, make every later use of the shards raise too.

        The block may have updated some shards and not others, and training on that mixture would be
        silently wrong. ``what`` names the work in the message. ``only_if`` is called after the
        error, and returns False if nothing had been written.
        """
        try:
            yield
        except BaseException as error:
            kind = type(error) if isinstance(error, DiskError | DoesNotFit) else OverbrimError
            reason = f"{what} was left half done, so resume from the last checkpoint."
            self.update_schedule.assist.close()
            for chunk in self.chunks if only_if() else ():
                chunk.shard.fail_with(kind(f"{reason} {str(error) or repr(error)}"))
            raise

    def weights_changed(self, slots: Sequence[Slot], *, undoable: bool = False) -> None:
        """In a barrier: announce that the stored weights of ``slots`` were written.

        This bumps their versions and revisions, and marks their chunks' device copies stale. Unless
        ``undoable``, it also drops the masters that were kept for undoing a half-precision edit.
        """
        # The version bump lets autograd refuse a graph that was built on the old values.
        tensors = [slot.param for slot in slots] + [s.working for s in slots if s.is_split]
        torch.autograd.graph.increment_version(tensors)
        for slot in slots:
            slot.revise()
        chunks = dict.fromkeys(slot.chunk for slot in slots)
        for chunk in () if undoable else chunks:
            chunk.shard.forget_undo()
        self.param_fetcher.invalidate(chunks)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Like DDP's: defer gradient reduction to a later backward, as far as memory allows."""
        held = self.mesh.size > 1
        self.grad_reducer.no_sync_depth += held
        try:
            yield
        finally:
            self.grad_reducer.no_sync_depth -= held

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise Unsupported(
            "A prepared optimizer cannot be copied or pickled, nor can a model with a way of its "
            "own to copy itself. Copy it before prepare, or use its state_dict()."
        )


def _close(
    chunks: Sequence[Chunk],
    communicator: Communicator,
    tiers: Tiers,
    schedule: UpdateSchedule,
    hooks: list[RemovableHandle],
) -> None:
    """Finalize a dropped engine: remove its hooks, and free its memory once collectives stop."""
    tiers.leave_budgets()
    for hook in hooks:
        hook.remove()
    for chunk in chunks:
        for slot in chunk.slots:
            registry.by_param.pop(id(slot.param), None)
            registry.by_param.pop(id(slot.working), None)
            registry.fetchers.pop(slot, None)
        registry.forget_storages(chunk)

    def free() -> None:
        # Side streams may still use these buffers, and the allocator does not know that.
        tiers.device.prefetch.synchronize()
        tiers.device.synchronize()
        schedule.assist.close()
        schedule.prefetch.drop()
        for chunk in chunks:
            chunk.free()
        tiers.close_disk()

    communicator.close(then=free)
