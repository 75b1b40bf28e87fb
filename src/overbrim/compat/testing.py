"""The decorators and the launcher of ``colossalai.testing``."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch.multiprocessing

from overbrim.compat.distributed.initialize import free_port
from overbrim.errors import InvalidInput

_Function = Callable[..., Any]


def parameterize(
    name: str | None = None, values: Iterable[Any] = (), *, argument: str | None = None
) -> Callable[[_Function], _Function]:
    """Make one call run the function once for each value. ``argument`` is ``name`` too.

    Without either it raises ``InvalidInput``.

        @parameterize("policy", ["cpu", "cuda"])
        def check_training(policy): ...
    """
    if (key := name or argument) is None:
        raise InvalidInput("parameterize needs the name of an argument.")
    values = list(values)

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def run_all(*args: Any, **kwargs: Any) -> None:
            for value in values:
                function(*args, **{key: value} | kwargs)

        # pytest would take the argument for a fixture.
        signature = inspect.signature(function)
        rest = [each for each in signature.parameters.values() if each.name != key]
        vars(run_all)["__signature__"] = signature.replace(parameters=rest)
        return run_all

    return decorate


def rerun_on_exception(
    exception_type: type[Exception] = Exception, pattern: str | None = None, max_try: int | None = 5
) -> Callable[[_Function], _Function]:
    """Try again while a line of the error matches ``pattern``; without end if ``max_try=None``.

    It returns a decorator, which catches only ``exception_type`` and raises the last error.

        @rerun_on_exception(OSError, pattern=".*busy", max_try=3)
        def test_saving(): ...
    """

    def matches(error: Exception) -> bool:
        return pattern is None or any(re.match(pattern, line) for line in str(error).split("\n"))

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            for attempt in itertools.count(1):
                try:
                    return function(*args, **kwargs)
                except exception_type as error:
                    if not matches(error) or (max_try is not None and attempt >= max_try):
                        raise

        return run

    return decorate


def rerun_if_address_is_in_use() -> Callable[[_Function], _Function]:
    """Return a decorator that tries up to five times while the port is taken."""
    return rerun_on_exception(pattern="(?i).*address already in use")


def spawn(fn: _Function, nprocs: int = 1, **kwargs: Any) -> None:
    """Call ``fn(rank, world_size=, port=, **kwargs)`` in each of ``nprocs`` new processes.

    It waits for them all. If one fails, it ends the others and raises that error.

        def run(rank, world_size, port): ...
        spawn(run, 2)
    """
    bound = functools.partial(fn, world_size=nprocs, port=free_port(), **kwargs)
    torch.multiprocessing.spawn(bound, nprocs=nprocs)
