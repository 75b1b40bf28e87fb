"""The error for a program that asks for DeepSpeed, FSDP or the like."""

from __future__ import annotations

import os
from typing import Any, NoReturn

from overbrim.errors import Unsupported

_LAUNCH_VARIABLES = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism_config",
}
_OPTIONS = (
    *("deepspeed", "deepspeed_plugin", "deepspeed_plugins", "fsdp", "fsdp_plugin"),
    *("megatron_lm_plugin", "torch_tp_plugin", "parallelism_config"),
)


def refuse(what: str) -> NoReturn:
    raise Unsupported(
        f"Overbrim does not support {what}: it does the sharding and offloading itself, so remove "
        "that. To choose the plan, give `overbrim run` --state host (offloaded optimizer), "
        "--weights streamed (ZeRO-3, full shard), --disk-dir DIR (NVMe) or --device-memory SIZE, "
        "or set the same fields in overbrim_config. docs/migration.md has every key."
    )


def check_options(options: dict[str, Any]) -> None:
    """Check the arguments of a Trainer or an Accelerator, and what ``accelerate launch`` chose."""
    for name in filter(options.get, _OPTIONS):
        refuse(name)
    for variable, name in _LAUNCH_VARIABLES.items():
        if os.environ.get(variable, "").lower() == "true":
            refuse(f"{name}, which accelerate launch was told to use")
