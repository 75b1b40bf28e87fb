"""Python runs this as each process starts. It imports nothing heavy until the program does."""

from __future__ import annotations

import atexit
import os
import re
import sys
from contextlib import nullcontext
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_MARKER = "OVERBRIM_RUN_MARKER"
_ASKS_FOR_DEEPSPEED = (
    "ACCELERATE_USE_DEEPSPEED",
    "OVERBRIM_ACCELERATE_USE_DEEPSPEED",
    "OVERBRIM_DEEPSPEED",
)
# The keys of ``patches.BY_MODULE``, which cannot be imported this early.
WATCHED = (
    "accelerate.accelerator",
    "accelerate.commands.launch",
    "deepspeed",
    "diffusers.models.modeling_utils",
    "diffusers.training_utils",
    "transformers.integrations.deepspeed",
    "transformers.modeling_utils",
    "transformers.trainer",
    "transformers.training_args",
)


class _PatchingFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in WATCHED and name not in _EARLY:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None and name == "deepspeed" and _asks_for_deepspeed():
            stand_in = os.path.join(os.path.dirname(_HERE), "deepspeed_stand_in.py")
            spec = spec_from_file_location(name, stand_in)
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
        if find_spec("overbrim") is None:  # It was run from a checkout, in another folder.
            sys.path.append(os.path.abspath(os.path.join(_HERE, *[".."] * 4)))
        self._loader.exec_module(module)
        if module.__name__ in _EARLY:
            _EARLY[module.__name__](module)
            return
        from overbrim.integrations.run.patches import BY_MODULE

        BY_MODULE[module.__name__](module)


def _asks_for_deepspeed() -> bool:
    return any(os.environ.get(name, "").lower() in ("true", "1") for name in _ASKS_FOR_DEEPSPEED)


def _refuse_fsdp(fsdp: Any) -> None:
    def refuse(*args: Any, **kwargs: Any) -> None:
        from overbrim.integrations.backends.translation import refuse_backend

        refuse_backend("a direct call of FSDP")

    vars(refuse).update(vars(fsdp.fully_shard))  # torch looks up its `state`.
    fsdp.fully_shard = fsdp.FullyShardedDataParallel.__init__ = refuse
    # Scripts for FSDP save inside this block. A prepared model's state dict is always whole.
    fsdp.FullyShardedDataParallel.state_dict_type = lambda *args, **kwargs: nullcontext()


def _check_flags_at_each_step(optimizers: Any) -> None:
    def check(optimizer: Any, args: Any, kwargs: Any) -> None:
        from overbrim.platform import run_flags

        run_flags.check_in_force(optimizer)

    if os.environ.get("OVERBRIM_RUN", "{}") != "{}":
        optimizers.register_optimizer_step_pre_hook(check)


def _excuse_deepspeed(versions: Any) -> None:
    """Frameworks require the package before they hand its config to the Trainer."""
    stock = versions.require_version

    def require_version(requirement: str, hint: str | None = None) -> None:
        if not re.match(r"deepspeed(?![\w-])", requirement):
            stock(requirement, hint)

    versions.require_version = require_version


# These modules are imported before Overbrim can be, or while it is.
_EARLY = {
    "torch.distributed.fsdp": _refuse_fsdp,
    "torch.optim.optimizer": _check_flags_at_each_step,
    "transformers.utils.versions": _excuse_deepspeed,
}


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
                "`overbrim run` prepared nothing. In a loop of your own, call overbrim.prepare.",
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
