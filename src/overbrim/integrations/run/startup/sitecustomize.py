"""Python runs this as each process starts. It imports nothing heavy until the program does."""

from __future__ import annotations

import atexit
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_MARKER = "OVERBRIM_RUN_MARKER"
# FSDP, and the keys of ``patches.BY_MODULE``, which cannot be imported this early.
WATCHED = (
    "accelerate.accelerator",
    "accelerate.commands.launch",
    "deepspeed",
    "diffusers.models.modeling_utils",
    "diffusers.training_utils",
    "transformers.modeling_utils",
    "transformers.trainer",
    "transformers.training_args",
    "torch.distributed.fsdp",
)


class _PatchingFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in WATCHED:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if find_spec("overbrim") is None:  # It was run from a checkout, in another folder.
            sys.path.append(os.path.abspath(os.path.join(_HERE, *[".."] * 4)))
        if module.__name__.startswith("torch."):  # Overbrim's own imports may be under way.
            _refuse_fsdp(module)
            return
        from overbrim.integrations.run.patches import BY_MODULE

        BY_MODULE[module.__name__](module)


def _refuse_fsdp(fsdp: Any) -> None:
    def refuse(*args: Any, **kwargs: Any) -> None:
        from overbrim.integrations import frameworks

        frameworks.refuse_backend("FSDP")

    vars(refuse).update(vars(fsdp.fully_shard))  # torch looks up its `state`.
    fsdp.fully_shard = fsdp.FullyShardedDataParallel.__init__ = refuse


def _report_at_exit() -> None:
    """The outermost Python process speaks for all that it starts, such as a launcher's ranks."""
    pid = os.getpid()
    folder = os.environ.get("TMPDIR") or "/tmp"
    marker = os.environ[_MARKER] = os.path.join(folder, f"overbrim-run-{os.urandom(8).hex()}")

    def report() -> None:
        if os.getpid() != pid:
            return
        if os.path.exists(marker):
            os.unlink(marker)
        elif not hasattr(sys, "last_value"):  # A traceback says more.
            print(
                "overbrim: this program gave no model to an Accelerator or a Trainer, so "
                "`overbrim run` prepared nothing. For a loop of your own, call overbrim.prepare.",
                file=sys.stderr,
            )

    atexit.register(report)


def _run_hidden_sitecustomize() -> None:
    spec = PathFinder.find_spec("sitecustomize", [p for p in sys.path if p != _HERE])
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = hidden = module_from_spec(spec)
        spec.loader.exec_module(hidden)


# Another such file that runs the one it hides, as that of `overbrim compat` does, comes back here.
_installed = any(type(finder).__name__ == _PatchingFinder.__name__ for finder in sys.meta_path)
if __name__ == "sitecustomize" and not _installed:
    sys.meta_path.insert(0, _PatchingFinder())
    if _MARKER not in os.environ:
        _report_at_exit()
    _run_hidden_sitecustomize()
