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
from overbrim.engine.grads.sharded_grad import ShardedGrad
from overbrim.engine.weights.working_weights import link
from overbrim.errors import Unsupported
from overbrim.memory import arrays
from overbrim.optim.local_param import LocalParam
from overbrim.optim.paging.attributes import GivenObjects, Snapshot
from overbrim.optim.paging.master_mode import MasterMode, Masters
from overbrim.optim.paging.page import Backing
from overbrim.optim.paging.pager import Pager, PageRef
from overbrim.optim.paging.store import PageStore
from overbrim.optim.paging.tensor import PagedTensor, become, is_worth_paging, whole_storage
from overbrim.optim.pinning import StatePinner
from overbrim.platform.torch_private import absence, dispatch, internals

_running = threading.local()


def running_call() -> str | None:
    """Name the method of a generic optimizer that this thread is in, if any."""
    return getattr(_running, "call", None)


@contextmanager
def _barrier(engine: Engine, slots: list[Slot]) -> Iterator[list[Slot]]:
    changed: list[Slot] = []
    with engine.at_rest("a use of the optimizer's tensors", slots):
        try:
            yield changed
        finally:
            engine.weights_changed(list(dict.fromkeys(changed)))


class GenericUpdate:
    """Every rank runs the optimizer's code on whole tensors, and keeps its part of the results.

    Used by the thread that runs the model. ``reserved_bytes`` is what each chunk's shard has been
    charged for this optimizer; it follows the measured size of the state.
    """

    def __init__(
        self, engine: Engine, optimizer: Optimizer, reserved_bytes: dict[Chunk, int], *, local: bool
    ) -> None:
        """``local``: its parameters are all ignored ones, so its state is each rank's own."""
        self._engine, self._reserved_bytes, self.local = engine, reserved_bytes, local
        shards, self._world = (
            (Group(), Group()) if local else (engine.mesh.shards, engine.mesh.world)
        )
        self.store = PageStore(engine.tiers, shards, reserved_bytes)
        self.pager = Pager(
            engine.tiers, self.store, self._world, functools.partial(_barrier, engine)
        )
        self.masters = Masters(self.pager, StatePinner(engine.tiers.runtime))
        self._mode: MasterMode | None = None
        # Of the ranks that keep the same part of a page, the first does.
        self.writes_checkpoints = local or engine.mesh.replicas.rank == 0
        self._assigned: Mapping[Tensor, Tensor | None] = {}
        self._optimizer = weakref.ref(optimizer)
        self._given: GivenObjects | None = None

    def note_given_objects(self) -> GivenObjects:
        """Call this before the optimizer's code or a load changes it. The first call counts."""
        if self._given is None:
            optimizer = self._optimizer()
            assert optimizer is not None
            self._given = GivenObjects(optimizer, self.names())
        return self._given

    @property
    def is_stepping(self) -> bool:
        return self._mode is not None and self.pager.in_session

    def replaying(self, loss: Any, name: str) -> Callable[[], Any]:
        """Return a closure that repeats the loss of one that has run, if no more is needed."""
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
        """One of the optimizer's methods may call ``step``, which is then a call of its own."""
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
        if self._mode is not None:
            yield
            return
        mode = MasterMode(self.masters, self._engine.owner_of, self._grad_between_steps)
        with self._own_code(call, mode):
            yield
        self._finish_method(mode)

    def _finish_method(self, mode: MasterMode) -> None:
        with internals.plain_torch():
            self._assigned = mode.finish(self._store_between_steps)
            self.assign_grads()

    def _grad_between_steps(self, slot: Slot) -> Backing | Tensor | None:
        grad, engine = slot.param.grad, self._engine
        if not isinstance(grad, ShardedGrad) or grad.source.values is not None:
            return grad
        return Backing(
            lambda: engine.read_grad(slot).view(-1).to(slot.chunk.format.master_dtype),
            lambda values: engine.write_grad(slot, values),
        )

    def _store_between_steps(self, slot: Slot, grad: Tensor) -> bool:
        in_shards = isinstance(self._grad_between_steps(slot), Backing)
        if in_shards:
            self._engine.write_grad(slot, grad.contiguous())
        return in_shards

    def assign_grads(self) -> None:
        """Outside the barrier: do what the optimizer's code did to ``.grad``."""
        assigned, self._assigned = self._assigned, {}
        for param, grad in assigned.items():
            param.grad = None if grad is None else grad.to(param.dtype)

    # --- The step, inside its barrier ---

    def step(self, run: Callable[[], Any]) -> Any:
        engine, changed = self._engine, list[Slot]()
        scales, _ = engine.grad_store.for_update(engine.trainable_slots())
        engine.evict_idle()
        budget_bytes = min(self._world.exchange_objects(engine.migrator.update_room_bytes()))

        def store_grad(slot: Slot, grad: Tensor) -> bool:
            if slot in scales:
                scales[slot] = engine.grad_store.overwrite(slot, slot.cut(grad))
            return slot in scales

        def grad_of(slot: Slot) -> Backing | Tensor | None:
            if slot not in scales:
                return None
            # In fp16, an edited gradient may overflow or vanish under the loss scale.
            write = None if engine.scale else functools.partial(store_grad, slot)
            return Backing(lambda: self._read_grad(slot, scales[slot]), write)

        mode = MasterMode(self.masters, engine.owner_of, grad_of)
        try:
            with self.pager.session(budget_bytes, changed), self._in_lockstep():
                with self._typed_as_masters(), internals.programs_torch(), torch.enable_grad():
                    autocast = torch.autocast(engine.where.type, enabled=False)
                    with autocast, self._own_code("optimizer.step", mode):
                        result = run()
                self._assigned = mode.finish(store_grad)
        except BaseException:
            # Many optimizers check their settings first, and such an error has spoilt nothing.
            with (
                engine.all_or_nothing("An earlier step") if self.pager.has_written else ExitStack()
            ):
                raise
        finally:
            engine.weights_changed(list(dict.fromkeys(changed)))
        self.fit_plan([c for c in self._reserved_bytes if all(s in scales for s in c.slots)])
        return result

    def _read_grad(self, slot: Slot, scale: float) -> Tensor:
        whole = slot.assemble(arrays.read(slot.chunk.shard.grad, slot.piece), self._engine.where)
        return whole.view(-1).to(slot.chunk.format.master_dtype).mul_(scale)

    def _in_lockstep(self) -> AbstractContextManager[object]:
        """The ranks must draw the same numbers, and free each tensor at the same point."""
        stack = ExitStack()
        if self._world.size > 1:
            stack.enter_context(first_ranks_randomness(self._world, self._engine.where))
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
        return stack

    @contextmanager
    def _typed_as_masters(self) -> Iterator[None]:
        """torch sorts tensors by dtype in C++, where no mode sees it."""
        trained = self._engine.trainable_slots()
        before = {s: s.param.data for s in trained if s.dtype != s.chunk.format.master_dtype}
        try:
            for slot in before:
                absence.set_data(slot.param, slot.placeholder(slot.chunk.format.master_dtype))
            yield
        finally:
            for slot, values in before.items():
                absence.set_data(slot.param, values)
                if slot.is_split:
                    link(slot)

    # --- State ---

    def fit_plan(self, complete: Sequence[Chunk] = ()) -> None:
        """Reserve what the state has come to need. ``complete`` chunks have made all of theirs."""
        self.pager.collect()
        store, migrator = self.store, self._engine.migrator
        needed, spilled, settled = store.needed_bytes(), store.spilled_pages(), set(complete)
        changes = {chunk: needed[chunk] - held for chunk, held in self._reserved_bytes.items()}
        for chunk, more_bytes in sorted(changes.items(), key=lambda change: change[1]):
            pages = spilled.get(chunk, [])
            wanted = more_bytes > 0 or (more_bytes < 0 and chunk in settled)
            moving_bytes = store.spilled_bytes(pages, chunk.shard.tier)
            if wanted and migrator.resize_state(chunk, more_bytes, moving_bytes):
                self._reserved_bytes[chunk] += more_bytes
            store.move_to_shards(pages)
        store.pin()

    def names(self) -> dict[int, str]:
        owners: list[Slot | LocalParam] = [*self._engine.all_slots(), *self._engine.local_params()]
        return {id(owner.param): owner.name for owner in owners}

    def adopt(self, optimizer: Optimizer) -> None:
        """Page the ordinary tensors that the optimizer has, from before ``prepare`` or a load."""
        engine, pages = self._engine, dict[int | None, tuple[PageRef, object]]()
        first = next((chunk.slots[0] for chunk in self._reserved_bytes), None)
        for tensor, param in Snapshot(optimizer, self.names()).tensors:
            if lazy.is_lazy(tensor):
                lazy.become(tensor, lazy.compute(tensor))
            with internals.plain_torch():
                if isinstance(tensor, PagedTensor) or tensor.layout != torch.strided:
                    continue
                # It was made like a parameter, which has since moved, and has a wider master.
                owner = None if param is None else engine.owner_of(param)
                widened = owner is not None and tensor.dtype == owner.dtype
                dtype = master_dtype(tensor.dtype) if widened else tensor.dtype
                if not is_worth_paging(tensor):
                    if tensor.dim() and tensor.dtype != torch.uint8:
                        dispatch.set_data(tensor, tensor.to(engine.where, dtype))
                    continue
                if (key := internals.storage_id_of(tensor)) not in pages:
                    flat, slot = whole_storage(tensor), owner if isinstance(owner, Slot) else first
                    pages[key] = self.pager.add(flat.to(dtype), slot), flat.untyped_storage()
                layout = tensor.shape, tensor.stride(), tensor.storage_offset()
                like = torch.empty(pages[key][0].page.nbytes, dtype=dtype, device="meta")
                become(tensor, pages[key][0], like.as_strided(*layout))
        self.fit_plan()
