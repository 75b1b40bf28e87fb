"""Stand-ins for the names that Overbrim lacks. They import, and any use says what to do instead."""

from __future__ import annotations

import difflib
import re
from abc import ABCMeta
from typing import Any, NoReturn

from overbrim.compat.names import MODULES
from overbrim.compat.options import refuse
from overbrim.errors import Unsupported


class StandIn(ABCMeta):
    """Its instances are classes, so programs can subclass them and name them in annotations.

    It is an ``ABCMeta`` so that a subclass may have abstract bases too.
    """

    _path: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_name(cls._path)

    def __getattr__(cls, name: str) -> NoReturn:
        # typing and inspect probe for private names, and dataclasses for a subclass's fields.
        if name.startswith("_") or "_path" not in vars(cls):
            raise AttributeError(name)
        refuse_name(f"{cls._path}.{name}")

    def __bool__(cls) -> NoReturn:
        """The name may be a flag, which must not pass for True."""
        refuse_name(cls._path)


def stand_in(module: str, name: str) -> StandIn:
    return StandIn(name, (), {"__module__": module, "_path": f"{module}.{name}"})


# What to use in place of an unsupported name. The first pattern that is found in its path decides.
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
    r"": "Use Booster(plugin=GeminiPlugin()) and booster.boost, or overbrim.prepare.",
}


def refuse_name(path: str) -> NoReturn:
    """Raise ``Unsupported`` for a use of the dotted name ``path``."""
    if re.match(r"colossalai\.(legacy\.)?(shardformer|pipeline)\b", path):
        refuse(path)
    module, _, name = path.rpartition(".")
    advice = next(text for pattern, text in _ADVICE.items() if re.search(pattern, path))
    if similar := difflib.get_close_matches(name, MODULES.get(module, ()), n=1, cutoff=0.85):
        advice = f"Did you mean {similar[0]}? {advice}"
    raise Unsupported(
        f"{path} is outside the ColossalAI interface that Overbrim supports. {advice} "
        "Overbrim's docs/colossalai.md lists the supported names."
    )
