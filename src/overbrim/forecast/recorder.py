"""Runs operators on meta tensors, and notes their time and the life of their memory."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from overbrim.errors import Unsupported
from overbrim.forecast.costs import operator_seconds
from overbrim.forecast.values import Values
from overbrim.planner.rates import Rates
from overbrim.platform.torch_private import meta_ops

_META = torch.device("meta")
_ALLOCATION_UNIT_BYTES = 512


@dataclass(eq=False)
class Life:
    """A storage is held from the tick ``born`` up to, but not at, the tick ``died``."""

    nbytes: int
    born: float
    died: float = math.inf


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among an operator's arguments or results. Pytrees are too slow here."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return (
        tuple(map(_signature, value)) if isinstance(value, list | tuple) else (value, type(value))
    )


class _Blank:
    """The geometry of a result, from which a like one is made."""

    def __init__(self, tensor: Tensor) -> None:
        self._geometry, self._dtype = (tensor.shape, tensor.stride()), tensor.dtype

    def make(self) -> Tensor:
        return torch.empty_strided(*self._geometry, dtype=self._dtype, device=_META)


class Recorder(meta_ops.TorchDispatchMode):
    def __init__(self, rates: Rates, values: Values) -> None:
        super().__init__()
        self._rates, self._values = rates, values
        self.tick, self.seconds = 0, 0.0
        self.lives: list[Life] = []
        self._life_of = weakref.WeakKeyDictionary[UntypedStorage, Life]()
        # Most meta kernels are slow Python, and a model repeats the same few hundred calls.
        self._seen: dict[Hashable, tuple[Any, float]] = {}

    def lives_in(self, tree: Any) -> set[Life]:
        tensors = (each for each in meta_ops.tree_leaves(tree) if isinstance(each, Tensor))
        lives = (self._life_of.get(each.untyped_storage()) for each in tensors if each.is_meta)
        return {life for life in lives if life is not None}

    def __torch_dispatch__(
        self, op: meta_ops.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, traits = kwargs or {}, meta_ops.traits(op)
        inputs = tensors_in((*args, *kwargs.values()))
        for tensor in inputs:
            if not tensor.is_meta and isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                raise Unsupported(
                    f"The model uses a parameter of shape {list(tensor.shape)} through a closure "
                    "or a global, where plan cannot stand in for it. Reach it through the module, "
                    "or leave example_inputs out to plan the state alone."
                )
        target, from_device = kwargs.get("device"), any(each.is_meta for each in inputs)
        to_host = target is not None and target.type == "cpu"
        if not from_device and (target is None or to_host):
            return op(*args, **kwargs)
        if traits.only_views:
            return op(*args, **kwargs)
        if to_host or traits.returns_value:
            return self._values.read(op, args, kwargs, inputs)[0]
        if target is not None:
            kwargs = kwargs | {"device": _META}
        self.tick += 1
        result = self._compute(op, args, kwargs, inputs)
        if not traits.writes:
            self._side_effects(tensors_in((result,)), inputs)
        return result

    def _compute(
        self, op: meta_ops.OpOverload, args: Any, kwargs: Any, inputs: list[Tensor]
    ) -> Any:
        traits = meta_ops.traits(op)
        if traits.name == "index":
            args = args[0], [each for index in args[1] for each in self._positions(index)]
        elif traits.shaped_by_values:
            real, guessed = self._values.read(op, args, kwargs, inputs)
            self.seconds += self._rates.launch_seconds
            return meta_ops.tree_map_only(Tensor, lambda each: self._adopt(each, guessed), real)

        key = op, _signature((args, tuple(kwargs.items())))
        if key in self._seen:
            blanks, seconds = self._seen[key]
            result = blanks.make() if isinstance(blanks, _Blank) else _made(blanks)
            outputs = tensors_in((result,))
        else:
            result = meta_ops.run_meta(op, _on_meta(args), kwargs)
            outputs = tensors_in((result,))
            seconds = operator_seconds(op, args, kwargs, result, inputs, outputs, self._rates)
            if not traits.writes and len(self._fresh(outputs, inputs)) == len(outputs):
                self._seen[key] = meta_ops.tree_map_only(Tensor, _Blank, result), seconds
        self.seconds += seconds
        self._values.follow(op, args, kwargs, inputs, outputs)
        return result

    def _positions(self, index: Tensor | None) -> Iterable[Tensor | None]:
        """Turn a mask into positions, so that the masked tensor needs no values."""
        if index is None or index.dtype != torch.bool:
            return [index]
        return self._compute(torch.ops.aten.nonzero.default, (index,), {}, [index]).unbind(1)

    def _adopt(self, real: Tensor, guessed: bool) -> Tensor:
        meta = torch.empty_like(real, device=_META)
        self._values.remember(meta, real, guessed=guessed)
        return meta

    @staticmethod
    def _fresh(outputs: list[Tensor], inputs: list[Tensor]) -> list[UntypedStorage]:
        old = [each.untyped_storage() for each in inputs if each.is_meta]
        new = {id(s): s for s in (each.untyped_storage() for each in outputs if each.is_meta)}
        return [storage for storage in new.values() if not any(storage is each for each in old)]

    def _side_effects(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        for storage in self._fresh(outputs, inputs):
            nbytes = -(-storage.nbytes() // _ALLOCATION_UNIT_BYTES) * _ALLOCATION_UNIT_BYTES
            self.lives.append(self._life_of.setdefault(storage, Life(nbytes, self.tick)))
            weakref.finalize(storage, self._bury, self.lives[-1]).atexit = False

    def _bury(self, life: Life) -> None:
        life.died = self.tick + 1


def _made(blanks: Any) -> Any:
    return meta_ops.tree_map_only(_Blank, _Blank.make, blanks)


def _on_meta(args: Any) -> Any:
    """Tensors that the model keeps outside its modules would be on the GPU with the rest."""

    def moved(tensor: Tensor) -> Tensor:
        stays = tensor.is_meta or not tensor.dim()
        return tensor if stays else torch.empty(tensor.shape, dtype=tensor.dtype, device=_META)

    return meta_ops.tree_map_only(Tensor, moved, args)
