"""Makes the ``colossalai`` modules from the table of names, and explains a missing name."""

from __future__ import annotations

import difflib
import importlib
import os
import re
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

from overbrim.compat.names import MODULES
from overbrim.compat.options import refuse

# Programs keep their own hook modules here, and import their neighbours relatively.
_OPEN_PACKAGE = "colossalai.engine.ophooks"
# Programs check it before they use the Booster.
_VERSION = "0.5.0"


def spec_of(name: str) -> ModuleSpec | None:
    """All are packages, so that ``from x import unknown`` ends here too, with our message."""
    if name in MODULES or _is_model_parallel(name):
        return ModuleSpec(name, _Loader(), origin="overbrim.compat", is_package=True)
    if name.startswith(f"{_OPEN_PACKAGE}."):
        folder = os.path.join(os.getcwd(), *name.split(".")[:-1])
        if (spec := PathFinder.find_spec(name, [folder])) is not None:
            return spec
    # Not ModuleNotFoundError: a ``from`` import would swallow that one.
    raise ImportError(_missing_name_message(name), name=name)


class _Loader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__all__"] = list(MODULES.get(module.__name__, ()))
        vars(module)["__getattr__"] = partial(_resolve, module)
        if module.__name__ == "colossalai":
            vars(module)["__version__"] = _VERSION


def _resolve(module: ModuleType, name: str) -> Any:
    path = f"{module.__name__}.{name}"
    if _is_model_parallel(module.__name__):
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(module).setdefault(name, _Refusing(name, (), {"__module__": module.__name__}))
    if (source := MODULES[module.__name__].get(name)) is not None:
        vars(module)[name] = getattr(importlib.import_module(f"overbrim.compat.{source}"), name)
        return vars(module)[name]
    if path in MODULES or _is_model_parallel(path):
        return importlib.import_module(path)
    raise AttributeError(_missing_name_message(path))


# Every name in these packages imports, and any use of one raises.
_MODEL_PARALLEL = ("shardformer", "pipeline")


def _is_model_parallel(module: str) -> bool:
    return module.partition(".")[2].partition(".")[0] in _MODEL_PARALLEL


class _Refusing(type):
    """Its instances are classes, so programs can subclass them and name them in annotations."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(f"{cls.__module__}.{cls.__name__}")

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):  # typing, inspect and dataclasses probe for such names.
            raise AttributeError(name)
        refuse(f"{cls.__module__}.{cls.__name__}.{name}")


_BOOSTER = "Use Booster(plugin=GeminiPlugin()) and booster.boost, or overbrim.prepare."
# What to use in place of a missing name. The first pattern that is found in its path decides.
_ADVICE = {
    r"(?i)moe": "There is no expert parallelism. GeminiPlugin shards experts like other weights.",
    r"lr_scheduler|LR$": "Use torch.optim.lr_scheduler, CosineAnnealingWarmupLR or LinearWarmupLR.",
    r"checkpoint_io|(save|load)_checkpoint|safetensors": (
        "Use the Booster's save_model, save_optimizer, load_model and load_optimizer."
    ),
    r"mixed_precision|\.amp\b": "Use Booster(mixed_precision='bf16'), or a plugin's precision.",
    r"(?i)quantiz|fp8": "Use enable_lora with a BnbQuantizationConfig, or a plugin's use_fp8.",
    r"\.nn\.optimizer|Adam|Lamb|Lars|SGD": "Use HybridAdam, or a class of torch.optim.",
    r"\.booster\.plugin": (
        "The plugins are GeminiPlugin, LowLevelZeroPlugin, TorchDDPPlugin, TorchFSDPPlugin and "
        "HybridParallelPlugin."
    ),
    r"\.kernel|\.nn\b": "Use the layers of torch.nn. Overbrim compiles the repeated blocks itself.",
    r"\.inference": "Overbrim only trains. Save with booster.save_model, and serve those files.",
    r"\.cluster|\.core\b|\.context|\.device|\.tensor": (
        "Use colossalai.cluster.DistCoordinator for ranks, and torch.distributed for groups."
    ),
    r"launch_from": "Use launch_from_torch under torchrun, or pass the ranks to launch.",
    r"\.testing": "Use torch.testing and pytest.",
    r"\.accelerator": "Use get_accelerator(), which has the functions of torch.cuda.",
    r"(?i)memory|timer|profil": "Use overbrim.stats, overbrim.report or torch.profiler.",
    r"\.legacy": f"Try the same path without 'legacy'. {_BOOSTER}",
    r"": _BOOSTER,
}


def _missing_name_message(path: str) -> str:
    return (
        f"{path} is outside the ColossalAI interface that Overbrim supports. {_advice(path)} "
        "Overbrim's docs/colossalai.md lists the supported names."
    )


def _advice(path: str) -> str:
    module, _, name = path.rpartition(".")
    if homes := [each for each, names in MODULES.items() if name in names]:
        return f"Import {name} from {min(homes, key=len)}."
    advice = next(text for pattern, text in _ADVICE.items() if re.search(pattern, path))
    similar = difflib.get_close_matches(name, MODULES.get(module, ()), n=1, cutoff=0.85)
    return f"Did you mean {similar[0]}? {advice}" if similar else advice
