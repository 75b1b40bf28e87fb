"""Makes the ``colossalai`` modules from the table of names."""

from __future__ import annotations

import importlib
import os
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from overbrim.compat.advice import missing_name_message
from overbrim.compat.model_parallel import is_model_parallel, placeholder
from overbrim.compat.names import MODULES

# Programs keep their own hook modules here, and import their neighbours relatively.
_OPEN_PACKAGE = "colossalai.engine.ophooks"
# Programs check it before they use the Booster.
_VERSION = "0.5.0"


def spec_of(name: str) -> ModuleSpec | None:
    """All are packages, so that ``from x import unknown`` ends here too, with our message."""
    if name in MODULES or is_model_parallel(name):
        return ModuleSpec(name, _Loader(), origin="overbrim.compat", is_package=True)  # type: ignore[arg-type]
    if name.startswith(f"{_OPEN_PACKAGE}."):
        folder = os.path.join(os.getcwd(), *name.split(".")[:-1])
        if (spec := PathFinder.find_spec(name, [folder])) is not None:
            return spec
    # Not ModuleNotFoundError: a ``from`` import would swallow that one.
    raise ImportError(missing_name_message(name), name=name)


class _Loader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__all__"] = list(MODULES.get(module.__name__, ()))
        vars(module)["__getattr__"] = partial(_resolve, module)
        if module.__name__ == "colossalai":
            vars(module)["__version__"] = _VERSION


def _resolve(module: ModuleType, name: str) -> Any:
    path = f"{module.__name__}.{name}"
    if is_model_parallel(module.__name__):
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(module).setdefault(name, placeholder(module.__name__, name))
    if (source := MODULES[module.__name__].get(name)) is not None:
        vars(module)[name] = getattr(importlib.import_module(f"overbrim.compat.{source}"), name)
        return vars(module)[name]
    if path in MODULES or is_model_parallel(path):
        return importlib.import_module(path)
    raise AttributeError(missing_name_message(path))
