"""The saves and loads that a ``Booster`` and a ``CheckpointIO`` both have."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from pathlib import Path

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from overbrim.checkpoints.rival_files import MODEL_FILES, OPTIMIZER_FILES
from overbrim.compat.booster import loading, saving
from overbrim.compat.booster.boosted import (
    as_weights,
    engine_behind,
    prepared_optimizer,
    weights_of,
)
from overbrim.compat.booster.layout import ShardedLayout
from overbrim.compat.booster.tensor_files import map_file
from overbrim.compat.gemini.model import ZeroDDP
from overbrim.compat.wrappers import OptimizerWrapper
from overbrim.engine import PreparedOptimizer, is_prepared
from overbrim.errors import CheckpointError, InvalidInput

PathLike = str | os.PathLike[str]


class Files:
    """Every rank makes each call, and rank 0 writes."""

    def save_lora_as_pretrained(
        self, model: nn.Module, checkpoint: PathLike, use_safetensors: bool = False
    ) -> None:
        """Write the adapters to a folder that ``PeftModel.from_pretrained`` loads."""
        with as_weights(model) as module:
            saving.save_adapters(
                module, engine_behind(model), _path(checkpoint), safe=use_safetensors
            )

    def save_model(
        self,
        model: nn.Module,
        checkpoint: PathLike,
        shard: bool = False,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        size_per_shard: float = 1024,
        use_safetensors: bool = False,
        use_async: bool = False,
    ) -> None:
        """Write the masters to one file, or with ``shard`` to files of ``size_per_shard`` MiB.

        Those go in a folder, with a Transformers model's configs, and ``prefix`` in their names.
        ``use_async`` means safetensors, but the files are complete on return in any case. No tensor
        is distributed, so ``gather_dtensor`` has nothing to do.
        """
        safe = use_safetensors or use_async
        target = _destination(checkpoint, MODEL_FILES, safe, shard, prefix, size_per_shard)
        self._save_model(model, target)

    def _save_model(self, model: nn.Module, target: saving.Destination) -> None:
        with as_weights(model) as module:
            # ColossalAI's Gemini keeps peft's names, and its other plugins use the base model's.
            saving.save_model(module, engine_behind(model), target, not isinstance(model, ZeroDDP))

    def load_model(
        self,
        model: nn.Module,
        checkpoint: PathLike,
        strict: bool = True,
        low_cpu_mem_mode: bool = True,
        num_threads: int = 1,
    ) -> None:
        """Load a file, an index, or a folder that holds one of them, also before ``boost``.

        With ``strict``, other names than the model's raise before anything changes. A model with
        adapters also takes its base model's files. The last two arguments change nothing.
        """
        if isinstance(model, ZeroDDP):
            model.end_reading()
        with as_weights(model) as module:
            engine = engine_behind(model) if is_prepared(model) else None
            loading.load_model(module, engine, _path(checkpoint), strict)

    def save_optimizer(
        self,
        optimizer: Optimizer,
        checkpoint: PathLike,
        shard: bool = False,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        size_per_shard: float = 1024,
        use_async: bool = False,
    ) -> None:
        """Write the state, the groups and the loss scale. The arguments are ``save_model``'s."""
        target = _destination(checkpoint, OPTIMIZER_FILES, use_async, shard, prefix, size_per_shard)
        self._save_optimizer(optimizer, target)

    def _save_optimizer(self, optimizer: Optimizer, target: saving.Destination) -> None:
        scale = optimizer.scale_state() if isinstance(optimizer, OptimizerWrapper) else {}
        with weights_of(optimizer):
            saving.save_optimizer(prepared_optimizer(optimizer), scale, target)

    def load_optimizer(
        self,
        optimizer: Optimizer,
        checkpoint: PathLike,
        low_cpu_mem_mode: bool = True,
        num_threads: int = 1,
    ) -> None:
        """Load what ``save_optimizer`` wrote, on any number of ranks and with any plugin."""
        if not isinstance(optimizer, OptimizerWrapper | PreparedOptimizer):
            loading.load_plain_optimizer(optimizer, _path(checkpoint))
            return
        with weights_of(optimizer):
            settings = loading.load_optimizer(prepared_optimizer(optimizer), _path(checkpoint))
        if isinstance(optimizer, OptimizerWrapper):
            optimizer.load_scale_state(settings)

    def save_lr_scheduler(self, lr_scheduler: LRScheduler, checkpoint: PathLike) -> None:
        """Write rank 0's scheduler to the file ``checkpoint``."""
        engine = getattr(getattr(lr_scheduler, "optimizer", None), "engine", None)
        saving.save_scheduler(lr_scheduler.state_dict(), engine, _path(checkpoint))

    def load_lr_scheduler(self, lr_scheduler: LRScheduler, checkpoint: PathLike) -> None:
        """Load the file that ``save_lr_scheduler`` wrote."""
        state, _ = map_file(_path(checkpoint))
        if not isinstance(state, dict) or (
            "last_epoch" in lr_scheduler.state_dict().keys() - state
        ):
            raise CheckpointError(
                f"{checkpoint} is not the state of a {type(lr_scheduler).__name__}. Give what "
                "booster.save_lr_scheduler wrote."
            )
        lr_scheduler.load_state_dict(copy.deepcopy(state))


def _path(checkpoint: PathLike) -> Path:
    if not isinstance(checkpoint, str | os.PathLike) or not os.fspath(checkpoint):
        raise InvalidInput(f"checkpoint is the path of a file or a folder, not {checkpoint!r}.")
    return Path(checkpoint)


def _destination(
    checkpoint: PathLike,
    names: Sequence[str],
    safe: bool,
    shard: bool,
    prefix: str | None,
    size_per_shard: float,
) -> saving.Destination:
    """``names`` are those of an unsharded file: as safetensors, and as a pickle."""
    if not shard:
        return saving.Destination(_path(checkpoint), None, safe)
    if not isinstance(size_per_shard, int | float) or size_per_shard <= 0:
        raise InvalidInput(f"size_per_shard={size_per_shard!r} must be a positive number of MiB.")
    if prefix and os.sep in prefix:
        raise InvalidInput(f"prefix={prefix!r} goes in file names, so it cannot hold {os.sep!r}.")
    layout = ShardedLayout(names[not safe], prefix, size_per_shard * 2**20)
    return saving.Destination(_path(checkpoint), layout, safe)
