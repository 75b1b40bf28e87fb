"""Moves a finished export into its folder, in place of any earlier one."""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Collection
from pathlib import Path

from overbrim.checkpoints import huggingface
from overbrim.checkpoints.rival_files import set_rivals_aside
from overbrim.checkpoints.shards import is_index
from overbrim.checkpoints.staging import Staging, exclusive, sync

SINGLE, INDEX = "{}.safetensors", "{}.safetensors.index.json"
_STEMS = ("model", huggingface.DIFFUSERS_STEM)
_SHARD = r"-\d{5}-of-\d{5}\.safetensors"
# A loader that finds none of these, and no index, takes the folder for empty.
_ENTRY_FILES = {*map(SINGLE.format, _STEMS), huggingface.ADAPTER_CONFIG}


def publish(
    staging: Staging, stale: Collection[str] | None = None, variant: str | None = None
) -> None:
    """Move the staged files into the target. A kill leaves the earlier files or the new ones.

    Earlier files that match a pattern in ``stale`` are removed: by default, an earlier export's.
    Weights of the same ``variant`` in another format are renamed.
    """
    new, target = staging.new, staging.target
    for path in new.rglob("*"):
        sync(path)
    if staging.become_target():
        return
    written = {path.relative_to(new) for path in new.rglob("*") if path.is_file()}
    with exclusive(target):
        changed = {name for name in written if not _same_config(new / name, target / name)}
        patterns = _export_patterns(set(map(str, written))) if stale is None else stale
        earlier = (n for n in os.listdir(target) if any(re.fullmatch(p, n) for p in patterns))
        changed |= set(map(Path, earlier)) - written
        if len(changed) == 1 or not staging.switch(changed):
            _replace_in_order(new, target, changed, written)
        for folder in {name.parent for name in written}:
            sync(target / folder)
            names = [name.name for name in written if name.parent == folder]
            set_rivals_aside(target / folder, names, variant)


def _same_config(new: Path, old: Path) -> bool:
    return new.suffix == ".json" and old.is_file() and filecmp.cmp(new, old, shallow=False)


def _export_patterns(written: Collection[str]) -> list[str]:
    """Return patterns for the files of an earlier whole model, if a whole model was written."""
    patterns = [r"generation_config\.json"] * ("config.json" in written)
    for stem in _STEMS:
        if SINGLE.format(stem) in written or INDEX.format(stem) in written:
            patterns += [stem + _SHARD, *(re.escape(form.format(stem)) for form in (SINGLE, INDEX))]
    return patterns


def _replace_in_order(new: Path, target: Path, names: set[Path], written: set[Path]) -> None:
    """One file takes one rename. With more, no loader finds a model until all are in place."""
    entries = {name for name in names | written if name.name in _ENTRY_FILES or is_index(name)}
    if len(names) > 1:
        names = names | entries
        for name in entries:
            (target / name).unlink(missing_ok=True)
    for batch in (names - entries, names & entries):
        sync(target)
        for name in batch:
            if name in written:
                (target / name).parent.mkdir(exist_ok=True)
                (new / name).replace(target / name)
            else:
                (target / name).unlink(missing_ok=True)
