"""The Booster's saves. Rank 0 writes, and asks the other ranks for one block at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim.checkpoints import huggingface
from overbrim.checkpoints.collective_errors import DeferredError, failing_together
from overbrim.checkpoints.conversion import meta_tensors
from overbrim.checkpoints.gathering import Gatherer
from overbrim.checkpoints.publishing import publish
from overbrim.checkpoints.restoring import refuse_partly_loaded
from overbrim.checkpoints.rival_files import with_variant
from overbrim.checkpoints.staging import Staging
from overbrim.checkpoints.tensorfile import TensorEntry
from overbrim.chunks.chunk import Slot
from overbrim.compat.booster import lora
from overbrim.compat.booster.layout import GROUPS_FILE, ShardedLayout
from overbrim.compat.booster.tensor_files import (
    flatten_state,
    named_entries,
    write_pickle,
    write_safetensors,
)
from overbrim.compat.distributed.groups import UserGroup
from overbrim.engine import Engine, PreparedOptimizer
from overbrim.errors import CheckpointError, InvalidInput, Unsupported
from overbrim.memory.arrays import shifted
from overbrim.optim.support import params_of
from overbrim.optim.updater import SlotState


class Destination(NamedTuple):
    """Where a save goes: one file, or a folder of shards; as safetensors if ``safe``."""

    path: Path
    sharded: ShardedLayout | None
    safe: bool


@contextmanager
def _staged(
    path: Path, sharded: ShardedLayout | None, *, is_folder: bool = False
) -> Iterator[Path]:
    """Yield a hidden file or folder to write, which replaces ``path`` unless the block fails."""
    is_folder |= sharded is not None
    if not is_folder and path.is_dir():
        raise CheckpointError(
            f"Cannot write {path}: it is a folder. Name a file, or set shard=True."
        )
    try:
        staging = Staging(path if is_folder else path.parent)
    except InvalidInput as error:
        raise CheckpointError(f"Cannot write {path}: {error}") from None
    with closing(staging):
        yield staging.new if is_folder else staging.new / path.name
        patterns = [sharded.shard_pattern()] if sharded else []
        publish(staging, patterns, sharded.prefix if sharded else None)


def _on_rank_0(
    engine: Engine, gatherer: Gatherer, call: str, path: Path, act: Callable[[], None]
) -> None:
    """Every rank returns once rank 0 has run ``act``, or raises its error."""
    deferred = DeferredError(f"write {path}", engine.exchange_objects)
    with engine.at_rest(call):
        with deferred.together():
            refuse_partly_loaded(engine)
        gatherer.on_rank_0(deferred, act)


def _model_state(module: nn.Module, engine: Engine, gatherer: Gatherer) -> dict[str, Any]:
    """Return ``state_dict()``, with an entry for each master. Tied names share theirs."""
    entries: dict[int, TensorEntry] = {}
    state: dict[str, Any] = dict(module.state_dict(keep_vars=True))
    for key, value in state.items():
        if isinstance(owner := engine.owner_of(value), Slot):
            entry = gatherer.entry(key, owner, owner.chunk.format.master_dtype)
            state[key] = entries.setdefault(id(value), entry)
        elif owner is not None:
            state[key] = entries.setdefault(id(value), TensorEntry.of(key, owner.master()))
    return state


def save_model(module: nn.Module, engine: Engine, target: Destination, base_names: bool) -> None:
    """With ``base_names``, a ``PeftModel`` is saved as its base model, with the adapters beside."""
    gatherer = Gatherer(engine)
    state, described = _model_state(module, engine, gatherer), module
    if base_names and (names := lora.base_names(module, list(state))):
        state = {names[key]: value for key, value in state.items()}
        described = module.get_base_model()  # type: ignore[operator]
    write = functools.partial(write_model, module, state, target, described)
    _on_rank_0(engine, gatherer, "save_model", target.path, write)


def write_model(
    module: nn.Module, state: Mapping[str, Any], target: Destination, described: nn.Module
) -> None:
    """Write from this process. A sharded save holds the configs of ``described``, if it has any."""
    path, sharded, safe = target
    write_file = write_safetensors if safe else write_pickle
    with _staged(path, sharded) as to:
        if sharded is None:
            write_file(to, state)
            return
        if huggingface.is_pretrained(module) and not huggingface.has_adapters(module):
            huggingface.refuse_earlier_adapter(path)
        sharded.write(to, state, write_file)
        if huggingface.is_pretrained(described):
            entries = [value for value in state.values() if isinstance(value, TensorEntry)]
            huggingface.write_configs(described, entries or named_entries(state), to)


def save_optimizer(
    optimizer: PreparedOptimizer, scale_state: Mapping[str, Any], target: Destination
) -> None:
    engine, step = optimizer.engine, optimizer.optimizer_step
    slot_state: Callable[[Slot], SlotState] = functools.lru_cache(maxsize=1)(step.slot_state)

    def read_own(slot: Slot, part: slice, key: str) -> Tensor:
        return slot_state(slot).pieces[key].read(shifted(part, -slot.span.start))

    gatherer = Gatherer(engine, read_own)

    def state_of(param: Tensor) -> dict[str, Any]:
        if (slot := engine.slot_of(param)) is None or not step.has_state_for(slot):
            return step.whole_state(param)
        pieces = slot_state(slot).pieces.items()
        entries = {key: gatherer.entry(key, slot, piece.dtype, key) for key, piece in pieces}
        return {**slot_state(slot).shared, **entries}

    def streamed() -> dict[str, Any]:
        params, numbers = params_of(optimizer), itertools.count()  # torch saves numbers for them.
        groups = [
            g | {"params": [next(numbers) for _ in g["params"]]} for g in optimizer.param_groups
        ]
        states = {i: state for i, param in enumerate(params) if (state := state_of(param))}
        return {"state": states, "param_groups": groups}

    # Only a generic optimizer's own code knows what it must save.
    whole = None if step.generic is None else optimizer.state_dict()

    def write() -> None:
        write_optimizer(optimizer, whole or streamed(), scale_state, target)

    _on_rank_0(engine, gatherer, "save_optimizer", target.path, write)


def write_optimizer(
    optimizer: Optimizer,
    saved: Mapping[str, Any],
    scale_state: Mapping[str, Any],
    target: Destination,
) -> None:
    """Write the optimizer's state dict ``saved`` from this process."""
    path, sharded, safe = target
    write_file = _write_flat if safe else write_pickle
    if not saved.keys() >= {"state", "param_groups"}:
        raise Unsupported(
            f"The state dict of {type(optimizer).__name__} is not laid out as torch's, so "
            "ColossalAI's files cannot hold it. Use overbrim.save."
        )
    with _staged(path, sharded) as to:
        if sharded is None:
            write_file(to, {**saved, **scale_state})
            return
        rest = {key: value for key, value in saved.items() if key != "state"}
        name = with_variant(GROUPS_FILE, sharded.prefix)
        torch.save(rest if len(rest) > 1 else rest["param_groups"], to / name)
        sharded.write(to, saved["state"], write_file, param_groups=name, **scale_state)


def _write_flat(path: Path, saved: Mapping[Any, Any]) -> None:
    tensors, metadata = flatten_state(saved)
    write_safetensors(path, tensors, **metadata)


def save_adapters(module: nn.Module, engine: Engine, path: Path, *, safe: bool) -> None:
    if not huggingface.has_adapters(module):
        raise InvalidInput("This model has no adapters. Call booster.enable_lora before boost.")
    gatherer, call = Gatherer(engine), "save_lora_as_pretrained"
    entries = named_entries(_model_state(module, engine, gatherer))
    state, needed = meta_tensors(entries), huggingface.adapter_entries(module, entries)
    _on_rank_0(
        engine, gatherer, call, path, lambda: state.update({e.key: e.whole() for e in needed})
    )
    with failing_together(engine, call, f"write {path}"):  # Not at rest: peft reads parameters.
        if engine.rank != 0:
            huggingface.write_adapters(module, state, None)
        else:
            with _staged(path, None, is_folder=True) as folder:
                huggingface.write_adapters(module, state, folder, safe_serialization=safe)


def save_scheduler(state: Mapping[str, Any], engine: Engine | None, path: Path) -> None:
    """An engine's barrier names a rank that does not make the call, so prefer it."""
    world = UserGroup(None)
    with failing_together(engine, "save_lr_scheduler", f"write {path}", world.exchange_objects):
        if (world.rank if engine is None else engine.rank) == 0:
            with _staged(path, None) as file:
                torch.save(state, file)
