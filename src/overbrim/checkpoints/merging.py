"""A prepared PEFT model with its adapters merged, as a lazy model that reads from the shards."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.checkpoints import huggingface
from overbrim.checkpoints.tensorfile import TensorEntry
from overbrim.errors import InvalidInput, OverbrimError, Unsupported

_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling", "r")


def merged(model: Any, entries: Mapping[str, TensorEntry]) -> Any:
    """Return a model with no adapters that computes what ``model`` now does.

    PEFT merges a lazy twin of the model, so none of its formulas is repeated here.
    """
    if not (huggingface.is_peft_model(model) and huggingface.is_pretrained(model.get_base_model())):
        raise InvalidInput(
            "merge=True is for a Transformers model that went through peft.get_peft_model. "
            "Leave it out."
        )
    base, kind = model.get_base_model(), type(model.get_base_model()).__name__
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), lazy.lazy_init():
        try:
            twin = _twin(model)
            _read_from(twin, entries, kind)
            _copy_adapter_state(model, twin)
            result = _merge(twin)
        except OverbrimError:
            raise
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise Unsupported(
                f"These adapters cannot be merged into a {kind}. Export without merge=True. "
                f"Cause: {error}"
            ) from error
    if base.can_generate():
        result.generation_config = base.generation_config
    return result


def _twin(model: Any) -> Any:
    import peft

    configs = {name: copy.deepcopy(config) for name, config in model.peft_config.items()}
    for config in configs.values():
        if hasattr(config, "init_lora_weights"):  # Some ways read the base's values.
            config.init_lora_weights = True
    base = model.get_base_model()
    first, *others = configs
    twin = peft.get_peft_model(type(base)(copy.deepcopy(base.config)), configs[first], first)
    for name in others:
        twin.add_adapter(name, configs[name])
    return twin.eval()


def _read_from(twin: Any, entries: Mapping[str, TensorEntry], kind: str) -> None:
    state = twin.state_dict(keep_vars=True)
    # An adapter may have another rank than its config gives, as AdaLoRA's has once it is reloaded.
    resized = (key for key in state if key in entries and state[key].shape != entries[key].shape)
    odd = {key for key in resized if twin.peft_config.keys().isdisjoint(key.split("."))}
    for key in sorted(odd | (state.keys() ^ entries.keys())):
        raise Unsupported(
            f"{key} is not as in a {kind} built from this model's config, so the merged model "
            "would not load. Export without merge=True."
        )
    for key, entry in entries.items():
        state[key].data = lazy.deferred(functools.partial(_fresh, entry), entry.shape, entry.dtype)


def _copy_adapter_state(model: Any, twin: Any) -> None:
    """Copy what no config or tensor holds: which adapters are on or merged, and their scales."""
    for name, layer in _adapter_layers(twin).items():
        own = vars(model.get_submodule(name))
        vars(layer).update({key: copy.copy(own[key]) for key in _ADAPTER_STATE if key in own})


def _adapter_layers(model: nn.Module) -> dict[str, Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    kinds = BaseTunerLayer | AuxiliaryTrainingWrapper
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def _merge(twin: Any) -> Any:
    base = twin.get_base_model()
    _untie(base, [layer.get_base_layer() for layer in _layers_to_merge(base)])
    configs = [each.config for each in base.modules() if huggingface.is_pretrained(each)]
    tying = [config for config in configs if getattr(config, "tie_word_embeddings", False)]
    for config in tying:  # Or PEFT would read both weights whole, to compare their addresses.
        config.tie_word_embeddings = False
    result = twin.merge_and_unload()
    state, ties = result.state_dict(keep_vars=True), result.all_tied_weights_keys.items()
    for config in tying:
        config.tie_word_embeddings = all(state.get(a) is state.get(b) for a, b in ties)
    return result


def _layers_to_merge(model: nn.Module) -> list[Any]:
    """Leave active just the adapters that a forward would apply, and return their layers."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    for layer in _adapter_layers(model).values():
        is_merged = isinstance(layer, BaseTunerLayer) and layer.merged
        if is_merged and layer.disable_adapters:
            layer.unmerge()
        elif is_merged:  # Such a layer applies no other adapter.
            layer.merged_adapters = []
        if is_merged or layer.disable_adapters:
            layer._active_adapter = []
    layers = (each for each in model.modules() if isinstance(each, BaseTunerLayer))
    return [layer for layer in layers if layer.active_adapters]


def _untie(model: nn.Module, layers: list[nn.Module]) -> None:
    """Give these layers their own copies of shared weights, which merging would change for all."""
    owners = Counter(id(p) for each in model.modules() for p in each.parameters(recurse=False))
    for layer in layers:
        for name, param in list(layer.named_parameters(recurse=False)):
            if owners[id(param)] > 1:
                setattr(layer, name, nn.Parameter(param.detach().clone(), requires_grad=False))


def _fresh(entry: TensorEntry) -> Tensor:
    """The merge writes to it, and a read may give the stored memory itself."""
    return entry.whole().clone()
