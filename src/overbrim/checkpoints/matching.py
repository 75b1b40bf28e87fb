"""Refuse a checkpoint that was made for another model or optimizer."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from overbrim.checkpoints.arguments import NamedState
from overbrim.checkpoints.serialization import StoredTensor
from overbrim.errors import CheckpointError
from overbrim.platform.torch_private import internals

_NAMES_SHOWN = 3
_FIXES = {
    "model": "Build the model as it was when it was saved.",
    "base": "It holds no quantized weights, so load it over the ones that it was trained on.",
    "format": "Set Config.quantize as it was when it was saved.",
    "optimizer": "Build the optimizer as it was when it was saved, or leave it out to load the "
    "model alone.",
}


class Matcher:
    def __init__(self, folder: Path, named: NamedState) -> None:
        self._folder, self._named = folder, named

    def _refuse(self, what: str, problem: str) -> NoReturn:
        raise CheckpointError(
            f"The checkpoint {self._folder} was made for another {what}: {problem}. {_FIXES[what]}"
        )

    def check_quantized(self, saved: Mapping[str, Any], dense: Collection[str]) -> None:
        for name in (name for name in self._named.parameters if name in saved or name in dense):
            then, now = saved.get(name, {}), self._named.quantized.get(name, {})
            before, after = (each.get("kind", "unquantized") for each in (then, now))
            if before != after:
                self._refuse("format", f"{name} was {before}, but is {after}")
            if then != now:
                self._refuse("base", f"{name} had other values")

    def check_model(self, parameters: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        named = self._named
        self._same_names("model", "the model", named.saved, parameters)
        self._same_names("model", "the model", named.state, state)
        for name, owner in named.saved.items():
            self._same_tensor(name, owner.param, parameters[name])
        for name, buffer in named.model.named_buffers(remove_duplicate=False):
            module = named.model.get_submodule(name.rpartition(".")[0])
            if name in state and buffer.layout == torch.strided and not _may_resize(module):
                self._same_tensor(name, buffer, state[name])

    def _same_names(
        self, what: str, holder: str, ours: Collection[str], saved: Collection[str]
    ) -> None:
        our_set, saved_set = set(ours), set(saved)
        problems = []
        if missing := [name for name in ours if name not in saved_set]:
            problems.append(f"{holder} has {_some(missing)}, but the saved one does not")
        if unknown := [name for name in saved if name not in our_set]:
            problems.append(f"{holder} lacks the saved {_some(unknown)}")
        if problems:
            self._refuse(what, "; ".join(problems))

    def _same_tensor(self, name: str, ours: Tensor, encoded: Any) -> None:
        if (stored := StoredTensor.decode(encoded)) is None:
            self._refuse("model", f"{name} was not saved as a dense tensor")
        if stored.shape != ours.shape:
            shapes = f"{list(stored.shape)}, but has {list(ours.shape)}"
            self._refuse("model", f"{name} was saved with shape {shapes}")
        if isinstance(ours, nn.Parameter) and _dtype_kind(stored.dtype) != _dtype_kind(ours.dtype):
            self._refuse("model", f"{name} was saved as {stored.dtype}, but is {ours.dtype}")

    def check_optimizers(self, saved: list[dict[str, Any]]) -> None:
        optimizers = self._named.optimizers
        if len(saved) != len(optimizers):
            counts = f"{len(saved)} optimizers, but load was given {len(optimizers)}"
            self._refuse("optimizer", f"it holds the state of {counts}")
        for optimizer, theirs in zip(optimizers, saved, strict=True):
            kind, groups = type(optimizer).__name__, optimizer.param_groups
            if theirs["class"] != kind:
                self._refuse("optimizer", f"it holds the state of {theirs['class']}, not of {kind}")
            if ("generic" in theirs) != (optimizer.optimizer_step.generic is not None):
                self._refuse("optimizer", f"it holds the state of a {kind} with another step")
            if len(theirs["groups"]) != len(groups):
                counts = f"{len(theirs['groups'])} parameter groups, but has {len(groups)}"
                self._refuse("optimizer", f"{kind} was saved with {counts}")
            for number, group in enumerate(groups):
                names = self._named.names_in(group), theirs["groups"][number]["parameters"]
                self._same_names("optimizer", f"group {number} of {kind}", *names)

    def check_settings(self, group: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        # prepare chose the kernel, and made room for the state, by this setting.
        if bool(saved.get("amsgrad")) != bool(group.get("amsgrad")):
            self._refuse("optimizer", f"it was saved with amsgrad={saved.get('amsgrad')}")


def _may_resize(module: nn.Module) -> bool:
    """A module with its own way of loading, such as an observer, may take any shape."""
    return internals.has_own_loader(module) and not isinstance(module, internals.RunningNorm)


def _dtype_kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
