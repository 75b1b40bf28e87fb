"""Translate FSDP's settings. Nearly all of them only place or tune memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from overbrim.integrations.backends.translation import Translation, refuse_key, refuse_unknown

# The words of the Trainer's ``fsdp``.
_OPTIONS = (
    *("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2"),
    *("offload", "auto_wrap"),
)
_TUNING = (
    *("version", "sharding_strategy", "reshard_after_forward", "sync_module_states"),
    *("auto_wrap_policy", "transformer_layer_cls_to_wrap", "transformer_cls_names_to_wrap"),
    *("min_num_params", "use_orig_params", "limit_all_gathers", "cpu_ram_efficient_loading"),
    *("backward_prefetch", "backward_prefetch_policy", "forward_prefetch", "param_init_fn"),
    *("cpu_offload", "offload_params", "cpu_offload_pin_memory"),
    *("activation_checkpointing", "activation_checkpointing_offload"),
    *("state_dict_type", "final_state_dict_type", "state_dict_config", "optim_state_dict_config"),
)
_XLA = ("xla", "xla_fsdp_v2", "xla_fsdp_grad_ckpt", "xla_fsdp_settings")
_KNOWN = (*_TUNING, *_XLA, "mixed_precision_policy", "ignored_modules")
_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def check_options(options: Any) -> None:
    """Check the Trainer's ``fsdp``, which is True, or words in a string or a list."""
    words = [] if options is True else options.split() if isinstance(options, str) else options
    for word in (str(getattr(each, "value", each)).lower() for each in words):
        if word not in (*_OPTIONS, "true"):
            refuse_unknown("FSDP", word, _OPTIONS)


def translate(fields: Mapping[str, Any]) -> Translation:
    """Translate a Trainer's ``fsdp_config``, or the fields of Accelerate's plugin or file."""
    result = Translation("FSDP")
    for key, value in fields.items():
        name = key.removeprefix("fsdp_")
        if name.startswith("_"):
            continue
        if name not in _KNOWN:
            refuse_unknown("FSDP", key, _KNOWN)
        if name in _XLA and value:
            refuse_key("FSDP", key, value, "it runs on CUDA and on CPUs. Remove it")
        if name == "ignored_modules" and value:
            if isinstance(value, str):
                refuse_key("FSDP", key, value, "give the modules themselves, or use --ignore NAME")
            result.settings["ignore"] = tuple(p for module in value for p in module.parameters())
        if name == "mixed_precision_policy" and value is not None:
            weights, sums = (_dtype(value, each) for each in ("param_dtype", "reduce_dtype"))
            result.precision = _PRECISIONS.get(weights)
            if sums == torch.float32:
                result.settings["gradients"] = "fp32"
    return result


def _dtype(policy: Any, name: str) -> Any:
    """A policy is one of torch's two classes, a dict of their fields, or the name of one dtype."""
    if isinstance(policy, str):
        found: Any = policy
    else:
        found = policy.get(name) if isinstance(policy, Mapping) else getattr(policy, name)
    short = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
    return getattr(torch, short.get(found, found), None) if isinstance(found, str) else found
