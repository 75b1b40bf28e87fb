"""Move a model's tensors into their chunks and tiers, one tensor at a time."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.chunks.chunk import Chunk, Presence, Slot
from overbrim.chunks.shard import Shard
from overbrim.distributed.group import CollectiveError, Group
from overbrim.distributed.mesh import Mesh
from overbrim.engine.preparation.initial_plan import InitialPlan
from overbrim.engine.preparation.inspection import ParamInfo, memory_of
from overbrim.engine.preparation.quantizing import store_quantized
from overbrim.engine.weights import registry, working_weights
from overbrim.engine.weights.fetch_on_use import FetchOnUse
from overbrim.engine.weights.managed import Managed, set_class
from overbrim.engine.weights.overlap import storage_extent
from overbrim.errors import OverbrimError
from overbrim.memory.arrays import blocks, in_memory
from overbrim.memory.tiers import Tiers
from overbrim.optim.local_param import LocalParam
from overbrim.placement import Tier, held_once
from overbrim.platform.torch_private import absence, internals


def _replace(param: Tensor, data: Tensor) -> None:
    """Point the user's parameter object at ``data``, whether it is lazy, managed or plain."""
    if lazy.is_lazy(param):
        lazy.become(param, data)
    else:
        if issubclass(type(param), Managed):  # It was made from another prepared model's weight.
            param.become(nn.Parameter)  # type: ignore[attr-defined]
        param.grad = None
        absence.set_data(param, data)


@contextmanager
def reporting_loss(infos: Sequence[ParamInfo]) -> Iterator[None]:
    """If the block fails after weights were released, make those unusable, and say so.

    ``prepare`` frees each weight as it stores it, so a failure cannot be rolled back.
    """
    before = [
        None if lazy.is_lazy(info.param) else weakref.ref(info.param.untyped_storage())
        for info in infos
    ]
    try:
        yield
    except BaseException as error:
        with internals.no_subclasses():
            lost = [
                info.param
                for info, storage in zip(infos, before, strict=True)
                if not (info.local or lazy.is_lazy(info.param))
                and (storage is None or info.param.untyped_storage() is not storage())
            ]
        if not lost:
            raise
        for param in lost:
            registry.by_param.pop(id(param), None)
            set_class(param, FetchOnUse)  # With no engine behind it, any use raises.
        message = (
            f"prepare failed part of the way, and the values of {len(lost)} parameters are lost. "
            "Build or load the model again."
        )
        if isinstance(error, CollectiveError) or not isinstance(error, Exception):
            error.add_note(message)
            raise
        kind = type(error) if isinstance(error, OverbrimError) else OverbrimError
        raise kind(f"{message} The cause: {str(error) or repr(error)}") from error


def build_chunks(initial: InitialPlan, tiers: Tiers, mesh: Mesh) -> list[Chunk]:
    """Allocate the plan's chunks, and move rank 0's weights into their shards. Collective.

    Each parameter's own memory is freed as soon as it is stored. A parameter that is tied, or has
    another dtype than its chunk, is split. Resident chunks get a buffer, which the engine fills.
    """
    chunks: dict[int, Chunk] = {}
    placements = initial.plan.placements
    # Build off-device chunks first: if the model is on the GPU, that frees room for the rest.
    for index in sorted(range(len(placements)), key=lambda i: placements[i].tier is Tier.DEVICE):
        each, placement = initial.packs[index], placements[index]
        infos = [initial.infos[item] for item in each.items]
        format = infos[0].format
        trainable, dtype = format.trainable, format.compute_dtype
        once = held_once(placement, trainable, mesh.size)
        group = Group() if once else mesh.shards
        chunk = chunks[index] = Chunk(index, each.numel, format, group, resident=placement.resident)
        chunk.slots += [
            Slot(m.name, m.param, chunk, offset)
            for m, offset in zip(infos, each.offsets, strict=True)
        ]
        chunk.shard = Shard(format, chunk.shard_numel, chunk.slots, tiers, placement)
        spare_tier = Tier.DISK if initial.plan.frozen_remainders_on_disk else Tier.HOST
        for info, slot in zip(infos, chunk.slots, strict=True):
            if chunk.quantized:
                store_quantized(slot, mesh, tiers.device.where)
            else:
                _store(slot, mesh, tiers.device.where, spare_tier if info.inexact else None)
            _replace(slot.param, slot.placeholder(info.given_dtype))
            slot.param.requires_grad_(trainable)
            if info.tied or info.given_dtype != dtype:
                working_weights.split(slot)
        if chunk.resident:
            whole = in_memory(chunk.shard.weights) if once else tiers.borrow(chunk.numel, dtype)
            chunk.attach(whole)
            chunk.move_to(Presence.STALE)
            if once:
                chunk.move_to(Presence.PRESENT)
                chunk.bind()
    return [chunks[index] for index in sorted(chunks)]


def _store(slot: Slot, mesh: Mesh, where: torch.device, spare_tier: Tier | None) -> None:
    """Broadcast rank 0's values of a parameter in blocks, and store this rank's piece.

    ``spare_tier`` is where a frozen weight keeps the bits that its working dtype would round off.
    """
    flat = lazy.compute(slot.param).reshape(-1) if mesh.rank == 0 else None
    for block in blocks(slice(0, slot.numel)):
        if flat is None:
            values = torch.empty(block.stop - block.start, dtype=slot.dtype, device=where)
        else:
            values = flat[block].to(where).contiguous()
        mesh.world.broadcast(values)
        start, stop = max(block.start, slot.span.start), min(block.stop, slot.span.stop)
        if start < stop:
            mine = values[start - block.start : stop - block.start]
            slot.chunk.shard.write_master(slot.in_shard(slice(start, stop)), mine, spare_tier)


def shared_memory(infos: Sequence[ParamInfo], where: torch.device) -> dict[int, Tensor]:
    """Return, by the id of each tied parameter, a new tensor that overlaps as the parameters do."""
    by_storage = defaultdict[object, list[Tensor]](list)
    for info in (info for info in infos if info.tied):
        by_storage[memory_of(info.param)].append(info.param)
    views = {}
    for params in by_storage.values():
        first = min(int(param.storage_offset()) for param in params)
        numel = max(map(storage_extent, params)) - first
        flat = torch.zeros(numel, dtype=params[0].dtype, device=where)
        for param in params:
            offset = param.storage_offset() - first
            views[id(param)] = flat.as_strided(param.shape, param.stride(), offset).data
    return views


def build_locals(infos: Sequence[ParamInfo], where: torch.device) -> list[LocalParam]:
    """Move the parameters that stay outside the chunks to the device, and give them masters."""
    locals_ = []
    for info in (info for info in infos if info.local):
        local = LocalParam(info.name, info.param)
        value = lazy.compute(info.param)
        _replace(info.param, value.to(where, info.dtype))
        local.write_master(value)
        locals_.append(local)
    return locals_


def place_buffers(model: nn.Module, mesh: Mesh, where: torch.device) -> None:
    """Move the model's buffers to the device, and give all ranks rank 0's values. Collective."""
    lazy.materialize_rest(model)
    for buffer in model.buffers():
        if buffer.device != where:
            buffer.data = buffer.to(where)
        if mesh.size > 1 and buffer.layout == torch.strided:
            shared = buffer.detach().clone(memory_format=torch.contiguous_format)
            mesh.world.broadcast(shared)
            if not torch.equal(shared, buffer):  # Rebind it: an expanded buffer cannot be written.
                buffer.data = shared
