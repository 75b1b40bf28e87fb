"""Decide when, and with which optimizers, each model that an Accelerator is given is prepared."""

from __future__ import annotations

import dataclasses
import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim import lazy
from overbrim.blocks.search import find_blocks
from overbrim.config import Config
from overbrim.engine import PreparedOptimizer, engine_behind, module_hooks_of, release_holders
from overbrim.integrations import first_call, unclaimed
from overbrim.integrations.frameworks import prepare_once
from overbrim.optim.support import params_of
from overbrim.platform.ownership import internal

_ROOT = "_overbrim_root"


def is_managed(model: nn.Module) -> bool:
    """Was the model prepared, by itself or as a part of another?"""
    return engine_behind(model) is not None


def root_of(model: nn.Module) -> nn.Module:
    """Return what was given to ``prepare``: the model, or the list that it is a member of."""
    return vars(model).get(_ROOT, model)


def _held(optimizer: Optimizer) -> dict[int, Tensor]:
    return {id(param): param for param in params_of(optimizer)}


def _ids(models: Iterable[nn.Module], *, trainable: bool = False) -> set[int]:
    params = (param for model in models for param in model.parameters())
    return {id(param) for param in params if param.requires_grad or not trainable}


def _other_optimizers(models: Sequence[nn.Module], known: Sequence[Optimizer]) -> list[Optimizer]:
    """Find the optimizers of parameters that ``known`` leaves out.

    Accelerate lets a program give them later or never, but a model is prepared once.
    """
    taken = {key for optimizer in known for key in _held(optimizer)}
    if not (wanted := _ids(models, trainable=True) - taken):
        return []
    gc.collect()
    found = []
    for each in gc.get_objects():
        if issubclass(type(each), Optimizer) and "param_groups" in vars(each):
            held = _held(each).keys()
            if held & wanted and not held & taken and not isinstance(each, PreparedOptimizer):
                found.append(each)
    # Every rank must list them alike.
    order = {id(param): n for n, param in enumerate(nn.ModuleList(models).parameters())}
    return sorted(found, key=lambda each: min(order.get(key, len(order)) for key in _held(each)))


class Models:
    """The models of one Accelerator that wait to be prepared. Only the training thread uses it.

    A model waits for its optimizer, or else until some model is first called. So trained models
    are planned first, and frozen ones get what those leave of the budget.
    """

    def __init__(self, config: Config | None, requested: str | None) -> None:
        self._config, self._requested = config, requested
        self._waiting = weakref.WeakKeyDictionary[nn.Module, bool]()  # for evaluation only?
        self._trained = weakref.WeakSet[nn.Module]()
        if config is not None:
            unclaimed.configs[self] = config

    def add(self, model: nn.Module, where: torch.device, *, frozen: bool) -> None:
        release_holders(model.parameters())
        if all(map(lazy.is_lazy, model.parameters())):
            model.to(where)  # It costs nothing, and programs send batches to ``model.device``.
        self._waiting[model] = frozen
        self._watch()

    def _watch(self) -> None:
        for model in [*self._waiting, *self._trained] if self._waiting else ():
            first_call.on_first_call(model, self._called)

    def train_with(self, optimizers: Sequence[Optimizer]) -> None:
        """Prepare the waiting models that these optimizers, not yet prepared, train. Collective."""
        held = {key for optimizer in optimizers for key in _held(optimizer)}
        waiting = [model for model in self._waiting if not is_managed(model)]
        if models := [model for model in waiting if _ids([model]) & held]:
            own = _ids(models)
            optimizers = [optimizer for optimizer in optimizers if _held(optimizer).keys() & own]
            self._prepare_trained(models, optimizers)
            self._trained.update(models)
            self._watch()

    def settle(self) -> None:
        """Prepare all that wait: with their optimizers if they have any. Collective."""
        may_train = [model for model, frozen in self._waiting.items() if not frozen]
        self.train_with(_other_optimizers(may_train, []))
        for model in list(self._waiting):
            del self._waiting[model]
            if not is_managed(model):
                # As in stock Accelerate, a model that is not trained may be meant to stay in fp32.
                prepare_once(model, [], self._for_frozen(model), None)
        for model in self._trained:
            first_call.cancel(model)

    def _called(self, model: nn.Module) -> None:
        if not is_managed(model):
            self._waiting.setdefault(model, False)  # It may be a copy of one that was given.
        self.settle()

    def _prepare_trained(self, models: list[nn.Module], optimizers: list[Optimizer]) -> None:
        optimizers = optimizers + _other_optimizers(models, optimizers)
        held = {key: param for each in optimizers for key, param in _held(each).items()}
        used = _ids(models) | held.keys()
        models = [model for model in self._waiting if model in models or _ids([model]) & used]
        for model in models:
            del self._waiting[model]
        if len(models) == 1:
            prepare_once(models[0], optimizers, self._config, self._requested)
            return
        # One engine for all, so that an optimizer may span them, and they share the loss scale.
        prepare_once(root := nn.ModuleList(models), optimizers, self._config, self._requested)
        for model in models:
            vars(model)[_ROOT] = root
            model.register_forward_pre_hook(_begin_forward, with_kwargs=True, prepend=True)
            vars(model).setdefault("no_sync", root.no_sync)

    def _for_frozen(self, model: nn.Module) -> Config | None:
        if self._config is None:
            return None
        # These describe the trained model, and would be refused for one of another kind.
        config = dataclasses.replace(self._config, ignore=(), fp8=False)
        if find_blocks(model):
            return config
        return dataclasses.replace(config, activations="auto", compile="auto", quantize=None)


@internal
def _begin_forward(member: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Nothing calls the list itself, whose hook tells the engine of a forward."""
    root = root_of(member)
    return module_hooks_of(root)(root, args, kwargs)
