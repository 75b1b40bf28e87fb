"""What a folder needs beyond tensors, for Transformers, diffusers and PEFT to load it.

None of them is imported for a model that is not its own.
"""

from __future__ import annotations

import copy
import functools
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from overbrim.checkpoints import adapter_keys
from overbrim.checkpoints.conversion import converted, meta_tensors, trace_conversion
from overbrim.checkpoints.tensorfile import TensorEntry, meta_like
from overbrim.errors import InvalidInput

ADAPTER_CONFIG = "adapter_config.json"
DIFFUSERS_STEM = "diffusion_pytorch_model"


def is_pretrained(model: Any) -> bool:
    return _is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def is_diffusion_model(model: Any) -> bool:
    return _is_instance(model, "diffusers.models.modeling_utils", "ModelMixin")


def is_peft_model(model: Any) -> bool:
    return _is_instance(model, "peft.peft_model", "PeftModel")


def has_adapters(model: Any) -> bool:
    known = is_pretrained(model) or is_diffusion_model(model)
    inside = known and getattr(model, "_hf_peft_config_loaded", False)
    return inside or is_peft_model(model)


def _is_instance(model: Any, module: str, name: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def needs_fp32(model: Any, key: str) -> bool:
    """The stock loader keeps these tensors in fp32, whatever dtype it is asked for."""
    patterns = is_pretrained(model) and getattr(model, "_keep_in_fp32_modules_strict", None)
    return any(re.search(pattern.replace("*", ".*"), key) for pattern in patterns or ())


def as_on_disk(
    model: Any, entries: Sequence[TensorEntry], state: Mapping[str, Any]
) -> list[TensorEntry]:
    """Drop tied names, then rename, split and join tensors as ``save_pretrained`` does."""
    from transformers.core_model_loading import revert_weight_conversion

    dropped = set(model._keys_to_ignore_on_save or ())
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    for alias, source in ties.items():
        if alias != source and source not in dropped and state.get(alias) is state.get(source):
            dropped.add(alias)
    kept = [entry for entry in entries if entry.key not in dropped]
    return converted(functools.partial(revert_weight_conversion, model), kept)


def refuse_earlier_adapter(folder: Path) -> None:
    """Call this before a whole model without adapters is written to ``folder``."""
    if (folder / ADAPTER_CONFIG).exists():
        raise InvalidInput(
            f"{folder} holds a PEFT adapter, which Transformers would apply to the new model. "
            "Choose another folder."
        )


def write_configs(model: Any, entries: Sequence[TensorEntry], folder: Path) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    numels = Counter[torch.dtype]()
    for entry in (entry for entry in entries if entry.dtype.is_floating_point):
        numels[entry.dtype] += entry.nbytes // entry.dtype.itemsize
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for dtype, _ in numels.most_common(1):
        _set_dtype(config, dtype)
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        write_generation_config(model.generation_config, folder)


def write_generation_config(config: Any, folder: Path) -> None:
    """Unlike ``save_pretrained``, accept all that loads, such as a temperature without sampling."""
    config = copy.copy(config)
    config.compile_config = None  # It holds this process's choices, and cannot be loaded.
    config.to_json_file(folder / "generation_config.json")


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _set_dtype(part, dtype)


def adapter_entries(model: Any, entries: Sequence[TensorEntry]) -> list[TensorEntry]:
    """Return the few entries that the adapters' files are made from."""
    from peft import get_peft_model_state_dict

    needed: set[str] = set()
    for name in model.peft_config:
        select = functools.partial(get_peft_model_state_dict, model, adapter_name=name)
        if not (outputs := trace_conversion(select, meta_tensors(entries))):
            raise InvalidInput(
                f"The adapter {name!r} has no tensors left, as after merge_and_unload. Export the "
                "model which that call returned."
            )
        needed.update(key for found in outputs.values() for key in found.sources)
    return [entry for entry in entries if entry.key in needed]


def adapter_shapes(model: Any, name: str) -> dict[str, torch.Size]:
    """Return the shapes of the tensors that an adapter's file must have."""
    from peft import get_peft_model_state_dict

    own = model.state_dict(keep_vars=True)
    state = {key: meta_like(value) for key, value in own.items() if isinstance(value, Tensor)}
    select = functools.partial(
        get_peft_model_state_dict, model, adapter_name=name, save_embedding_layers=False
    )
    return {key: found.meta.shape for key, found in trace_conversion(select, state).items()}


def write_adapters(
    model: Any, state: dict[str, Tensor], folder: Path | None, **options: Any
) -> None:
    """Collective. A rank with no folder writes nothing, but joins PEFT's ``state_dict`` calls."""
    if is_diffusion_model(model):
        if folder is None:
            return
        # ``save_lora_adapter`` takes no state dict, and would ask the model for a whole one.
        with patch.object(model, "state_dict", lambda *args, **kwargs: dict(state)):
            for name in model.peft_config:
                model.save_lora_adapter(str(folder if name == "default" else folder / name), name)
    elif folder is not None:
        model.save_pretrained(str(folder), state_dict=state, **options)
        (folder / "README.md").unlink(missing_ok=True)  # A blank card must not replace a real one.
        for name in () if is_pretrained(model) else model.peft_config:
            path = (folder if name == "default" else folder / name) / "adapter_model.safetensors"
            if path.is_file():
                adapter_keys.respell_file(model, name, path)
    elif is_pretrained(model):
        model.get_adapter_state_dict(state_dict=state)
    else:
        with tempfile.TemporaryDirectory() as unused:
            model.save_pretrained(unused, state_dict=state, is_main_process=False)
