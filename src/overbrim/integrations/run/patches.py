"""What ``overbrim run`` changes in each module of another library, right after its import."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from overbrim.integrations import first_call, stock_loaders, unclaimed
from overbrim.integrations.backends import launch_variables
from overbrim.integrations.run import backend_patches
from overbrim.integrations.run.backend_patches import before
from overbrim.integrations.run.substitution import substitute
from overbrim.ops.attention import varlen


def _load_lazily(replacements: list[stock_loaders.Replacement]) -> None:
    for owner, name, value in replacements:
        setattr(owner, name, value)
    _load_whole_for_wrappers()


@functools.cache
def _load_whole_for_wrappers() -> None:
    """DDP hooks the parameters that it is given, and would not follow them out of laziness."""

    def load(wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        first_call.cancel(module)
        unclaimed.load_whole(module)

    for wrapper in (nn.parallel.DistributedDataParallel, nn.DataParallel):
        before(wrapper, "__init__", load)


def _accelerator(module: Any) -> None:
    substitute(module.Accelerator, "overbrim.integrations.accelerate", "Accelerator")
    backend_patches.accelerate_state(module)


def _modeling(module: Any) -> None:
    _load_lazily(stock_loaders.for_transformers())
    # With FSDP's variables set, all ranks but the first would load no weights.
    before(module.PreTrainedModel, "__init__", launch_variables.hide)
    varlen.register()


BY_MODULE: dict[str, Callable[[Any], None]] = {
    "accelerate.accelerator": _accelerator,
    "accelerate.commands.launch": backend_patches.accelerate_launch,
    "deepspeed": backend_patches.deepspeed,
    "diffusers.models.modeling_utils": lambda _: _load_lazily(stock_loaders.for_diffusers()),
    "diffusers.training_utils": lambda module: substitute(
        module.EMAModel, "overbrim.integrations.diffusers", "EMAModel"
    ),
    "transformers.integrations.deepspeed": backend_patches.transformers_deepspeed,
    "transformers.modeling_utils": _modeling,
    "transformers.trainer": lambda module: substitute(
        module.Trainer, "overbrim.integrations.transformers", "Trainer"
    ),
    "transformers.training_args": backend_patches.training_arguments,
}
