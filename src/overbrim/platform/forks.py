"""Keep a forked process, such as a DataLoader worker, from tearing down what it inherited.

It has a copy of every object, but none of the threads, the CUDA context or the memory that was
kept out of forks. So a finalizer or destructor there may wait forever, abort, or unmap addresses
that now hold the child's own data.
"""

from __future__ import annotations

import ctypes
import gc
import os
import threading
import weakref

_parent_only = weakref.WeakValueDictionary[int, object]()
_forking = threading.local()


def never_free_in_children(owner: object) -> None:
    """Make forked processes leak ``owner``, and so all that it refers to."""
    _parent_only[id(owner)] = owner


def _hold() -> None:
    # Before the fork, since other libraries' handlers may start a collection ahead of ours.
    _forking.held = [reference() for reference in _parent_only.valuerefs()]


def _release() -> None:
    _forking.held = []


def _leak() -> None:
    if _forking.held:
        # A Python reference would go as the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_forking.held))
        # A dropped model may await the collector, with its finalizers and CUDA events.
        gc.freeze()


os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_leak)
