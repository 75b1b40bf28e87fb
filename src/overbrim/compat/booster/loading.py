"""The Booster's loads. Each rank checks names and shapes, and then reads only its own pieces."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from overbrim.checkpoints import huggingface
from overbrim.checkpoints.collective_errors import DeferredError
from overbrim.checkpoints.conversion import trace_conversion
from overbrim.checkpoints.gathering import read_master
from overbrim.checkpoints.restoring import changing_state, load_some
from overbrim.checkpoints.tensorfile import meta_like
from overbrim.chunks.chunk import Slot
from overbrim.chunks.quantized import edit_refused
from overbrim.compat.adam import merged_group, with_tensor_step
from overbrim.compat.booster import lora
from overbrim.compat.booster.layout import Reader
from overbrim.compat.booster.tensor_files import copied, small_blocks
from overbrim.compat.wrappers import OptimizerWrapper
from overbrim.engine import Engine, PreparedOptimizer, give_state_to, replace_quantized
from overbrim.errors import CheckpointError
from overbrim.optim.support import params_of


@contextmanager
def _checking(engine: Engine, call: str, path: Path) -> Iterator[None]:
    """Run the block once all ranks are here. One rank's refusal is raised on all."""
    deferred = DeferredError(f"load {path}", engine.exchange_objects)
    with engine.at_rest(call, []):
        deferred.require_same(checkpoint=str(path))
        with deferred.together():
            yield


def _listed(names: Collection[str]) -> str:
    first = ", ".join(sorted(names)[:5])
    return first if len(names) <= 5 else f"{first} and {len(names) - 5} more"


def _names_on_disk(module: nn.Module, state: Mapping[str, Any]) -> dict[str, str]:
    """Return the model's name for each name that ``save_pretrained`` would only have changed."""
    if not huggingface.is_pretrained(module):
        return {}
    from transformers.core_model_loading import revert_weight_conversion

    revert = functools.partial(revert_weight_conversion, module)
    traced = trace_conversion(
        revert, {k: meta_like(v) for k, v in state.items() if isinstance(v, Tensor)}
    )
    return {key: found.sources[0] for key, found in traced.items() if found.unchanged}


def _match_model(
    module: nn.Module, state: Mapping[str, Any], path: Path, strict: bool
) -> tuple[Reader, dict[str, str]]:
    """Return the reader, and the model's name for each saved name. Unknown ones keep theirs."""
    reader, base_names = Reader(path, optimizer=False), lora.base_names(module, list(state))
    known = {name: key for key, name in base_names.items()} | {key: key for key in state}
    if not reader.outline.keys() <= known.keys():
        known = _names_on_disk(module, state) | known
    names = {saved: known.get(saved, saved) for saved in reader.outline}
    for saved, name in names.items():
        ours, theirs = state.get(name), reader.outline[saved]
        if not isinstance(ours, nn.Parameter) or nn.parameter.is_lazy(ours):
            continue
        if ours.shape != getattr(theirs, "shape", None):
            raise CheckpointError(
                f"There is a size mismatch for {name}: {list(getattr(theirs, 'shape', ()))} in "
                f"{path}, and {list(ours.shape)} in the model. Build the model as it was saved."
            )
    # Transformers' files keep one name of a tied weight.
    found = {id(state[name]) for name in names.values() if isinstance(state.get(name), Tensor)}
    missing = {k for k in state.keys() - set(names.values()) if id(state[k]) not in found}
    if missing == {key for key in base_names if ".lora_" in key}:
        missing = set()  # The base model alone, which leaves the adapters as they are.
    faults = {"Missing": missing, "Unexpected": set(names.values()) - state.keys()}
    if strict and any(faults.values()):
        said = " ".join(f"{kind} key(s): {_listed(keys)}." for kind, keys in faults.items() if keys)
        raise CheckpointError(
            f"{path} was saved from another model. {said} To load the rest, pass strict=False."
        )
    return reader, names


def _load_through_torch(
    module: nn.Module, state: Any, reader: Reader, names: Mapping[str, str]
) -> None:
    for batch in reader.batches(names):
        # A module may keep its extra state as it gets it, and so the file's mapping.
        kept = {k: v for k, v in batch.items() if not isinstance(state.get(names[k]), nn.Parameter)}
        load_some(module, state, {names[k]: v for k, v in (batch | copied(kept)).items()})


def _differs(slot: Slot, whole: Tensor) -> bool:
    flat, parts = whole.reshape(-1), small_blocks(slot.span)
    stored = (read_master(slot, part) for part in parts)
    return any(
        not torch.equal(ours, flat[p].to(ours)) for ours, p in zip(stored, parts, strict=True)
    )


def _unchanged_quantized(engine: Engine, reader: Reader, slots: Mapping[str, Slot]) -> set[str]:
    """Return those that were saved as they are, and so must not be rounded again. Collective."""
    quantized = {saved: slot for saved, slot in slots.items() if slot.chunk.quantized}
    deferred, changed = DeferredError(f"load {reader.path}", engine.exchange_objects), set[str]()
    with engine.at_rest("load_model", []):
        with deferred.catch():
            for batch in reader.batches(quantized):
                changed.update(saved for saved in batch if _differs(slots[saved], batch[saved]))
            for slot in (slots[saved] for saved in changed):
                if (codec := slot.chunk.format.codec) and not codec.can_quantize:
                    raise edit_refused(slot.name)
        return set(quantized).difference(*deferred.gather_or_raise(changed))


def _write_master(slot: Slot, whole: Tensor, where: torch.device) -> None:
    if slot.chunk.quantized:
        replace_quantized(slot, whole.detach(), where)
        return
    flat, shard = whole.detach().reshape(-1), slot.chunk.shard
    for part in small_blocks(slot.span):
        shard.write_master(slot.in_shard(part), flat[part])


def load_model(module: nn.Module, engine: Engine | None, path: Path, strict: bool) -> None:
    """Without an engine, the model is an ordinary one."""
    state = module.state_dict(keep_vars=True)
    if engine is None:
        _load_through_torch(module, state, *_match_model(module, state, path, strict))
        return
    with _checking(engine, "load_model", path):
        reader, names = _match_model(module, state, path, strict)
    owners = {saved: engine.slot_of(state[name]) for saved, name in names.items() if name in state}
    slots = {saved: slot for saved, slot in owners.items() if slot is not None}
    others = {saved: name for saved, name in names.items() if saved not in slots}
    for saved in _unchanged_quantized(engine, reader, slots):
        del slots[saved]
    with changing_state(engine, path) as deferred:
        with deferred.catch():  # Buffers and extra state go through the modules' own code.
            _load_through_torch(module, state, reader, others)
        with engine.at_rest("load_model"):
            deferred.gather_or_raise()
            with deferred.catch():
                for batch in reader.batches(slots):
                    for saved in batch:
                        _write_master(slots[saved], batch[saved], engine.where)
            engine.weights_changed(list(slots.values()))
            deferred.gather_or_raise()


def _saved_params(group: Mapping[str, Any], saved: Mapping[str, Any]) -> Sequence[Tensor]:
    """ColossalAI's ZeRO leaves frozen parameters out of its groups."""
    if len(saved["params"]) == len(group["params"]):
        return group["params"]
    return [param for param in group["params"] if param.requires_grad]


def _for_torch(optimizer: Optimizer, state: Mapping[str, Any]) -> Mapping[str, Any]:
    return with_tensor_step(state) if isinstance(optimizer, Adam) else state


def _match_optimizer(
    optimizer: PreparedOptimizer, path: Path
) -> tuple[Reader, dict[Any, Tensor], list[dict[str, Any]]]:
    """Return the reader, the parameter of each saved number, and the groups as they will be."""
    reader, groups = Reader(path, optimizer=True), optimizer.param_groups
    saved = reader.settings["param_groups"]
    held = list(map(_saved_params, groups, saved))
    sizes = [len(group["params"]) for group in saved]
    if len(saved) != len(groups) or sizes != list(map(len, held)):
        raise CheckpointError(
            f"{path} has parameter groups of sizes {sizes}, and this optimizer has "
            f"{[len(group['params']) for group in groups]}. Build them as they were saved."
        )
    numbers = [k for k, v in optimizer.defaults.items() if type(v) in (int, float, tuple)]
    for name in (name for name in numbers if any(name not in group for group in saved)):
        raise CheckpointError(
            f"{path} has no {name}, so it is not the state of a {type(optimizer).__name__}. Load "
            "it into the kind of optimizer that saved it."
        )
    params = {
        number: param
        for group, own in zip(saved, held, strict=True)
        for number, param in zip(group["params"], own, strict=True)
    }
    step = optimizer.optimizer_step
    for number, state in reader.outline.items():
        if number not in params:
            raise CheckpointError(
                f"{path} has state for {number!r}, which is in none of its groups."
            )
        step.check_state(params[number], _for_torch(optimizer, state))
    merged = [
        merged_group(group, theirs) | {k: group[k] for k in ("params", "param_names") if k in group}
        for group, theirs in zip(groups, saved, strict=True)
    ]
    return reader, params, merged


def load_optimizer(optimizer: PreparedOptimizer, path: Path) -> dict[str, Any]:
    """Return the saved settings, which may hold a loss scale."""
    engine, step = optimizer.engine, optimizer.optimizer_step
    if step.generic is not None:
        with _checking(engine, "load_optimizer", path):
            saved = _read_whole(path)
        stateful = [p for i, p in enumerate(params_of(optimizer)) if saved["state"].get(i)]
        give_state_to(optimizer, stateful)
        OptimizerWrapper(optimizer).load_state_dict(saved)
        return saved
    with _checking(engine, "load_optimizer", path):
        reader, params, groups = _match_optimizer(optimizer, path)
    give_state_to(optimizer, [params[number] for number, state in reader.outline.items() if state])
    with (
        changing_state(engine, path) as deferred,
        engine.at_rest("load_optimizer", []),
        deferred.together(),
    ):
        with_state = {id(params[number]) for number in reader.outline}
        for param in (p for p in params_of(optimizer) if id(p) not in with_state):
            step.load_whole_state(param, {})
        for batch in reader.batches(params):
            for number in batch:
                step.load_whole_state(params[number], _for_torch(optimizer, batch[number]))
        for group, merged in zip(optimizer.param_groups, groups, strict=True):
            group.update(merged)
    return reader.settings


def _read_whole(path: Path) -> dict[str, Any]:
    reader, states = Reader(path, optimizer=True), dict[Any, Any]()
    for batch in reader.batches(reader.outline):
        states |= copied(batch)
    return reader.settings | {"state": states}


def load_plain_optimizer(optimizer: Optimizer, path: Path) -> None:
    """Before ``boost``, an optimizer holds its whole state."""
    OptimizerWrapper(optimizer).load_state_dict(_read_whole(path))
