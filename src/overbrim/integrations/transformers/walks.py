"""Spare the Trainer's walks over a model, where they keep the GPU waiting.

The Trainer reads each loss, so the GPU is idle from then until the next forward. With LoRA, an 8B
model has some 2,700 modules to walk.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from overbrim.platform.torch_private import internals

_PLAIN_TRAIN = (nn.Module.train, PreTrainedModel.train)


def _train_changes_nothing(model: nn.Module) -> bool:
    return all(
        module.training
        and type(module).train in _PLAIN_TRAIN
        and "train" not in vars(module)
        and not vars(module).get("_use_kernels")
        for module in internals.all_modules(model)
    )


@contextmanager
def answering_once(model: nn.Module, method: str, answer: Any) -> Iterator[None]:
    """Inside the block, the first call of a method gives ``answer``, if it has no arguments."""
    if method in vars(model):
        yield
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        del vars(model)[method]
        return getattr(model, method)(*args, **kwargs) if args or kwargs else answer

    vars(model)[method] = call
    try:
        yield
    finally:
        if vars(model).get(method) is call:
            del vars(model)[method]


@contextmanager
def skipping_needless_train(model: nn.Module) -> Iterator[None]:
    """The block begins with ``model.train()``. Skip that if the model is training already."""
    if _train_changes_nothing(model):
        with answering_once(model, "train", model):
            yield
    else:
        yield
