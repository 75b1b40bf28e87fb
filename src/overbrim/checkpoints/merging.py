"""A prepared PEFT model with its adapters merged, as a lazy model that reads from the shards."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from overbrim import lazy
from overbrim.checkpoints import huggingface
from overbrim.checkpoints.tensorfile import TensorEntry
from overbrim.errors import InvalidInput, Unsupported


def check_mergeable(model: Any) -> None:
    is_peft = isinstance(model, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))
    if not (is_peft and huggingface.is_pretrained(model.get_base_model())):
        raise InvalidInput(
            "merge=True is for a Transformers model that went through peft.get_peft_model. "
            "Leave it out."
        )


def merged(model: Any, entries: Mapping[str, TensorEntry]) -> Any:
    """PEFT merges a lazy twin of the model, so none of its rules is repeated here."""
    import peft

    base, kind = model.get_base_model(), type(model.get_base_model()).__name__
    configs = {name: copy.deepcopy(config) for name, config in model.peft_config.items()}
    for config in configs.values():
        if hasattr(config, "init_lora_weights"):  # Some ways read the base's values.
            config.init_lora_weights = True
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), lazy.lazy_init():
        try:
            twin = type(base)(copy.deepcopy(base.config))
            first, *others = configs
            twin = peft.get_peft_model(twin, configs[first], first)
            for name in others:
                twin.add_adapter(name, configs[name])
            _read_from(twin.state_dict(keep_vars=True), entries, kind)
            result = twin.merge_and_unload(adapter_names=model.active_adapters)
        except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
            raise Unsupported(
                f"These adapters cannot be merged into a {kind}. Export without merge=True. "
                f"Cause: {error}"
            ) from error
    if base.can_generate():
        result.generation_config = base.generation_config
    return result


def _read_from(state: Mapping[str, Tensor], entries: Mapping[str, TensorEntry], kind: str) -> None:
    shapes = {(key, tuple(tensor.shape)) for key, tensor in state.items()}
    for key, _ in sorted(shapes ^ {(key, entry.shape) for key, entry in entries.items()}):
        raise Unsupported(
            f"{key} is not as in a {kind} built from this model's config, so the merged model "
            "would not load. Export without merge=True."
        )
    for key, entry in entries.items():
        state[key].data = lazy.deferred(functools.partial(_fresh, entry), entry.shape, entry.dtype)


def _fresh(entry: TensorEntry) -> Tensor:
    """The merge writes to it, and a read may give the stored memory itself."""
    return entry.whole().clone()
