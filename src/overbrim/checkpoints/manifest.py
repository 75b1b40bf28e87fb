"""The one file whose replacement commits a checkpoint. It lists the others, with checksums."""

from __future__ import annotations

import dataclasses
import json
import re
import shutil
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from overbrim.checkpoints.staging import Staging, exclusive, sync
from overbrim.errors import CheckpointError

NAME = "overbrim-checkpoint.json"
FORMAT, VERSION = "overbrim-checkpoint", 1
_DATA = re.compile(r"overbrim-data-[0-9a-f]{16}")
_FILE = re.compile(r"rank-\d+(\.json|-\d+\.safetensors)")


def data_name(token: str) -> str:
    return f"overbrim-data-{token}"


def metadata_name(rank: int) -> str:
    return f"rank-{rank:05}.json"


def tensors_name(rank: int, number: int) -> str:
    return f"rank-{rank:05}-{number}.safetensors"


def damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint is damaged: {path} {problem}. Copy it again, or load an earlier one."
    )


@dataclass(frozen=True, kw_only=True)
class Manifest:
    data: str
    ranks: int
    block_bytes: int
    # For each file in the data folder: its "bytes", and the "crc32" of each block.
    files: Mapping[str, Mapping[str, Any]]

    def encode(self) -> bytes:
        fields = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        checksum = zlib.crc32(json.dumps(fields).encode())
        return (json.dumps(fields | {"crc32": checksum}) + "\n").encode()

    @staticmethod
    def read(folder: Path) -> Manifest:
        path = folder / NAME
        if not path.is_file():
            raise CheckpointError(
                f"There is no checkpoint at {folder}: {_describe_mistake(folder)}"
            )
        text = path.read_bytes()
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            raise damaged(path, "is cut short, or is not JSON") from None
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise damaged(path, "is not the manifest of an Overbrim checkpoint")
        if isinstance(version := fields.get("version"), int) and version > VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, but this Overbrim reads up to version "
                f"{VERSION}. Upgrade Overbrim."
            )
        found: dict[str, Any] = {f.name: fields.get(f.name) for f in dataclasses.fields(Manifest)}
        manifest = Manifest(**found)
        if manifest.encode() != text:
            raise damaged(path, "does not match its checksum")
        if not _DATA.fullmatch(manifest.data) or not all(map(_FILE.fullmatch, manifest.files)):
            raise damaged(path, "lists files that are no part of a checkpoint")
        return manifest


def _describe_mistake(folder: Path) -> str:
    if not folder.exists():
        return "it does not exist. Check the path."
    if not folder.is_dir():
        return (
            "it is a file, and overbrim.save writes a folder. For a file from torch.save, use "
            "model.load_state_dict(torch.load(...))."
        )
    if (folder / ".metadata").exists():
        return (
            "it was written by torch.distributed.checkpoint itself, whose metadata is a pickle. "
            "If you trust it, load it with that package before prepare."
        )
    if (folder / "config.json").exists() or any(folder.glob("*.safetensors")):
        return (
            "it holds exported weights. Read them with overbrim.from_pretrained, or with "
            "safetensors and model.load_state_dict."
        )
    return f"it has no {NAME}. Give a folder that overbrim.save has finished writing."


def commit(staging: Staging, manifest: Manifest) -> None:
    """Until the last rename the old checkpoint is whole, and from then on the new one is."""
    new, target = staging.new, staging.target
    (new / NAME).write_bytes(manifest.encode())
    sync(new / NAME)
    sync(new / manifest.data)
    if staging.become_target():
        return
    with exclusive(target):
        (new / manifest.data).rename(target / manifest.data)
        sync(target)
        (new / NAME).replace(target / NAME)
        sync(target)
        _remove_data(target, keep=manifest.data)


def remove_orphans(folder: Path) -> None:
    """Free the space of data that a save, killed as it committed, left without a manifest."""
    with suppress(OSError, CheckpointError), exclusive(folder):
        _remove_data(folder, keep=Manifest.read(folder).data)


def _remove_data(folder: Path, keep: str) -> None:
    for found in folder.iterdir():
        if _DATA.fullmatch(found.name) and found.name != keep:
            shutil.rmtree(found, ignore_errors=True)
