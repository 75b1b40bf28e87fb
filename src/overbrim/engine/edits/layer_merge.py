"""One peft layer's merge into a quantized weight. See Note [merging without a write]."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.chunks.chunk import Slot
from overbrim.engine.engine import Engine
from overbrim.errors import Unsupported
from overbrim.platform.torch_private import internals

_NO_DROPOUT = nn.Identity()


class LayerMerge:
    """Names the merged adapters, and copies none of their values. So they must not change."""

    def __init__(self, engine: Engine, slot: Slot, layer: Any, names: list[str]) -> None:
        self._engine, self._slot, self.names = engine, slot, names
        self.layer = weakref.ref(layer)
        self._params = adapter_params(layer, names)
        self._state = self._adapter_state(layer)

    def _adapter_state(self, layer: Any) -> list[Any]:
        with internals.no_subclasses():
            return [*map(internals.version, self._params), *map(layer.scaling.get, self.names)]

    def checked_layer(self) -> Any:
        """Return the layer. Raise if it is gone, or if an adapter has changed since the merge."""
        if (layer := self.layer()) is None:
            raise layer_missing(self._slot)
        if self._adapter_state(layer) != self._state:
            raise adapter_changed(self._slot)
        return layer

    def check_listed(self) -> None:
        """Also raise if the user has changed ``merged_adapters``, as ReLoRA does to keep a sum."""
        if self.checked_layer().merged_adapters != self.names:
            raise adapter_changed(self._slot)

    def read(self, dtype: torch.dtype, *, safe_merge: bool = False) -> Tensor:
        """Return a new device tensor with the base plus the adapters, also after an unmerge.

        peft's own merge computes it, in a shallow copy of the layer around a dequantized weight.
        """
        where, base, twin = self._engine.where, nn.Module(), copy.copy(self.checked_layer())
        vars(twin).update(base_layer=base, merged_adapters=[], _caches={})
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(where.type, enabled=False),
        ):
            weight = nn.Parameter(self._engine.master_access.read(self._slot, where), False)
            base.register_parameter(getattr(twin, "parameter_name", "weight"), weight)
            twin.merge(safe_merge=safe_merge, adapter_names=list(self.names))
            return weight.detach().to(dtype)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside, the layer looks unmerged, with these adapters active and without dropout."""
        self.check_listed()
        fields = vars(self.layer())
        before = {name: fields[name] for name in ("merged_adapters", "_active_adapter")}
        try:
            no_dropout = dict.fromkeys(self.names, _NO_DROPOUT)  # It shadows the child module.
            fields.update(merged_adapters=[], _active_adapter=self.names, lora_dropout=no_dropout)
            yield
        finally:
            fields.update(before)
            fields.pop("lora_dropout", None)


def adapter_params(layer: Any, names: Sequence[str]) -> list[Tensor]:
    """Return the parameters that these adapters have in one layer."""
    tables = (getattr(layer, table) for table in layer.adapter_layer_names)
    found = [table[name] for table in tables for name in names if name in table]
    return [p for x in found for p in (x.parameters() if isinstance(x, nn.Module) else [x])]


def is_reproducible(layer: Any, names: Sequence[str]) -> bool:
    """Does peft's merge change only the weight, and equal a forward with these adapters?"""
    from peft.tuners import lora

    if type(layer) not in (lora.Linear, lora.Embedding, lora.ParamWrapper):
        return False
    variants = [type(layer.lora_variant[n]).__name__ for n in names if n in layer.lora_variant]
    is_lone_dora = variants == ["DoraLinearVariant"] and len(names) == 1
    return (is_lone_dora or not variants) and not any(map(layer.lora_bias.get, names))


def layer_missing(slot: Slot) -> Unsupported:
    return Unsupported(
        f"{slot.name} is quantized, so a merge into it lasts only inside the adapter's layer, "
        "which was removed or bypassed. Keep that layer in the model and call it. For a model "
        "without adapters, use overbrim.export with merge=True."
    )


def adapter_changed(slot: Slot) -> Unsupported:
    return Unsupported(
        f"An adapter has changed since it was merged into {slot.name}, which is quantized and "
        "cannot keep the earlier sum. Call unmerge_adapter(), which gives the base with the "
        "changed adapter. Read a merged state_dict() before the adapter changes."
    )
