"""Run an optimizer's own ``step`` and other methods, on masters and state that are paged."""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from overbrim import lazy
from overbrim.chunks.chunk import Chunk, Slot
from overbrim.chunks.storage_format import master_dtype
from overbrim.distributed.common_randomness import first_ranks_randomness
from overbrim.distributed.group import Group
from overbrim.engine.engine import Engine
from overbrim.engine.optimizer import generic_access
from overbrim.engine.weights.overlap import describe_overlap
from overbrim.errors import Unsupported
from overbrim.optim.local_param import LocalParam
from overbrim.optim.paging.attributes import GivenObjects, Snapshot
from overbrim.optim.paging.master_mode import MasterMode, Masters
from overbrim.optim.paging.pager import Pager, PageRef
from overbrim.optim.paging.store import PageStore
from overbrim.optim.paging.tensor import PagedTensor, become, is_worth_paging, whole_storage
from overbrim.optim.pinning import StatePinner
from overbrim.optim.support import params_of
from overbrim.optim.updater import UpdateJob, Updater
from overbrim.platform.torch_private import dispatch, internals

_running = threading.local()


def running_call() -> str | None:
    """Return the name of the generic optimizer's method that this thread is in, or None."""
    return getattr(_running, "call", None)


class GenericUpdater(Updater):
    """Runs an unknown optimizer's code on whole tensors on every rank, and shards the results.

    The optimizer keeps its own ``state``, in paged tensors, so there is no state for each slot.
    Only the model's thread uses this class.
    """

    needs_device_room = True

    def __init__(
        self, engine: Engine, optimizer: Optimizer, reserved_bytes: dict[Chunk, int]
    ) -> None:
        """``reserved_bytes`` is the optimizer's reserve by shard; ``fit_plan`` edits it."""
        self._engine, self._reserved_bytes, mesh = engine, reserved_bytes, engine.mesh
        # True if all its parameters are ignored ones, so that its state is not sharded.
        self.local = not any(map(engine.slot_of, params_of(optimizer)))
        shards, self._world = (Group(), Group()) if self.local else (mesh.shards, mesh.world)
        self.store = PageStore(engine.tiers, shards, reserved_bytes)
        barrier = functools.partial(generic_access.masters_at_rest, engine)
        self.pager = Pager(engine.tiers, self.store, self._world, barrier)
        self.own_step: Callable[[], None] | None = None  # set by the optimizer around each step
        self._written: list[Slot] = []
        self._stepped_whole: list[Chunk] = []  # whose parameters all had gradients in the last step
        self.masters = Masters(self.pager, StatePinner(engine.tiers.runtime))
        self._mode: MasterMode | None = None
        # Of the replicas that store the same part of a page, only the first saves it.
        self.writes_checkpoints = self.local or mesh.replicas.rank == 0
        self._assigned: Mapping[Tensor, Tensor | None] = {}
        self._optimizer = weakref.ref(optimizer)
        self._given: GivenObjects | None = None

    def _names(self) -> dict[int, str]:
        """Return the name of each parameter, by its id."""
        owners: list[Slot | LocalParam] = [*self._engine.all_slots(), *self._engine.local_params()]
        return {id(owner.param): owner.name for owner in owners}

    def note_given_objects(self) -> GivenObjects:
        """Return the objects that the optimizer was built with, as of the first call.

        Call it before the optimizer's code or a load can change them.
        """
        if self._given is None:
            optimizer = self._optimizer()
            assert optimizer is not None
            self._given = GivenObjects(optimizer, self._names())
        return self._given

    @property
    def is_stepping(self) -> bool:
        """Whether the optimizer's own code is running inside a paging session, as in a step."""
        return self._mode is not None and self.pager.in_session

    def replaying(self, loss: Any, name: str) -> Callable[[], Any]:
        """Return a stand-in closure that returns ``loss``, from a closure that has already run.

        It raises if it is called twice, or after the optimizer ``name`` has read a gradient or
        written a tensor, since the model would then have to run again.
        """
        losses = [loss]

        def closure() -> Any:
            if not losses or self.pager.has_written or (self._mode and self._mode.has_used_grads):
                raise Unsupported(
                    f"{name} needs its closure in the middle of its step, where a prepared model "
                    "cannot run. Run forward and backward in the loop, between calls of the "
                    "optimizer's methods."
                )
            return losses.pop()

        return closure

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Leave the running method's ``MasterMode`` for the block, after applying its edits.

        One of the optimizer's methods may call ``step``, which needs a mode and a barrier of its
        own.
        """
        if (mode := self._mode) is None:
            yield
            return
        self._finish_method(mode)
        call, _running.call, self._mode, self.pager.in_method = running_call(), None, None, False
        mode.__exit__(None, None, None)
        try:
            yield
        finally:
            mode.__enter__()
            _running.call, self._mode, self.pager.in_method = call, mode, True

    @contextmanager
    def _own_code(self, call: str, mode: MasterMode) -> Iterator[None]:
        """Run the block as the optimizer's code: eagerly, under ``mode``, paging new tensors."""
        self.note_given_objects()
        outer, _running.call = running_call(), call
        self._mode, self.pager.in_method = mode, True
        try:
            # The compiler cannot trace paging, and gains little between transfers.
            with torch.compiler.set_stance("force_eager"), mode:
                yield
        finally:
            self._mode, self.pager.in_method, _running.call = None, False, outer

    # --- Methods other than step. They reach a barrier only if they use a tensor. ---

    @contextmanager
    def method(self, call: str) -> Iterator[None]:
        """Run the block as a method other than ``step``, with parameters reading as masters.

        Inside another such call, it adds nothing.
        """
        if self._mode is not None:
            yield
            return
        grads = generic_access.grads_between_steps(self._engine)
        mode = MasterMode(self.masters, self._engine.owner_of, grads.find)
        with self._own_code(call, mode):
            yield
        self._finish_method(mode)

    def _finish_method(self, mode: MasterMode) -> None:
        """Apply what a method did to gradients and rank-local parameters."""
        with internals.plain_torch():
            self._assigned = mode.finish(generic_access.grads_between_steps(self._engine).store)
            self.assign_grads()

    def assign_grads(self) -> None:
        """Outside the barrier, make the assignments to ``.grad`` that the optimizer's code made."""
        assigned, self._assigned = self._assigned, {}
        for param, grad in assigned.items():
            param.grad = None if grad is None else grad.to(param.dtype)

    # --- The step, inside its barrier ---

    def check(self, jobs: Sequence[UpdateJob]) -> None:
        """Raise if two of the jobs' parameters share memory, which their pages cannot."""
        slots = {job.slot for job in jobs}
        for first, second in self._engine.loans.tied_pairs():
            if first in slots and second in slots:
                raise Unsupported(describe_overlap(first.name, second.name))

    def step(self, jobs: Sequence[UpdateJob]) -> None:
        """Run ``own_step`` in one paging session. The optimizer's code chooses what it updates."""
        assert self.own_step is not None
        engine, self._written, self.pager.has_written = self._engine, [], False
        grads = generic_access.grads_in_step(engine)
        budget_bytes = min(self._world.exchange_objects(engine.migrator.update_room_bytes()))
        mode = MasterMode(self.masters, engine.owner_of, grads.find)
        with self.pager.session(budget_bytes, self._written), self._in_lockstep():
            typed = generic_access.typed_as_masters(engine)
            with typed, internals.programs_torch(), torch.enable_grad():
                autocast = torch.autocast(self.pager.where.type, enabled=False)
                with autocast, self._own_code("optimizer.step", mode):
                    self.own_step()
            self._assigned = mode.finish(grads.store)
        self._stepped_whole = [c for c in self._reserved_bytes if all(map(grads.find, c.slots))]

    def step_local(
        self, local: LocalParam, group: Mapping[str, Any], state: dict[str, Any]
    ) -> None:
        """Do nothing: the optimizer's own ``step`` has updated the parameter already."""

    def after_step(self) -> None:
        self.fit_plan(self._stepped_whole)

    def has_written(self) -> bool:
        # Many optimizers validate their settings first, and such an error leaves the state intact.
        return self.pager.has_written

    def written_slots(self, jobs: Sequence[UpdateJob]) -> list[Slot]:
        return list(dict.fromkeys(self._written))

    def close(self) -> None:
        self.store.free_all()

    def _in_lockstep(self) -> AbstractContextManager[object]:
        """Return a context with rank 0's random state and no garbage collection, on several ranks.

        Paging is collective, so all ranks must draw the same numbers and free tensors at the same
        points.
        """
        stack = ExitStack()
        if self._world.size > 1:
            stack.enter_context(first_ranks_randomness(self._world, self.pager.where))
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
        return stack

    # --- State ---

    def fit_plan(self, complete: Sequence[Chunk] = ()) -> None:
        """Free the dropped pages, and resize each shard's reserve to the state that is left."""
        self.pager.collect()
        self.store.fit_reserves(self._engine.migrator.resize_state, set(complete))

    def page_existing_state(self, optimizer: Optimizer) -> None:
        """Page the plain tensors that the optimizer has from before ``prepare``, or from a load.

        The objects change in place, and views of one storage share a page. Tensors too small to
        page move to the device, except scalars and uint8 ones.
        """
        pages = dict[int | None, tuple[PageRef, object]]()
        first = next((chunk.slots[0] for chunk in self._reserved_bytes), None)
        for tensor, param in Snapshot(optimizer, self._names()).tensors:
            if lazy.is_lazy(tensor):
                lazy.become(tensor, lazy.compute(tensor))
            with internals.plain_torch():
                if isinstance(tensor, PagedTensor) or tensor.layout != torch.strided:
                    continue
                # State in its parameter's dtype is widened to the dtype of the master.
                owner = None if param is None else self._engine.owner_of(param)
                widened = owner is not None and tensor.dtype == owner.dtype
                dtype = master_dtype(tensor.dtype) if widened else tensor.dtype
                if not is_worth_paging(tensor):
                    if tensor.dim() and tensor.dtype != torch.uint8:
                        dispatch.set_data(tensor, tensor.to(self.pager.where, dtype))
                    continue
                if (key := internals.storage_id_of(tensor)) not in pages:
                    flat, slot = whole_storage(tensor), owner if isinstance(owner, Slot) else first
                    pages[key] = self.pager.add(flat.to(dtype), slot), flat.untyped_storage()
                layout = tensor.shape, tensor.stride(), tensor.storage_offset()
                like = torch.empty(pages[key][0].page.nbytes, dtype=dtype, device="meta")
                become(tensor, pages[key][0], like.as_strided(*layout))
        self.fit_plan()
