"""``export``: the weights alone, as safetensors that need no Overbrim to load."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.checkpoints import background, huggingface, merging
from overbrim.checkpoints.arguments import PathLike, as_folder, unwrap
from overbrim.checkpoints.collective_errors import DeferredError
from overbrim.checkpoints.conversion import meta_tensors
from overbrim.checkpoints.gathering import Gatherer
from overbrim.checkpoints.publishing import INDEX, SINGLE, publish
from overbrim.checkpoints.shards import batches_of, write_index
from overbrim.checkpoints.staging import Staging
from overbrim.checkpoints.tensorfile import FORMAT_CODES, TensorEntry, write_safetensors
from overbrim.chunks import merges
from overbrim.chunks.chunk import Slot
from overbrim.engine import engine_behind, engine_of
from overbrim.errors import InvalidInput, Unsupported

SHARD_BYTES = 5 * 10**9
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def export(
    path: PathLike, model: nn.Module, dtype: torch.dtype | None = None, *, merge: bool = False
) -> None:
    """Write the master weights as safetensors that load without Overbrim. Call it on every rank.

    A Transformers or diffusers model gets its configs too, and a PEFT model gives only its
    adapters. Rank 0 writes, a block at a time.

    Args:
        path: A folder. An earlier export there is replaced, weights in another format get
            ``.old`` added to their names, and other files are kept.
        model: A prepared model, or a part of one.
        dtype: float32, bfloat16, float16 or float64, for the floating-point tensors. By default
            each has the dtype that the model shows for it.
        merge: For a PEFT model, write the whole Transformers model as it now computes, with its
            adapters merged in, a tensor at a time. Weights are untied where an adapter changes
            one of them. Quantized weights count with their working values.

    Raises:
        InvalidInput: The model is not prepared, ``path`` is not a folder, ``dtype`` is none of
            those, there is nothing to merge, or the ranks' arguments differ.
        Unsupported: A tensor has a dtype or a layout that safetensors lacks, or a module's extra
            state is no tensor.
        CheckpointError: Rank 0 cannot write, or an earlier background save failed unnoticed.
        RankFailure: Another rank died, or did not make the call.

    Example::

        overbrim.export("out", model, torch.bfloat16)
    """
    export_with(path, model, dtype, {}, merge=merge)


def export_with(
    path: PathLike,
    model: nn.Module,
    dtype: torch.dtype | None,
    extra: Mapping[str, Tensor],
    *,
    merge: bool = False,
) -> None:
    """``export``, with more tensors for a Transformers model's files. They may be lazy."""
    # It may be a part of what was prepared, as merge_and_unload returns.
    engine = engine_behind(model) if isinstance(model, nn.Module) else None
    engine = engine or engine_of(model, "export")
    deferred = DeferredError(f"export to {path}", engine.exchange_objects)
    gatherer, folder, staging = Gatherer(engine), Path(), None
    with ExitStack() as cleanup:
        with deferred.catch():
            folder = as_folder(path, "export")
            if dtype is not None and dtype not in _DTYPES:
                raise InvalidInput(f"dtype is {dtype!r}. Give None or one of {_DTYPES}.")
            operation = _ExportOperation(unwrap(model), gatherer, dtype, merge)
            background.wait_for_saves()
            if engine.rank == 0:
                staging = Staging(folder)
                cleanup.callback(staging.close)
                operation.plan(staging, extra)
        with engine.at_rest("export"):
            deferred.require_same(path=str(folder), dtype=dtype, merge=merge)
            gatherer.on_rank_0(deferred, lambda: operation.write_weights(staging))
        with deferred.catch():
            if operation.adapter_state is not None:  # Not at rest, since PEFT reads parameters.
                new = None if staging is None else staging.new
                huggingface.write_adapters(operation.model, operation.adapter_state, new)
            if staging is not None:
                publish(staging)
    with engine.at_rest("export", []):
        deferred.gather_or_raise()


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write one safetensors file, a lazy tensor at a time. A tied one keeps its first name."""
    first_names = {id(tensor): key for key, tensor in reversed(list(tensors.items()))}
    unique = {key: tensor for key, tensor in tensors.items() if first_names[id(tensor)] == key}
    partial = path.with_name(f".{path.name}.partial")
    write_safetensors(partial, _lazy_entries(unique))
    partial.replace(path)


def _lazy_entries(tensors: Mapping[str, Tensor]) -> list[TensorEntry]:
    @functools.lru_cache(maxsize=1)
    def flat(key: str) -> Tensor:
        tensor = tensors[key]
        return (lazy.compute(tensor) if lazy.is_lazy(tensor) else tensor.detach()).reshape(-1)

    def read(key: str, part: slice) -> Tensor:
        return flat(key)[part]

    return [
        TensorEntry(key, tensor.dtype, tuple(tensor.shape), functools.partial(read, key))
        for key, tensor in tensors.items()
    ]


class _ExportOperation:
    """Made on every rank, since PEFT calls ``state_dict``. Its methods run on rank 0."""

    def __init__(
        self, model: nn.Module, gatherer: Gatherer, dtype: torch.dtype | None, merge: bool
    ) -> None:
        self.model, self._gatherer, self._dtype = model, gatherer, dtype
        state = self._state = model.state_dict(keep_vars=True)
        _refuse_extra_state(model, state, merge)
        self._entries = [self._entry(k, v) for k, v in state.items() if isinstance(v, Tensor)]
        self.adapter_state: dict[str, Tensor] | None = None
        slots = gatherer.engine.all_slots()
        if merge:
            with merges.suspended(slots):  # The entries read a quantized base without its merges.
                self.model = merging.merged(model, {entry.key: entry for entry in self._entries})
            self._state = self.model.state_dict(keep_vars=True)
            self._entries = _lazy_entries(self._state)
        elif huggingface.has_adapters(model):
            self.adapter_state = meta_tensors(self._entries)
            self._entries = huggingface.adapter_entries(model, self._entries)
        else:
            merges.refuse_while_merged(slots, "this export")

    def plan(self, staging: Staging, extra: Mapping[str, Tensor]) -> None:
        if self.adapter_state is None and huggingface.is_diffusion_model(self.model):
            self.model.save_config(staging.new)  # type: ignore[operator]
        if self.adapter_state is not None or not huggingface.is_pretrained(self.model):
            return
        huggingface.refuse_earlier_adapter(staging.target)
        entries = huggingface.as_on_disk(self.model, self._entries, self._state)
        huggingface.write_configs(self.model, entries, staging.new)
        written = {entry.key for entry in entries} | self._state.keys()
        more = {key: tensor for key, tensor in extra.items() if key not in written}
        self._entries = entries + _lazy_entries(more)

    def _entry(self, key: str, tensor: Tensor) -> TensorEntry:
        owner = self._gatherer.engine.owner_of(tensor)
        dtype = tensor.dtype if owner is None else owner.dtype
        if self._dtype is not None and dtype.is_floating_point:
            dtype = torch.float32 if huggingface.needs_fp32(self.model, key) else self._dtype
        layout = torch.strided if isinstance(owner, Slot) else tensor.layout
        if layout != torch.strided or dtype not in FORMAT_CODES:
            raise Unsupported(
                f"safetensors cannot hold {key}, which has dtype {dtype} and layout {layout}. "
                "Use overbrim.save, or torch.save(model.state_dict(), ...)."
            )
        if not isinstance(owner, Slot):
            return TensorEntry.of(key, tensor if owner is None else owner.master(), dtype)
        return self._gatherer.entry(key, owner, dtype)

    def write_weights(self, staging: Staging | None) -> None:
        assert staging is not None
        if self.adapter_state is not None:
            self.adapter_state |= {entry.key: entry.whole() for entry in self._entries}
            return
        stem = huggingface.DIFFUSERS_STEM if huggingface.is_diffusion_model(self.model) else "model"
        _write_shards(staging.new, self._entries, stem)


def _refuse_extra_state(model: Any, state: Mapping[str, Any], merge: bool) -> None:
    """Without its extra state, a module that loads the export would compute something else."""
    keys = [key for key, value in state.items() if not isinstance(value, Tensor | None)]
    if huggingface.has_adapters(model) and not merge:  # The base model is not exported.
        keys = [key for key in keys if not model.peft_config.keys().isdisjoint(key.split("."))]
    if keys:
        raise Unsupported(
            f"safetensors cannot hold {', '.join(keys)}, as it holds tensors only. Return a tensor "
            "from get_extra_state, or use overbrim.save. If the model needs no such state, remove "
            "the key in a hook from model.register_state_dict_post_hook."
        )


def _write_shards(folder: Path, entries: Sequence[TensorEntry], stem: str) -> None:
    """Write one file, or numbered files and their index, under the names that Transformers uses."""
    shards = batches_of(entries, lambda entry: entry.nbytes, SHARD_BYTES)
    if len(shards) <= 1:
        write_safetensors(folder / SINGLE.format(stem), entries)
        return
    file_of: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(folder / name, shard)
        file_of |= {entry.key: name for entry in shard}
    metadata = {"total_size": sum(entry.nbytes for entry in entries)}
    write_index(folder / INDEX.format(stem), dict(sorted(file_of.items())), metadata)
