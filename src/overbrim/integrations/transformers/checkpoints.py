"""What a ``checkpoint-N`` folder holds beyond the stock files, and how every kind is read."""

from __future__ import annotations

import copy
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from overbrim.checkpoints import huggingface, save
from overbrim.engine import PreparedOptimizer
from overbrim.errors import CheckpointError
from overbrim.integrations import stock_files, stock_optimizers
from overbrim.integrations.frameworks import load_state
from overbrim.integrations.stock_files import FROM_WEIGHTS
from overbrim.integrations.transformers import weights

_STATE, _OPTIMIZER = "overbrim", "optimizer.pt"
SCHEDULER = "scheduler.pt"


def remove_stale_state(folder: Path, model: nn.Module, only_model: bool) -> None:
    """Remove what an earlier run left in this folder, and this one's checkpoint will not replace.

    It would be loaded in place of the new weights, or beside them.
    """
    adapters = huggingface.has_adapters(model)
    stale = [
        *stock_files.optimizer_paths(folder),
        *stock_files.fsdp_weight_paths(folder),
        *stock_files.unreadable_paths(folder),
        folder / stock_files.SCALER,
    ]
    if only_model or adapters:
        stale.append(folder / _STATE)
    if only_model or not adapters:
        stale.append(folder / _OPTIMIZER)
    if only_model:
        stale.append(folder / SCHEDULER)
    for path in stale:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def save_training_state(
    folder: Path, model: nn.Module, optimizer: PreparedOptimizer, writes: bool
) -> None:
    """Collective. ``writes`` is true on the rank that writes the stock files."""
    if not huggingface.has_adapters(model):
        save(folder / _STATE, model, optimizer)
        return
    # Adapters are small, and ``save`` would write the frozen model into every checkpoint.
    state = optimizer.state_dict()
    if writes:
        torch.save(state, folder / _OPTIMIZER)
        stock_files.write_loss_scale(folder, model)


def restore(
    folder: Path,
    model: nn.Module,
    optimizer: PreparedOptimizer | None,
    scheduler: Any = None,
    load_weights: Callable[[], None] | None = None,
) -> None:
    """Load a checkpoint of this Trainer or of the stock one. Collective.

    Without ``optimizer``, load the weights alone. ``load_weights`` reads the model's files, where a
    subclass has written them its own way.
    """
    state = schedule = None
    with stock_files.failing_together(folder, [model]):
        own, stock = folder / _STATE, folder / _OPTIMIZER
        path = stock_files.newest([own, stock, *stock_files.optimizer_paths(folder)])
        if optimizer is not None:
            _check_complete(folder, path)
        if path != own and load_weights is None:
            load_weights = weights.loader(folder, model, sharded=bool(path and path.is_dir()))
        if optimizer is not None and path is not None:
            # A copy, since the scheduler would keep tensors that map the file.
            schedule = copy.deepcopy(stock_files.read(folder / SCHEDULER))
            stock_files.read_scaler_state(folder)  # The Trainer asks for it later.
            if path != own:
                saved = stock_optimizers.read(path, optimizer)
                state = stock_optimizers.fitted(saved, optimizer, model, path)
    if path == own:
        load_state(own, model, [] if optimizer is None else [optimizer])
    elif load_weights is not None:
        load_weights()
    if optimizer is None:
        return
    if state is not None:
        optimizer.load_state_dict(state)
    if schedule is not None:
        scheduler.load_state_dict(schedule)
    else:
        warnings.warn(
            f"{folder} has only the weights, as save_only_model leaves it. The optimizer and the "
            "learning rate's schedule start anew, as in the stock Trainer.",
            stacklevel=2,
        )


def _check_complete(folder: Path, optimizer_path: Path | None) -> None:
    """The Trainer saves both the optimizer and the scheduler, or neither."""
    stock_files.refuse_unreadable(folder, optimizer_path)
    has_scheduler = (folder / SCHEDULER).is_file()
    if has_scheduler == (optimizer_path is not None):
        return
    found, missing = (
        (optimizer_path.name, SCHEDULER) if optimizer_path else (SCHEDULER, "optimizer state")
    )
    raise CheckpointError(
        f"{folder} has {found} but no {missing}, so it is incomplete. Resume from a complete "
        f"checkpoint, or remove {found} to resume with a new optimizer and schedule. {FROM_WEIGHTS}"
    )
