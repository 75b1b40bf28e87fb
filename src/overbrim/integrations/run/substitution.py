"""Make every instance of a stock class one of Overbrim's subclass too."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from overbrim.integrations.frameworks import with_base


def substitute(stock: Any, module_name: str, class_name: str) -> None:
    """Our class is imported at the first instance: the stock package may be half imported now."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        ours = getattr(importlib.import_module(module_name), class_name)
        _catch_calls_by_name(stock, ours)
        return object.__new__(with_base(cls, ours))

    new.__wrapped__ = stock.__init__  # type: ignore[attr-defined]  # For inspect.signature.
    stock.__new__ = staticmethod(new)


@functools.cache
def _catch_calls_by_name(stock: type, ours: type) -> None:
    """Send a subclass's ``Stock.method(self)`` through our override, as ``super()`` would."""
    last = ours.__mro__[ours.__mro__.index(stock) - 1]
    for name, override in list(vars(last).items()):
        if inspect.isfunction(override) and inspect.isfunction(vars(stock).get(name)):
            entry, by_name = _routed(last, override, vars(stock)[name])
            setattr(last, name, entry)
            setattr(stock, name, by_name)


def _routed(
    ours: type, override: Callable[..., Any], original: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return a method for our class and one for the stock class, which run ``override`` once."""
    running = ContextVar[object]("running", default=None)

    @functools.wraps(override)
    def entry(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = running.set(self)
        try:
            return override(self, *args, **kwargs)
        finally:
            running.reset(token)

    @functools.wraps(original)
    def by_name(self: Any, *args: Any, **kwargs: Any) -> Any:
        skipped = isinstance(self, ours) and running.get() is not self
        return (entry if skipped else original)(self, *args, **kwargs)

    is_context = inspect.isgeneratorfunction(getattr(override, "__wrapped__", None))
    # A context manager's body runs after the call has returned, so its calls cannot be told apart.
    return (override, original) if is_context else (entry, by_name)
