"""``CheckpointIO``: what ``booster.checkpoint_io`` is, and what programs also make themselves."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.optim import Optimizer

from overbrim.compat.booster import saving
from overbrim.compat.booster.files import Files, PathLike
from overbrim.compat.options import later_keywords
from overbrim.compat.wrappers import OptimizerWrapper
from overbrim.engine import PreparedOptimizer, is_prepared

_LOAD_HINTS = ("low_cpu_mem_mode", "num_threads")


class CheckpointIO(Files):
    """The Booster's saves and loads, with the same arguments and errors.

    It also saves a model or an optimizer that is not boosted. The calling process writes those.

        booster.save_model(model, "weights.safetensors", use_async=True)
        booster.checkpoint_io.synchronize()
    """

    def synchronize(self) -> None:
        """Return at once: the files of every save are complete when its call returns."""

    _sync_d2h = _sync_io = synchronize  # Programs call these too.

    def _save_model(self, model: nn.Module, target: saving.Destination) -> None:
        if is_prepared(model):
            super()._save_model(model, target)
        else:
            saving.write_model(model, model.state_dict(), target, model)

    def _save_optimizer(self, optimizer: Optimizer, target: saving.Destination) -> None:
        if isinstance(optimizer, OptimizerWrapper | PreparedOptimizer):
            super()._save_optimizer(optimizer, target)
        else:
            saving.write_optimizer(optimizer, optimizer.state_dict(), {}, target)

    def load_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Call ``Booster.load_model``, and return ``model``."""
        super().load_model(model, *args, **kwargs)
        return model

    @later_keywords("prefix", *_LOAD_HINTS)
    def load_optimizer(self, optimizer: Optimizer, checkpoint: PathLike, *hints: Any) -> None:  # type: ignore[override]
        """Call ``Booster.load_optimizer``. An index names its files, so no prefix is needed."""
        super().load_optimizer(optimizer, checkpoint)

    @later_keywords(checkpoint_path="checkpoint", max_shard_size="size_per_shard")
    def save_sharded_model(
        self, model: nn.Module, checkpoint: PathLike, *args: Any, **kwargs: Any
    ) -> None:
        """Call ``save_model`` with ``shard=True``."""
        self.save_model(model, checkpoint, True, *args, **kwargs)

    def save_unsharded_model(
        self,
        model: nn.Module,
        checkpoint: PathLike,
        gather_dtensor: bool = True,
        use_safetensors: bool = False,
        use_async: bool = False,
    ) -> None:
        """Call ``save_model`` with ``shard=False``."""
        self.save_model(model, checkpoint, use_safetensors=use_safetensors, use_async=use_async)

    def save_sharded_optimizer(
        self, optimizer: Optimizer, checkpoint: PathLike, *args: Any, **kwargs: Any
    ) -> None:
        """Call ``save_optimizer`` with ``shard=True``."""
        self.save_optimizer(optimizer, checkpoint, True, *args, **kwargs)

    def save_unsharded_optimizer(
        self,
        optimizer: Optimizer,
        checkpoint: PathLike,
        gather_dtensor: bool = True,
        use_async: bool = False,
    ) -> None:
        """Call ``save_optimizer`` with ``shard=False``."""
        self.save_optimizer(optimizer, checkpoint, use_async=use_async)

    @later_keywords(
        *("use_safetensors", "load_sub_module", *_LOAD_HINTS),
        index_file_path="checkpoint",
        checkpoint_index_file="checkpoint",
    )
    def load_sharded_model(
        self, model: nn.Module, checkpoint: PathLike, strict: bool = False, *hints: Any
    ) -> None:
        """Call ``load_model``, which finds the layout and the format itself."""
        self.load_model(model, checkpoint, strict)

    load_unsharded_model = load_model
    load_unsharded_optimizer = load_optimizer
    load_sharded_optimizer = later_keywords(index_file_path="checkpoint")(load_optimizer)


class GeneralCheckpointIO(CheckpointIO):
    """The same as ``CheckpointIO``."""
