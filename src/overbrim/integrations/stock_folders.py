"""Find the state in a folder of the stock Trainer or Accelerator, whichever backend wrote it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from torch import nn

from overbrim.checkpoints import collective_errors
from overbrim.engine import engine_behind
from overbrim.errors import CheckpointError

FROM_WEIGHTS = (
    "To start from the weights alone, load them into the model, as from_pretrained does, and "
    "train without resuming."
)
# DeepSpeed's folder under the Trainer. Elsewhere the program names it, so its files tell.
_DEEPSPEED, _DEEPSPEED_FILES = re.compile(r"global_step\d+(_universal)?"), "*_model_states.pt"
# FSDP without torch.distributed.checkpoint, XLA's FSDP, and SageMaker's model parallelism.
_PER_RANK = re.compile(
    r"(optimizer|pytorch_model_fsdp)(_\d+)?_rank\d+\.bin|rank\d+-of-\d+-optimizer\.pt"
    r"|optimizer\.pt_[\d_]+"
)


def numbered(name: str, index: int) -> str:
    """Return Accelerate's name for the file of the model or optimizer at ``index``."""
    stem, dot, suffix = name.partition(".")
    return f"{stem}_{index}{dot}{suffix}" if index else name


def optimizer_paths(folder: Path, index: int = 0) -> list[Path]:
    """Return where Accelerate puts an optimizer's state: whole, and sharded by FSDP."""
    return [folder / numbered("optimizer.bin", index), folder / f"optimizer_{index}"]


def fsdp_weight_paths(folder: Path, index: int = 0) -> list[Path]:
    """Return where Accelerate puts a model's weights under FSDP: whole, and sharded."""
    whole = numbered("pytorch_model_fsdp.bin", index)
    return [folder / whole, folder / f"pytorch_model_fsdp_{index}"]


def unreadable_paths(folder: Path) -> list[Path]:
    """Return the shards that only the backend that wrote them can put together."""
    return [
        path
        for path in sorted(folder.iterdir())
        if _PER_RANK.fullmatch(path.name)
        or _DEEPSPEED.fullmatch(path.name)
        or any(path.glob(_DEEPSPEED_FILES))
    ]


def newest(paths: Iterable[Path]) -> Path | None:
    """One run may have written over another's folder. Of equally new paths, return the first."""
    return max(filter(Path.exists, paths), key=lambda path: path.stat().st_mtime, default=None)


def refuse_unreadable(folder: Path, readable: Path | None = None) -> None:
    """Raise if the folder has such shards, unless ``readable`` state was written after them."""
    path = newest([*filter(None, [readable]), *unreadable_paths(folder)])
    if path is None or path == readable:
        return
    if path.is_dir():
        raise CheckpointError(
            f"{folder} has DeepSpeed's shards in {path.name}, which Overbrim cannot read. "
            f"{FROM_WEIGHTS} If it has no file of weights, its zero_to_fp32.py makes one."
        )
    raise CheckpointError(
        f"{path} is one rank's part of the state, which Overbrim cannot put together. Resume with "
        f"the backend that wrote it, and save with FSDP's FULL_STATE_DICT. {FROM_WEIGHTS}"
    )


def failing_together(source: object, models: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Raise one rank's error on all ranks. Collective; the block itself must run no collective."""
    engine = next(filter(None, map(engine_behind, models)), None)
    return collective_errors.failing_together(engine, "loading a checkpoint", f"load {source}")
