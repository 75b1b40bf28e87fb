"""Turn the optimizer state of a stock run into a ``state_dict`` for this run's optimizer.

Nothing here changes the optimizer or is collective, so all is checked before anything is loaded.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim import lazy
from overbrim.engine import PreparedOptimizer
from overbrim.errors import CheckpointError
from overbrim.integrations import fsdp_files, low_bit_moments, stock_files
from overbrim.integrations.fsdp_files import plain_name
from overbrim.integrations.stock_files import FROM_WEIGHTS
from overbrim.optim.moments import MOMENTS
from overbrim.optim.support import params_of
from overbrim.platform.torch_private import internals


def read(path: Path, optimizer: Optimizer, load: Callable[[Path], Any] = stock_files.read) -> Any:
    """Return what is in a file, by ``load``, or in FSDP's folder."""
    if path.is_dir():
        return {"state": {}} | fsdp_files.read_sharded(path)["optimizer"]
    try:
        with low_bit_moments.reading_torchao() if _is_adam(optimizer) else nullcontext():
            return load(path)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is damaged, or holds objects that weights_only loading does not admit. If you "
            f"trust it, give their classes to torch.serialization.add_safe_globals. {FROM_WEIGHTS}"
        ) from error


def fitted(saved: Any, optimizer: Optimizer, model: nn.Module, source: object) -> Any:
    """Return ``saved`` as ``optimizer.load_state_dict`` takes it, or raise ``CheckpointError``.

    FSDP keys the state by the names of ``model``'s parameters, and torch by their positions.
    """
    if "param_groups" not in saved and not _is_known(optimizer):
        return saved  # The optimizer has a format of its own.
    named = dict(model.named_parameters(remove_duplicate=False))
    if any(isinstance(key, str) for group in saved["param_groups"] for key in group["params"]):
        saved = by_position(saved, optimizer, named, source)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    if _is_known(optimizer) or not saved["state"]:
        _check_groups(saved, optimizer, source)
    if _is_adam(optimizer):
        saved = _for_adam(saved, optimizer, source)
        names = {id(param): name for name, param in named.items()}
        for key, param in zip(keys, params_of(optimizer), strict=True):
            name = names.get(id(param), f"parameter {key}")
            _check_moments(saved["state"].get(key), param.shape, name, source)
    if not _is_known(optimizer):  # Only Overbrim's own loader computes one parameter at a time.
        states = internals.tree_map_only(lazy.is_lazy, lazy.compute, saved["state"])
        return saved | {"state": states}
    assert isinstance(optimizer, PreparedOptimizer)
    for key, param in zip(keys, params_of(optimizer), strict=True):
        optimizer.optimizer_step.check_state(param, saved["state"].get(key, {}))
    return saved


def by_position(
    saved: Mapping[str, Any], optimizer: Optimizer, params: Mapping[Any, Tensor], source: object
) -> dict[str, Any]:
    """Key the state by position in the optimizer. ``params`` has each saved key's parameter."""
    positions = {id(param): position for position, param in enumerate(params_of(optimizer))}
    position_of = {plain_name(key): positions.get(id(param)) for key, param in params.items()}
    for key in [*saved["state"], *(k for group in saved["param_groups"] for k in group["params"])]:
        if position_of.get(plain_name(key)) is None:
            raise CheckpointError(
                f"{source} has the parameter {key}, which this optimizer lacks. Build the model "
                f"and the optimizer as they were when it was saved. {FROM_WEIGHTS}"
            )
    groups = [
        group | {"params": sorted({position_of[plain_name(key)] for key in group["params"]})}  # type: ignore[type-var]
        for group in saved["param_groups"]
    ]
    ours = [[positions[id(param)] for param in group["params"]] for group in optimizer.param_groups]
    if [group["params"] for group in groups] != ours:
        raise _other_groups(source)
    state = {position_of[plain_name(key)]: value for key, value in saved["state"].items()}
    return {**saved, "state": state, "param_groups": groups}


def _is_known(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, PreparedOptimizer) and optimizer.optimizer_step.generic is None


def _is_adam(optimizer: Optimizer) -> bool:
    """A subclass with a ``step`` of its own may keep other state."""
    return _is_known(optimizer) and isinstance(optimizer, torch.optim.Adam)


def _check_groups(saved: Mapping[str, Any], optimizer: Optimizer, source: object) -> None:
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes == [len(group["params"]) for group in optimizer.param_groups]:
        return
    if sizes == [1] and not saved["state"]:
        raise CheckpointError(
            f"{source} has no moments: with a layer-wise optim, the stock Trainer saves only a "
            f"placeholder. {FROM_WEIGHTS}"
        )
    raise _other_groups(source)


def _other_groups(source: object) -> CheckpointError:
    return CheckpointError(
        f"{source} has other parameter groups than this optimizer. Build the groups as they were "
        f"when it was saved. {FROM_WEIGHTS}"
    )


def _for_adam(saved: Mapping[str, Any], optimizer: Optimizer, source: object) -> dict[str, Any]:
    """Other packages' groups lack settings that torch's Adam reads, so those stay as they are."""
    groups = [
        ours | {k: v for k, v in theirs.items() if k not in low_bit_moments.UNUSED_SETTINGS}
        for ours, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=True)
    ]
    for ours, theirs in zip(optimizer.param_groups, groups, strict=True):
        if ours["amsgrad"] != theirs["amsgrad"]:  # prepare chose the state's size by it.
            raise CheckpointError(
                f"{source} was saved with amsgrad={theirs['amsgrad']}. Build the optimizer so too."
            )
    states = {key: low_bit_moments.as_torch_state(state) for key, state in saved["state"].items()}
    return {"state": states, "param_groups": groups}


def _check_moments(
    state: Mapping[str, Any] | None, shape: torch.Size, name: str, source: object
) -> None:
    def suits(moment: Any) -> bool:
        plain = type(moment) is Tensor or lazy.is_lazy(moment)
        return plain and moment.is_floating_point() and moment.shape == shape

    if state and not ("step" in state and all(suits(state.get(key)) for key in MOMENTS)):
        raise CheckpointError(
            f"{source} does not have Adam's two moments of shape {list(shape)} for {name}. It is "
            "from another optimizer or model, has only one rank's part, or is quantized in an "
            f"unknown way. Resume with the optimizer and the model that saved it. {FROM_WEIGHTS}"
        )
