"""Python runs this as each process starts. It imports nothing heavy until ``colossalai`` is."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec

_HERE = os.path.dirname(os.path.abspath(__file__))


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "colossalai":
            return None
        if find_spec("overbrim") is None:  # It was run from a checkout, in another folder.
            sys.path.append(os.path.abspath(os.path.join(_HERE, "..", "..", "..")))
        from overbrim.compat.importer import spec_of

        return spec_of(name)


def _run_hidden_sitecustomize() -> None:
    elsewhere = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_hidden_sitecustomize()
