"""The decorators and the launcher of ``colossalai.testing``."""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.multiprocessing

from overbrim.compat.devices import get_accelerator
from overbrim.compat.options import later_keywords
from overbrim.compat.utils import free_port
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


@later_keywords(func="fn")
def spawn(fn: _Function, nprocs: int = 1, **kwargs: Any) -> None:
    """Call ``fn(rank, world_size=, port=, **kwargs)`` in each of ``nprocs`` new processes.

    It waits for them all. If one fails, it ends the others and raises that error.

        def run(rank, world_size, port): ...
        spawn(run, 2)
    """
    bound = functools.partial(fn, world_size=nprocs, port=free_port(), **kwargs)
    torch.multiprocessing.spawn(bound, nprocs=nprocs)


@contextmanager
def clear_cache_before_run() -> Iterator[None]:
    """Return a decorator that first frees unused memory, and resets the peak readings."""
    gc.collect()
    get_accelerator().empty_cache()
    get_accelerator().reset_peak_memory_stats()
    yield


def check_state_dict_equal(
    d1: Any, d2: Any, ignore_device: bool = True, ignore_dtype: bool = False
) -> None:
    """Raise ``AssertionError`` unless two state dicts agree, their tensors within 1e-3.

    check_state_dict_equal(model.state_dict(), loaded.state_dict())
    """

    def check(a: Any, b: Any, at: str) -> None:
        if isinstance(a, torch.Tensor):
            options = {"check_device": not ignore_device, "check_dtype": not ignore_dtype}
            torch.testing.assert_close(
                a, b, rtol=1e-3, atol=1e-3, msg=lambda text: f"At {at}: {text}", **options
            )
        elif isinstance(a, Mapping) and isinstance(b, Mapping):
            if apart := a.keys() ^ b.keys():
                raise AssertionError(f"At {at}, only one has {sorted(map(str, apart))}.")
            for key in a:
                check(a[key], b[key], f"{at}[{key!r}]")
        elif isinstance(a, list | tuple) and isinstance(b, list | tuple):
            check(dict(enumerate(a)), dict(enumerate(b)), at)
        elif a != b:
            raise AssertionError(f"At {at}: {a!r} is not {b!r}.")

    check(d1, d2, "state_dict")
