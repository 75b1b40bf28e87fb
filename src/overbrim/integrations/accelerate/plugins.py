"""Take the DeepSpeed and FSDP plugins out of an Accelerator's arguments."""

from __future__ import annotations

import copy
from typing import Any

from accelerate.state import AcceleratorState

from overbrim.errors import Unsupported
from overbrim.integrations.backends import launch_variables
from overbrim.integrations.backends.translation import refuse_backend

_REFUSED = ("megatron_lm_plugin", "torch_tp_plugin", "parallelism_config")


def take(options: dict[str, Any]) -> tuple[Any, Any]:
    """Remove and return the DeepSpeed and FSDP plugins, or None for each that is not asked for.

    As in Accelerate, an Accelerator that names none has those of the launcher or of an earlier one.
    """
    for name in filter(options.get, _REFUSED):
        refuse_backend(name)
    one, several = options.pop("deepspeed_plugin", None), options.pop("deepspeed_plugins", None)
    deepspeed_plugin, fsdp_plugin = one or several, options.pop("fsdp_plugin", None)
    if isinstance(deepspeed_plugin, dict):
        raise Unsupported(
            "Overbrim's Accelerator does not support several DeepSpeed plugins. Give only that of "
            "the model that trains: frozen models need none."
        )
    launched = launch_variables.plugins()
    if deepspeed_plugin or fsdp_plugin:
        return deepspeed_plugin, fsdp_plugin
    return AcceleratorState._shared_state.get(launch_variables.SHOWN) or launched[0], launched[1]


class _State(AcceleratorState):
    deepspeed_plugin = property(launch_variables.shown_plugin)


def show(state: Any, deepspeed_plugin: Any, fsdp_plugin: Any) -> None:
    """Put the plugins where programs read and edit them.

    They show stage 0 and no FSDP version, or TRL would gather weights through those libraries.
    """
    if fsdp_plugin is not None:
        state.fsdp_plugin = copy.copy(fsdp_plugin)
        state.fsdp_plugin.fsdp_version = None
    if deepspeed_plugin is not None:
        vars(state)[launch_variables.SHOWN] = shown = copy.copy(deepspeed_plugin)
        shown.zero_stage, shown.zero3_init_flag = 0, False
        state.__class__ = _State
