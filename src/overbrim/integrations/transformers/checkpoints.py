"""What a ``checkpoint-N`` folder holds beyond the stock files, and how either kind is read."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.checkpoints import huggingface, save
from overbrim.engine.optimizer import PreparedOptimizer
from overbrim.errors import CheckpointError
from overbrim.integrations import stock_files
from overbrim.integrations.frameworks import load_state
from overbrim.integrations.pretrained import from_pretrained
from overbrim.integrations.pretrained_files import file_names, lazy_state_dict

_STATE, _OPTIMIZER = "overbrim", "optimizer.pt"
SCHEDULER = "scheduler.pt"
_ADAPTER_PREFIX = "base_model.model."


def remove_stale_state(folder: Path, model: nn.Module, only_model: bool) -> None:
    """Remove what an earlier run left in this folder, and this one's checkpoint will not replace.

    It would be loaded in place of the new weights, or beside them.
    """
    adapters = huggingface.has_adapters(model)
    if (only_model or adapters) and (folder / _STATE).is_dir():
        shutil.rmtree(folder / _STATE)
    if only_model or not adapters:
        for name in (_OPTIMIZER, stock_files.SCALER):
            (folder / name).unlink(missing_ok=True)
    if only_model:
        (folder / SCHEDULER).unlink(missing_ok=True)


def _has_own_state(folder: Path) -> bool:
    """The stock Trainer may have written over this one's checkpoint, or the other way round."""
    own, stock = folder / _STATE, folder / _OPTIMIZER
    return own.is_dir() and not (stock.is_file() and stock.stat().st_mtime > own.stat().st_mtime)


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
    load_weights: Callable[[], None] | None = None,
) -> None:
    """Load a checkpoint of this Trainer or of the stock one. Collective.

    ``load_weights`` reads the model's files, where a subclass has written them its own way.
    """
    if _has_own_state(folder):
        load_state(folder / _STATE, model, [] if optimizer is None else [optimizer])
        return
    if load_weights is not None:
        load_weights()
    elif huggingface.has_adapters(model):
        _load_adapters(folder, model)
    else:
        _load_model(folder, model)
    if optimizer is not None and (folder / _OPTIMIZER).is_file():
        optimizer.load_state_dict(stock_files.read(folder / _OPTIMIZER))


def _load_model(folder: Path, model: Any) -> None:
    saved: Mapping[str, Tensor]
    left_out: set[str] = set()
    if huggingface.is_pretrained(model):
        # Names and shapes on disk may differ from the model's, and the loader knows how.
        saved = from_pretrained(folder, model_class=type(model), dtype=torch.float32).state_dict()
        # The loader has initialized these anew, and the model must keep its own.
        left_out = set(model._keys_to_ignore_on_save or ())
    else:
        saved = lazy_state_dict(
            str(folder),
            file_names(None, None),
            lambda name: str(folder / name) if (folder / name).is_file() else None,
        )
    shapes = {name: param.shape for name, param in model.named_parameters()}
    for name, shape in shapes.items():
        if name not in saved or saved[name].shape != shape:
            raise CheckpointError(
                f"{folder} has no {name} of shape {list(shape)}. Build the model as it was when "
                "it was saved."
            )
    for name in sorted(saved.keys() - model.state_dict(keep_vars=True).keys()):
        raise CheckpointError(
            f"{folder} has {name}, which the model lacks. Build the model as it was when it was "
            "saved."
        )
    for name, value in saved.items():
        if name not in left_out:
            model.load_state_dict({name: lazy.compute(value)}, strict=False)


def _load_adapters(folder: Path, model: Any) -> None:
    """Not by ``load_adapter``, which casts the adapters' parameters."""
    from peft import PeftModel, set_peft_model_state_dict
    from safetensors.torch import load_file

    wrapped = isinstance(model, PeftModel)
    for name in model.peft_config if wrapped else model.active_adapters():
        home = folder / name if wrapped and name != "default" else folder
        if not (path := home / "adapter_model.safetensors").is_file():
            raise CheckpointError(
                f"{path} is missing. Give a checkpoint of a model with the adapter {name!r}."
            )
        prefix = "" if wrapped else _ADAPTER_PREFIX
        saved = {key.removeprefix(prefix): value for key, value in load_file(path).items()}
        # The file leaves out tied and regenerated tensors, so compare it with what would be saved.
        shapes = {key: value.shape for key, value in saved.items()}
        expected = huggingface.adapter_shapes(model, name)
        for key in (key for key, shape in expected.items() if shapes.get(key) != shape):
            raise _other_adapter(path, key)
        result: Any = set_peft_model_state_dict(model, saved, adapter_name=name)
        for key in (key for key in result.unexpected_keys if key not in expected):
            raise _other_adapter(path, key)


def _other_adapter(path: Path, key: str) -> CheckpointError:
    return CheckpointError(
        f"{path} and the model's adapter differ in {key}. Build the adapter as it was when it was "
        "saved."
    )
