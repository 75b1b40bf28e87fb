"""Put a class of ours beneath a program's own subclasses of a stock class."""

from __future__ import annotations

import functools
from typing import Any


@functools.cache
def with_base(cls: Any, ours: type) -> type:
    """Return a subclass of both, under the name of ``cls``.

    ``ours`` derives from the same stock class, and comes right before it in the order of methods.
    So the program's overrides run first, and reach ours by ``super()``.
    """
    if issubclass(cls, ours):
        return cls
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (ours,) if issubclass(ours, cls) else (cls, ours), names)
