"""Find the engine, the module and the optimizer behind what ``Booster.boost`` returned."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NoReturn

from torch import nn
from torch.optim import Optimizer

from overbrim.compat.gemini.model import ZeroDDP
from overbrim.compat.gemini.optimizer import ZeroOptimizer
from overbrim.compat.wrappers import ModelWrapper, OptimizerWrapper
from overbrim.engine import Engine, PreparedOptimizer, engine_of, is_prepared
from overbrim.errors import InvalidInput


def refuse_unboosted(given: object) -> NoReturn:
    raise InvalidInput(f"Pass what booster.boost returned, not the {type(given).__name__}.")


def engine_behind(model: nn.Module) -> Engine:
    return engine_of(model, "Booster") if is_prepared(model) else refuse_unboosted(model)


def prepared_optimizer(optimizer: object) -> PreparedOptimizer:
    inner = optimizer.optim if isinstance(optimizer, OptimizerWrapper) else optimizer
    return inner if isinstance(inner, PreparedOptimizer) else refuse_unboosted(optimizer)


@contextmanager
def as_weights(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the module itself. Between backward and the step, Gemini's read as gradients."""
    with model.as_grads.suspended() if isinstance(model, ZeroDDP) else nullcontext():
        yield model.module if isinstance(model, ModelWrapper) else model


def weights_of(optimizer: Optimizer) -> AbstractContextManager[object]:
    return as_weights(optimizer.module) if isinstance(optimizer, ZeroOptimizer) else nullcontext()


def no_sync(
    model: nn.Module | None = None, optimizer: Optimizer | None = None
) -> AbstractContextManager[None]:
    """Return a context in which gradients stay on this rank, as far as the budget allows.

    Except under Gemini, ``.grad`` is then the rank's own, until a backward outside it or a step.
    """
    engine = prepared_optimizer(optimizer).engine if model is None else engine_behind(model)
    return engine.no_sync()
