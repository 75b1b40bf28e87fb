"""The variables by which ``accelerate launch``, or a framework, asks for DeepSpeed or FSDP.

Libraries look at them to choose their code for those back ends. So they get a prefix here, under
which only Overbrim finds them, in this process and in those that it starts.
"""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from overbrim.integrations.backends.translation import read_config, refuse_backend

SHOWN = "overbrim_deepspeed_plugin"  # An attribute of Accelerate's shared state.
LAUNCHER = "OVERBRIM_DEEPSPEED"  # Set by our ``deepspeed`` command.
_PREFIX = "OVERBRIM_"
_DEEPSPEED, _FSDP = "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP"
_HIDDEN = (_DEEPSPEED, "ACCELERATE_DEEPSPEED_", _FSDP)
_REFUSED = {
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism_config",
}


def _is_set(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("true", "1")


def hide(*args: Any, **kwargs: Any) -> None:
    """Rename the variables that are set now. It takes any arguments, to run before other calls."""
    for name in [name for name in os.environ if name.startswith(_HIDDEN)]:
        os.environ[_PREFIX + name] = os.environ.pop(name)


def shown() -> AbstractContextManager[Any]:
    """Inside the block, the variables have their own names too. One that is set anew wins."""
    prefixed = tuple(_PREFIX + name for name in _HIDDEN)
    own = {k.removeprefix(_PREFIX): v for k, v in os.environ.items() if k.startswith(prefixed)}
    return patch.dict(os.environ, own | dict(os.environ))


def plugins() -> tuple[Any, Any]:
    """Return Accelerate's DeepSpeed and FSDP plugins that the variables describe, or None."""
    for variable in filter(_is_set, _REFUSED):
        refuse_backend(f"{_REFUSED[variable]}, which accelerate launch was told to use")
    hide()
    if not (_is_set(_PREFIX + _DEEPSPEED) or _is_set(_PREFIX + _FSDP)):
        return None, None
    from accelerate import DeepSpeedPlugin, FullyShardedDataParallelPlugin

    # FSDP's plugin would look for a GPU to share the first rank's weights through.
    unshared = dict.fromkeys(("FSDP_SYNC_MODULE_STATES", "FSDP_CPU_RAM_EFFICIENT_LOADING"), "false")
    with shown(), patch.dict(os.environ, unshared):
        file = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
        if _is_set(_DEEPSPEED):
            return DeepSpeedPlugin(None if file == "none" else with_zero(file)), None
        return None, FullyShardedDataParallelPlugin()


def shown_plugin(state: Any) -> Any:
    """Stands in for ``AcceleratorState.deepspeed_plugin``, which is None unless DeepSpeed runs."""
    return vars(state).get(SHOWN)


def with_zero(source: Any) -> dict[str, Any]:
    """Return a config with the section that ``DeepSpeedPlugin`` insists on."""
    fields = dict(read_config("DeepSpeed", source))
    if not isinstance(fields.get("zero_optimization"), dict):
        fields["zero_optimization"] = {}
    return fields
