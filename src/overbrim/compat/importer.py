"""Makes the ``colossalai`` modules. Every path and name imports, whether supported or not."""

from __future__ import annotations

import importlib
import os
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

from overbrim.compat.names import MODULES, source_of
from overbrim.compat.unsupported import refuse_name, stand_in

# Programs keep their own hook modules here, and import their neighbours relatively.
_OPEN_PACKAGE = "colossalai.engine.ophooks"
# Programs check it before they use the Booster.
_VERSION = "0.5.0"


def spec_of(name: str) -> ModuleSpec:
    """All of ours are packages, so that any path below them imports too."""
    ours = ModuleSpec(name, _Loader(), origin="overbrim.compat", is_package=True)
    return _programs_own(name) or ours


def _programs_own(name: str) -> ModuleSpec | None:
    if name in MODULES or not name.startswith(f"{_OPEN_PACKAGE}."):
        return None
    return PathFinder.find_spec(name, [os.path.join(os.getcwd(), *name.split(".")[:-1])])


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        path = f"{self.__name__}.{name}"
        if path in MODULES or _programs_own(path):
            return importlib.import_module(path)
        if (source := source_of(self.__name__, name)) is None:
            return vars(self).setdefault(name, stand_in(self.__name__, name))
        value = getattr(importlib.import_module(f"overbrim.compat.{source}"), name)
        return vars(self).setdefault(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Some of ColossalAI's functions, such as ``initialize``, have their module's name."""
        refuse_name(self.__name__)


class _Loader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__all__"] = list(MODULES.get(module.__name__, ()))
        if module.__name__ in ("colossalai", "colossalai.version"):
            vars(module)["__version__"] = _VERSION
