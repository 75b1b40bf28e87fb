"""Known element-wise optimizers: their own ``step`` runs on one piece of a master at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from overbrim.chunks.chunk import Slot
from overbrim.memory import arrays
from overbrim.memory.arrays import shifted
from overbrim.optim.local_param import LocalParam
from overbrim.optim.support import bare_step
from overbrim.optim.updater import STATE_BLOCK_NUMEL, Piece, SlotState, UpdateJob, Updater, placed
from overbrim.placement import Tier

# Settings that are turned off. They only choose a kernel, mostly one for a single device type.
_ONE_TENSOR_KERNEL = {"foreach": False, "fused": False, "capturable": False}
# State on disk is stepped in small blocks, since no ledger counts the rule's temporaries.
_DISK_BLOCK_NUMEL = 1 << 20


class StockRule:
    """An optimizer class's update, as a function of one tensor, its gradient and its state."""

    def __init__(self, optimizer: Optimizer) -> None:
        """Copy what the class's ``step`` reads of an optimizer: defaults and plain attributes."""
        self._kind = type(optimizer)
        self._defaults = dict(optimizer.defaults)
        plain = (bool, int, float, FunctionType)
        self._flags = {key: on for key, on in vars(optimizer).items() if isinstance(on, plain)}
        self._flags.pop("step", None)  # A scheduler's wrapper.
        self._step = bare_step(self._kind)

    def __call__(
        self, value: Tensor, grad: Tensor, group: Mapping[str, Any], state: dict[str, Any]
    ) -> None:
        """Step ``value`` and ``state`` in place, with a temporary optimizer for them alone."""
        value = value.detach()
        value.grad = grad
        settings = {key: _number(setting) for key, setting in group.items()}
        settings |= {key: off for key, off in _ONE_TENSOR_KERNEL.items() if key in settings}
        settings["params"] = [value]
        if issubclass(self._kind, torch.optim.Adagrad) and not state:
            start = self._defaults["initial_accumulator_value"]
            state.update(torch.optim.Adagrad([value], initial_accumulator_value=start).state[value])
        lone = object.__new__(self._kind)
        vars(lone).update(self._flags)
        lone.defaults, lone.param_groups = self._defaults, [settings]
        lone.state = defaultdict(dict, {value: state})
        with torch.autocast(value.device.type, enabled=False):
            self._step(lone)

    def state_count(self, group: Mapping[str, Any]) -> int:
        """Return how many state tensors of a parameter's shape the rule keeps, by a trial step."""
        probe, state = torch.ones(2, 3, device="cpu"), dict[str, Any]()
        self(probe, probe.clone(), group, state)
        return sum(isinstance(v, Tensor) and v.shape == probe.shape for v in state.values())


def _number(setting: Any) -> Any:
    """Return a setting with tensors, such as a tensor ``lr``, turned into Python numbers."""
    if isinstance(setting, tuple):
        return tuple(map(_number, setting))
    return setting.item() if isinstance(setting, Tensor) else setting


class StockUpdater(Updater):
    """Runs an element-wise rule on each rank's piece of a parameter, in the shard's own tier.

    Element-wise state lives in the shard. Counters are in ``_shared``, equal on all ranks.
    """

    def __init__(self, rule: StockRule) -> None:
        self._rule = rule
        self._shared: dict[Slot, dict[str, Any]] = {}
        self._piece_keys: dict[Slot, list[str]] = {}

    def check(self, jobs: Sequence[UpdateJob]) -> None:
        """Try each group's settings on a tiny tensor, so that bad ones raise before any change."""
        for group in {id(job.group): job.group for job in jobs}.values():
            self._rule.state_count(group)

    def step(self, jobs: Sequence[UpdateJob]) -> None:
        for job in jobs:
            self._step_piece(job)

    def step_local(
        self, local: LocalParam, group: Mapping[str, Any], state: dict[str, Any]
    ) -> None:
        master, grad = local.master(), local.param.grad
        assert grad is not None
        self._rule(master, grad.to(master.dtype), group, state)
        local.write_master(master)

    def _step_piece(self, job: UpdateJob) -> None:
        """Step this rank's piece of one parameter, in blocks if on disk, and store its state."""
        slot, shard = job.slot, job.slot.chunk.shard
        stored, keys = shard.optimizer_state, self._piece_keys.get(slot, [])
        on_disk, parts = shard.tier is Tier.DISK, [slice(0, slot.piece_numel)]
        if on_disk and slot.piece_numel:
            parts = arrays.blocks(parts[0], _DISK_BLOCK_NUMEL)
        for part in parts:
            # Each block starts from the same counters.
            flat = _copied(self._shared.get(slot, {}))
            flat |= {key: arrays.read(stored[slot, key], part) for key in keys}
            master, grad = _operands(job, shifted(part, slot.piece.start))
            self._rule(master, grad, job.group, flat)
            shard.write_master(shifted(part, slot.piece.start), master)
            made = [key for key, value in flat.items() if isinstance(value, Tensor) and value.dim()]
            for key in made:
                if on_disk:
                    array = shard.state_array((slot, key), slot.piece_numel, flat[key].dtype)
                    arrays.write(array, part, flat[key])
                else:
                    stored[slot, key] = flat[key]
        self._record_state(
            slot, made, {key: value for key, value in flat.items() if key not in made}
        )

    def is_empty(self, slot: Slot) -> bool:
        return not (self._piece_keys.get(slot) or self._shared.get(slot))

    def state(self, slot: Slot) -> SlotState:
        stored = slot.chunk.shard.optimizer_state
        pieces = {key: Piece.of(stored[slot, key]) for key in self._piece_keys.get(slot, [])}
        return SlotState(pieces, self._shared.get(slot, {}))

    def load(self, slot: Slot, state: SlotState) -> None:
        """Copy ``state`` into the slot's shard, in the master's dtype and block by block."""
        shard, dtype = slot.chunk.shard, slot.chunk.format.master_dtype
        shared = {key: placed(value, shard.where) for key, value in state.shared.items()}
        self._record_state(slot, list(state.pieces), shared)
        for key, piece in state.pieces.items():
            array = shard.state_array((slot, key), slot.piece_numel, dtype)
            for part in arrays.blocks(slice(0, slot.piece_numel), STATE_BLOCK_NUMEL):
                arrays.write(array, part, piece.read(part).detach())

    def _record_state(self, slot: Slot, keys: list[str], shared: dict[str, Any]) -> None:
        """Record a slot's element-wise ``keys`` and other state, and free arrays of old keys."""
        for key in set(self._piece_keys.get(slot, [])) - set(keys):
            slot.chunk.shard.optimizer_state.pop((slot, key), None)
        self._piece_keys[slot], self._shared[slot] = keys, shared


def _operands(job: UpdateJob, part: slice) -> tuple[Tensor, Tensor]:
    """Return the master and the true gradient for a range of the shard."""
    shard = job.slot.chunk.shard
    master = shard.read_master(part)
    return master, arrays.read(shard.grad, part).to(master.dtype) * job.grad_scale


def _copied(shared: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a slot's counters and other shared state."""
    return {k: placed(v, v.device) if isinstance(v, Tensor) else v for k, v in shared.items()}
