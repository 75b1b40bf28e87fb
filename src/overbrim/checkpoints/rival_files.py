"""Older files in a folder that a loader could take in place of the ones just saved.

Weights lie in a folder as safetensors or as a pickle, whole or behind an index. Transformers,
diffusers, Accelerate and ColossalAI each look for these four in another order, so only one may be
left. The others are renamed and not removed, since they may be the only copy of another model.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from overbrim.checkpoints import huggingface
from overbrim.checkpoints.shards import is_index, read_index
from overbrim.checkpoints.staging import sync
from overbrim.errors import InvalidInput

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
OPTIMIZER_FILES = ("optimizer.safetensors", "pytorch_optim.bin")
_FAMILIES = (
    MODEL_FILES,
    OPTIMIZER_FILES,
    ("adapter_model.safetensors", "adapter_model.bin"),
    (f"{huggingface.DIFFUSERS_STEM}.safetensors", f"{huggingface.DIFFUSERS_STEM}.bin"),
)


def with_variant(name: str, variant: str | None) -> str:
    """Transformers' variant, which ColossalAI calls a prefix, goes before the last suffix."""
    stem, suffix = os.path.splitext(name)
    return f"{stem}.{variant}{suffix}" if variant else name


def set_rivals_aside(folder: Path, written: Collection[str], variant: str | None = None) -> None:
    """Rename the rivals of the ``written`` files, which are complete and in ``folder``."""
    for family in _FAMILIES:
        names = {
            with_variant(name + end, variant) for name in family for end in ("", ".index.json")
        }
        for rival in names.difference(written) if names.intersection(written) else ():
            for name in dict.fromkeys([rival, *_shards_of(folder / rival)]):
                if name not in written:
                    set_aside(folder / name)


def set_aside(path: Path) -> None:
    """Add ``.old`` to the name of a file, if there is one."""
    if path.is_file():
        path.replace(path.with_name(f"{path.name}.old"))
        sync(path.parent)


def _shards_of(index: Path) -> list[str]:
    """Return the files beside an index that it lists. Some servers load every one they find."""
    with suppress(InvalidInput):
        names = read_index(index)[0].values() if is_index(index) else ()
        return [name for name in names if Path(name).name == name]
    return []
