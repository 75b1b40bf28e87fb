"""The fused path: Adam and AdamW in one pass over the state, wherever it lives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from overbrim.chunks.chunk import Chunk, Slot
from overbrim.errors import InvalidInput, Unsupported
from overbrim.kernels import kernels_for
from overbrim.kernels.coefficients import AdamCoefficients, adam_coefficients
from overbrim.memory.arrays import shifted
from overbrim.memory.thread_pool import ThreadPool
from overbrim.optim.host_update import AdamRun, HostUpdate
from overbrim.optim.moments import MOMENTS, Moments
from overbrim.optim.update_schedule import UpdateSchedule
from overbrim.optim.updater import SlotState, UpdateJob, Updater, placed
from overbrim.placement import Tier


class FusedAdamUpdater(Updater):
    """Steps Adam's chunks with our own kernels: on the device, on host threads or from disk.

    The thread that calls ``step()`` counts the steps. A shard's ``updates`` guard its arrays.
    """

    required_keys = ("step", *MOMENTS)

    def __init__(
        self,
        chunks: Sequence[Chunk],
        threads: ThreadPool,
        schedule: UpdateSchedule,
        moments: str,
    ) -> None:
        self._threads, self._schedule = threads, schedule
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
        by_tier: dict[Tier, dict[Chunk, list[UpdateJob]]] = {tier: {} for tier in Tier}
        for job in jobs:
            by_tier[job.slot.chunk.shard.tier].setdefault(job.slot.chunk, []).append(job)
        # The slowest tier is the critical path, so its work starts first.
        for chunk, arrays, runs in self._work(by_tier[Tier.DISK]):
            self._step_on_disk(chunk, arrays, runs)
        numel = sum(job.slot.piece_numel for own in by_tier[Tier.HOST].values() for job in own)
        self._schedule.start(self._threads, self._work(by_tier[Tier.HOST]), numel)
        for chunk, arrays, runs in self._work(by_tier[Tier.DEVICE]):
            if arrays[0].is_cuda:
                for run in runs:
                    kernels_for(arrays[0]).adam(*run.of(arrays), run.coefficients, run.blocks)
            else:
                chunk.shard.updates.append(HostUpdate(arrays, runs).start_early(self._threads))
        for chunk in by_tier[Tier.DEVICE]:
            chunk.shard.wait_for_update()

    def _work(
        self, jobs: Mapping[Chunk, list[UpdateJob]]
    ) -> Iterator[tuple[Chunk, list[Any], list[AdamRun]]]:
        """Yield each chunk that this rank has a part of to step, with its arrays and its runs.

        It is lazy, so that the threads start while the rest is prepared.
        """
        for chunk, own in jobs.items():
            shard = chunk.shard
            shard.wait_for_update(keep_prefetched=True)
            arrays = [shard.weights, shard.remainder, shard.grad, *self._moments[chunk].stored()]
            if runs := list(self._runs(chunk, own)):
                yield chunk, arrays, runs

    def _step_on_disk(self, chunk: Chunk, stored: list[Any], runs: list[AdamRun]) -> None:
        """Queue a shard's update on the disk's threads, to read, step and write it in windows."""
        shard, adam = chunk.shard, kernels_for(chunk.shard.scales).adam

        def kernel(window: slice, held: list[Tensor | None]) -> None:
            for whole, coefficients, blocks in runs:
                part = slice(max(whole.start, window.start), min(whole.stop, window.stop))
                if part.start < part.stop:
                    within = shifted(part, -window.start)
                    tensors = [None if tensor is None else tensor[within] for tensor in held]
                    own = blocks and blocks.within(shifted(part, blocks.lead - whole.start))[1]
                    adam(*tensors, coefficients, own)

        parts = [run.part for run in runs]
        shard.updates.append(shard.tiers.disk.update(stored, shard.grad, parts, kernel))

    def _runs(self, chunk: Chunk, jobs: list[UpdateJob]) -> Iterator[AdamRun]:
        """Advance the jobs' step counts, and yield this rank's ranges with equal coefficients.

        Neighbouring parameters are merged, except with 8-bit moments, where each has its own
        scales.
        """
        wanted: dict[Slot, AdamCoefficients] = {}
        for slot, group, grad_scale in jobs:
            self._steps[slot] = self._steps.get(slot, 0) + 1
            wanted[slot] = adam_coefficients(group, self._steps[slot], grad_scale)
        kept, moments = (slot for slot in chunk.slots if slot.piece_numel), self._moments[chunk]
        for (coefficients, _), run in groupby(kept, lambda s: (wanted.get(s), moments.coded and s)):
            if coefficients is not None:
                slots = list(run)
                part = slice(slots[0].piece.start, slots[-1].piece.stop)
                blocks = moments.blocks(slots[0], part, self._steps[slots[0]])
                yield AdamRun(part, coefficients, blocks)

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
