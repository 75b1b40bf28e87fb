"""Check the weights in a ``checkpoint-N`` folder against the model, and load them afterwards."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from overbrim import lazy
from overbrim.checkpoints import adapter_keys, huggingface
from overbrim.errors import CheckpointError
from overbrim.integrations import fsdp_files, stock_files
from overbrim.integrations.pretrained import from_pretrained
from overbrim.integrations.pretrained_files import file_names, lazy_state_dict

Loader = Callable[[], None]
_ADAPTER_FILE, _ADAPTER_PREFIX = "adapter_model.safetensors", "base_model.model."


def loader(folder: Path, model: Any, *, sharded: bool) -> Loader:
    """Check the weights, on this rank alone. Return the collective call that loads them.

    ``sharded`` means that the last run to write here saved FSDP's shards. Such a run exports no
    weights, so any that are here may be an earlier run's.
    """
    whole, shards = stock_files.fsdp_weight_paths(folder)
    if sharded and shards.is_dir():
        return _fsdp_loader(shards, model)
    names = [*file_names(None, None), _ADAPTER_FILE, f"*/{_ADAPTER_FILE}"]
    if not any(path for name in names for path in folder.glob(name)):
        if (path := stock_files.newest([whole, shards])) is not None:
            return _fsdp_loader(path, model)
        stock_files.refuse_unreadable(folder)
    if huggingface.has_adapters(model):
        return _adapters_loader(folder, model)
    return _model_loader(folder, model)


def _model_loader(folder: Path, model: Any) -> Loader:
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

    def load() -> None:
        for name, value in saved.items():
            if name not in left_out:
                model.load_state_dict({name: lazy.compute(value)}, strict=False)

    return load


def _fsdp_loader(path: Path, model: Any) -> Loader:
    """With PEFT, FSDP may save only what trains: under the model's names, or an adapter file's."""
    saved, adapters = fsdp_files.read_weights(path), huggingface.has_adapters(model)
    if adapters and not saved.keys() <= model.state_dict(keep_vars=True).keys():
        return _adapter_loader(path, saved, model, model.active_adapter)
    stock_files.check_weights(model, saved, path, strict=not adapters)
    for name, param in model.named_parameters() if adapters else ():
        if param.requires_grad and name not in saved:
            raise _other_adapter(path, name)
    return functools.partial(stock_files.load_weights, model, saved)


def _adapters_loader(folder: Path, model: Any) -> Loader:
    from peft import PeftModel
    from safetensors.torch import load_file

    wrapped, loaders = isinstance(model, PeftModel), []
    for name in model.peft_config if wrapped else model.active_adapters():
        home = folder / name if wrapped and name != "default" else folder
        if not (path := home / _ADAPTER_FILE).is_file():
            raise CheckpointError(
                f"{path} is missing. Give a checkpoint of a model with the adapter {name!r}."
            )
        prefix = "" if wrapped else _ADAPTER_PREFIX
        saved = {key.removeprefix(prefix): value for key, value in load_file(path).items()}
        loaders.append(_adapter_loader(path, saved, model, name))

    def load() -> None:
        for each in loaders:
            each()

    return load


def _adapter_loader(path: Path, saved: Mapping[str, Tensor], model: Any, name: str) -> Loader:
    """Not by ``load_adapter``, which casts the adapters' parameters."""
    from peft import set_peft_model_state_dict

    # The file leaves out tied and regenerated tensors, so compare it with what would be saved.
    expected = huggingface.adapter_shapes(model, name)
    spelled = adapter_keys.respellings(model, name, expected)
    usual = {spelling: key for key, spelling in spelled.items()}
    saved = {usual.get(key, key): value for key, value in saved.items()}
    shapes = {key: value.shape for key, value in saved.items()}
    for key in (key for key, shape in expected.items() if shapes.get(key) != shape):
        raise _other_adapter(path, key)
    # After a resize it also has all tensors of the embeddings, without the adapter's name.
    own = model.state_dict(keep_vars=True).keys()
    unnamed = {f"{key}.".replace(f".{name}.", ".")[:-1] for key in own}
    for key in sorted(saved.keys() - expected.keys() - own - unnamed):
        raise _other_adapter(path, key)

    def load() -> None:
        values = {spelled.get(key, key): lazy.compute(value) for key, value in saved.items()}
        # peft lists the model's keys by ``state_dict()``, which would gather every frozen weight.
        with patch.object(model, "state_dict", functools.partial(model.state_dict, keep_vars=True)):
            set_peft_model_state_dict(model, values, adapter_name=name)

    return load


def _other_adapter(path: Path, key: str) -> CheckpointError:
    return CheckpointError(
        f"{path} and the model's adapter differ in {key}. Build the adapter as it was when it was "
        "saved."
    )
