"""What ``overbrim run`` changes in each module of another library, right after its import.

The module's package may be half imported, so Overbrim's subclasses are imported only when the
program makes an instance.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import nn

from overbrim.integrations import first_call, frameworks, stock_loaders, unclaimed
from overbrim.ops.attention import varlen


def _substitute(stock: Any, module_name: str, class_name: str) -> None:
    """Make every instance of ``stock``, or of a subclass, one of our class too."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        ours = getattr(importlib.import_module(module_name), class_name)
        return object.__new__(frameworks.with_base(cls, ours))

    new.__wrapped__ = stock.__init__  # type: ignore[attr-defined]  # For inspect.signature.
    stock.__new__ = staticmethod(new)


def _before(owner: Any, name: str, check: Callable[..., None]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return stock(*args, **kwargs)

    setattr(owner, name, checked)


def _refuse_deepspeed(*args: Any, **kwargs: Any) -> None:
    frameworks.refuse_backend("DeepSpeed")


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
        _before(wrapper, "__init__", load)


def _accelerator(module: Any) -> None:
    _substitute(module.Accelerator, "overbrim.integrations.accelerate", "Accelerator")
    _before(module.DeepSpeedPlugin, "__post_init__", _refuse_deepspeed)


def _modeling(module: Any) -> None:
    _load_lazily(stock_loaders.for_transformers())
    varlen.register()


def _arguments(module: Any) -> None:
    def check(arguments: Any) -> None:  # Before Transformers looks for the package.
        frameworks.check_backend(vars(arguments))

    _before(module.TrainingArguments, "__post_init__", check)


BY_MODULE: dict[str, Callable[[Any], None]] = {
    "accelerate.accelerator": _accelerator,
    "accelerate.commands.launch": lambda m: _before(m, "deepspeed_launcher", _refuse_deepspeed),
    "deepspeed": lambda module: _before(module, "initialize", _refuse_deepspeed),
    "diffusers.models.modeling_utils": lambda _: _load_lazily(stock_loaders.for_diffusers()),
    "diffusers.training_utils": lambda module: _substitute(
        module.EMAModel, "overbrim.integrations.diffusers", "EMAModel"
    ),
    "transformers.modeling_utils": _modeling,
    "transformers.trainer": lambda module: _substitute(
        module.Trainer, "overbrim.integrations.transformers", "Trainer"
    ),
    "transformers.training_args": _arguments,
}
