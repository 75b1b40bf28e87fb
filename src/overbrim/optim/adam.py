"""The fused path: Adam and AdamW in one pass over the state, wherever it lives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.chunks.shard import Shard
from overbrim.errors import InvalidInput, Unsupported
from overbrim.kernels import kernels_for
from overbrim.kernels.coefficients import AdamCoefficients, adam_coefficients
from overbrim.memory.arrays import in_memory, shifted
from overbrim.memory.thread_pool import ThreadPool
from overbrim.optim.gpu_assisted_update import GpuAssistedUpdate
from overbrim.optim.host_update import HostUpdate, start_updates
from overbrim.optim.moments import MOMENTS, Moments
from overbrim.optim.updater import SlotState, UpdateJob, Updater, placed
from overbrim.placement import Tier

# Host work is submitted in batches, so that the threads start while the rest is prepared.
_RUNS_IN_A_BATCH = 8


class _Run(NamedTuple):
    """A range of a shard that one kernel call can step, because its coefficients are equal."""

    part: slice
    coefficients: AdamCoefficients
    slot: Slot  # the first, and with 8-bit moments the only one
    step: int


class FusedAdamUpdater(Updater):
    """Steps Adam's chunks with our own kernels: on the device, on host threads or from disk.

    The thread that calls ``step()`` counts the steps. A shard's ``updates`` guard its arrays.
    """

    required_keys = ("step", *MOMENTS)

    def __init__(
        self,
        chunks: Sequence[Chunk],
        threads: ThreadPool,
        gpu_assist: GpuAssistedUpdate,
        moments: str,
    ) -> None:
        self._threads, self._gpu_assist = threads, gpu_assist
        self._moments = {chunk: Moments(chunk, moments) for chunk in chunks}
        self._steps: dict[Slot, int] = {}
        self._other_values: dict[Slot, dict[str, Any]] = {}  # the user's extra keys in the state

    def check(self, jobs: Sequence[UpdateJob]) -> None:
        """Raise if amsgrad has been turned on, or if a group's settings give no coefficients."""
        for group in {id(job.group): job.group for job in jobs}.values():
            if group["amsgrad"]:
                raise Unsupported("amsgrad was turned on after prepare. Turn it on before prepare.")
            adam_coefficients(group, 1, 1.0)

    def step(self, jobs: Sequence[UpdateJob]) -> None:
        """Start the updates. Those on the host and on disk are still running when this returns."""
        # The slowest tier is the critical path, so its work starts first.
        for tier in (Tier.DISK, Tier.HOST, Tier.DEVICE):
            updates: dict[HostUpdate, Shard] = {}
            here = (job for job in jobs if job.slot.chunk.shard.tier is tier)
            for chunk, chunk_jobs in groupby(here, lambda job: job.slot.chunk):
                chunk.shard.wait_for_update()
                runs = list(self._runs(chunk, list(chunk_jobs)))
                if tier is Tier.DISK:
                    self._step_on_disk(chunk, runs)
                    continue
                updates |= dict.fromkeys(self._step_in_memory(chunk, runs), chunk.shard)
                if len(updates) >= _RUNS_IN_A_BATCH:
                    self._start(updates)
            self._start(updates)
        for job in jobs:
            if job.slot.chunk.shard.tier is Tier.DEVICE:
                job.slot.chunk.shard.wait_for_update()

    def _start(self, updates: dict[HostUpdate, Shard]) -> None:
        """Submit a batch of updates to the host threads, and to the GPU if it assists.

        Each update's future is added to its shard, and ``updates`` is emptied.
        """
        queue = start_updates(self._threads, list(updates))
        for update, shard in updates.items():
            shard.updates.append(update.future)
        if any(update.gpu_kernel for update in updates):
            self._gpu_assist.join(queue)
        updates.clear()

    def _step_in_memory(self, chunk: Chunk, runs: list[_Run]) -> Iterator[HostUpdate]:
        """Launch the kernel for each run of a GPU shard, or yield a ``HostUpdate`` for each run."""
        shard, moments = chunk.shard, self._moments[chunk]
        stored = shard.weights, shard.remainder, shard.grad, *moments.stored()
        weights = in_memory(shard.weights)
        for part, coefficients, slot, step in runs:
            tensors = [None if array is None else in_memory(array)[part] for array in stored]
            blocks = moments.blocks(slot, part, step)
            if weights.is_cuda:
                kernels_for(weights).adam(*tensors, coefficients, blocks)
            else:
                kernel = kernels_for(weights).bound_adam(*tensors, coefficients, blocks)
                gpu_kernel = self._gpu_assist.gpu_kernel(tensors, coefficients, blocks)
                numel = part.stop - part.start + (blocks.lead if blocks else 0)
                yield HostUpdate(kernel, numel, gpu_kernel)

    def _step_on_disk(self, chunk: Chunk, runs: list[_Run]) -> None:
        """Queue a shard's update on the disk's threads, to read, step and write it in windows."""
        shard, moments = chunk.shard, self._moments[chunk]
        adam = kernels_for(shard.scales).adam

        def kernel(window: slice, held: list[Tensor | None]) -> None:
            for whole, coefficients, slot, step in runs:
                part = slice(max(whole.start, window.start), min(whole.stop, window.stop))
                if part.start < part.stop:
                    within = shifted(part, -window.start)
                    tensors = [None if tensor is None else tensor[within] for tensor in held]
                    adam(*tensors, coefficients, moments.blocks(slot, part, step))

        stored = shard.weights, shard.remainder, shard.grad, *moments.stored()
        parts = [run.part for run in runs]
        shard.updates.append(shard.tiers.disk.update(stored, shard.grad, parts, kernel))

    def _runs(self, chunk: Chunk, jobs: list[UpdateJob]) -> Iterator[_Run]:
        """Advance the jobs' step counts, and yield this rank's ranges with equal coefficients.

        Neighbouring parameters are merged, except with 8-bit moments, where each has its own
        scales.
        """
        wanted: dict[Slot, AdamCoefficients] = {}
        for slot, group, grad_scale in jobs:
            self._steps[slot] = self._steps.get(slot, 0) + 1
            wanted[slot] = adam_coefficients(group, self._steps[slot], grad_scale)
        kept = (slot for slot in chunk.slots if slot.piece_numel)
        apart = self._moments[chunk].coded
        for (coefficients, _), run in groupby(kept, lambda s: (wanted.get(s), apart and s)):
            if coefficients is not None:
                slots = list(run)
                part = slice(slots[0].piece.start, slots[-1].piece.stop)
                yield _Run(part, coefficients, slots[0], self._steps[slots[0]])

    def is_empty(self, slot: Slot) -> bool:
        return slot not in self._steps

    def state(self, slot: Slot) -> SlotState:
        """Wait for the slot's update, and return its moments, as fp32, and its step count."""
        if slot not in self._steps:
            return SlotState()
        slot.chunk.shard.wait_for_update()
        pieces = {key: self._moments[slot.chunk].piece(slot, key) for key in MOMENTS}
        step = torch.tensor(self._steps[slot], dtype=torch.float32, device="cpu")
        return SlotState(pieces, {"step": step, **self._other_values.get(slot, {})})

    def load(self, slot: Slot, state: SlotState) -> None:
        """Replace a slot's moments and step count. An empty ``state`` resets them."""
        keys = {*state.pieces, *state.shared}
        if keys and (set(state.pieces) != set(MOMENTS) or "step" not in keys):
            raise InvalidInput(
                f"The state of {slot.name} holds {sorted(keys)}, which is not Adam's for this "
                "shape. Load it into the kind of optimizer, and the model, that saved it."
            )
        if not keys and slot not in self._steps:
            return
        slot.chunk.shard.wait_for_update()
        for key in MOMENTS:
            self._moments[slot.chunk].write(slot, key, state.pieces.get(key))
        self._steps.pop(slot, None)
        self._other_values[slot] = {
            key: placed(value, torch.device("cpu"))
            for key, value in state.shared.items()
            if key != "step"
        }
        if keys:
            self._steps[slot] = int(state.shared["step"])
