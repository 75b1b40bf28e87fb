"""What to use in place of a ColossalAI name that is missing."""

from __future__ import annotations

import difflib
import re

from overbrim.compat.names import MODULES

_BOOSTER = "Use Booster(plugin=GeminiPlugin()) and booster.boost, or overbrim.prepare."
# The first pattern that is found in the path decides.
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


def missing_name_message(path: str) -> str:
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
