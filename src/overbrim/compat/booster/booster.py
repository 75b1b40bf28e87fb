"""``Booster``: a plugin's model and optimizer, and their files."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from overbrim.checkpoints.rival_files import MODEL_FILES, OPTIMIZER_FILES
from overbrim.compat.booster import loading, lora, saving
from overbrim.compat.booster.layout import ShardedLayout
from overbrim.compat.booster.plugin import DTYPES, Autocast, Plugin
from overbrim.compat.booster.tensor_files import map_file
from overbrim.compat.devices import get_current_device, resolve
from overbrim.compat.gemini.model import ZeroDDP
from overbrim.compat.gemini.optimizer import ZeroOptimizer
from overbrim.compat.options import refuse
from overbrim.compat.wrappers import ModelWrapper, OptimizerWrapper
from overbrim.engine import Engine, PreparedOptimizer, engine_of, is_prepared
from overbrim.errors import CheckpointError, InvalidInput, Unsupported

_Path = str | os.PathLike[str]


class Booster:
    """Trains as ``plugin`` says, or with none, in this process alone.

    Every rank calls ``boost`` and each ``save_*`` and ``load_*``. Rank 0 writes. A file that cannot
    be written or read, or that is another model's, raises ``CheckpointError``.

    Args:
        device: "cuda", or "cpu" on a machine without a GPU.
        mixed_precision: "fp16" or "bf16", where the plugin has no precision of its own. The weights
            then work in it, with fp32 masters, and the model and criterion run under autocast.
        plugin: One of ``colossalai.booster.plugin``.

    Raises:
        InvalidInput: ``plugin`` is something else.
        Unsupported: The device or the precision is none of those, or contradicts the plugin's.

    Example::

        booster = Booster(plugin=GeminiPlugin())
        model, optimizer, *_ = booster.boost(model, optimizer)
        booster.backward(loss, optimizer)
    """

    def __init__(
        self, device: Any = None, mixed_precision: Any = None, plugin: Plugin | None = None
    ) -> None:
        if not isinstance(plugin, Plugin | None):
            raise InvalidInput(f"plugin is an object such as GeminiPlugin(), not {plugin!r}.")
        if device is not None and resolve(device).type != get_current_device().type:
            raise Unsupported(
                f"Booster cannot honour device={device!r}: it trains on the GPU if there is one. "
                "Leave it out, and hide GPUs with CUDA_VISIBLE_DEVICES."
            )
        if mixed_precision not in (None, "fp16", "bf16"):
            raise Unsupported(f"mixed_precision is 'fp16' or 'bf16', not {mixed_precision!r}.")
        self.plugin, self._plugin = plugin, plugin or Plugin()
        if self._plugin.control_precision():
            if mixed_precision not in (None, self._plugin.precision):
                raise Unsupported(
                    f"mixed_precision={mixed_precision!r} contradicts the plugin's precision, "
                    f"{self._plugin.precision!r}. Set it in the plugin alone."
                )
            mixed_precision = None
        self.mixed_precision = mixed_precision

    def boost(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        criterion: Any = None,
        dataloader: Any = None,
        lr_scheduler: Any = None,
    ) -> tuple[Any, ...]:
        """Return the five arguments, with the model and the optimizer wrapped.

        It raises what ``overbrim.prepare`` does.
        """
        if not isinstance(model, nn.Module):
            raise InvalidInput(f"boost takes a torch.nn.Module, not a {type(model).__name__}.")
        if isinstance(optimizer, OptimizerWrapper) and not isinstance(model, ModelWrapper):
            raise InvalidInput("This optimizer is boosted already. Make a new one for this model.")
        if isinstance(optimizer, Optimizer) and not isinstance(model, ModelWrapper):
            lora.add_to_optimizer(model, optimizer)
        wrapped = self._plugin.wrap(model, optimizer, self.mixed_precision)
        if criterion is not None and self.mixed_precision:
            criterion = Autocast(criterion, DTYPES[self.mixed_precision])
        return *wrapped, criterion, dataloader, lr_scheduler

    def backward(self, loss: Tensor, optimizer: OptimizerWrapper) -> None:
        """Run backward under the loss scale of ``optimizer``, which ``boost`` returned."""
        if not isinstance(optimizer, OptimizerWrapper):
            _refuse_unboosted(optimizer)
        optimizer.backward(loss)

    def no_sync(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None
    ) -> AbstractContextManager[None]:
        """Return a context in which gradients stay on this rank, as far as the budget allows."""
        engine = _prepared(optimizer).engine if model is None else _engine(model)
        return engine.no_sync()

    def execute_pipeline(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise ``Unsupported``."""
        refuse("execute_pipeline")

    enable_lora = staticmethod(lora.enable_lora)

    def save_lora_as_pretrained(
        self, model: nn.Module, checkpoint: _Path, use_safetensors: bool = False
    ) -> None:
        """Write the adapters to a folder that ``PeftModel.from_pretrained`` loads."""
        with _as_weights(model) as module:
            saving.save_adapters(module, _engine(model), _path(checkpoint), safe=use_safetensors)

    def save_model(
        self,
        model: nn.Module,
        checkpoint: _Path,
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
        sharded = _layout(MODEL_FILES[not safe], prefix, size_per_shard) if shard else None
        target = saving.Destination(_path(checkpoint), sharded, safe)
        with _as_weights(model) as module:
            # ColossalAI's Gemini keeps peft's names, and its other plugins use the base model's.
            saving.save_model(module, _engine(model), target, not isinstance(model, ZeroDDP))

    def load_model(
        self,
        model: nn.Module,
        checkpoint: _Path,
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
        with _as_weights(model) as module:
            engine = _engine(model) if is_prepared(model) else None
            loading.load_model(module, engine, _path(checkpoint), strict)

    def save_optimizer(
        self,
        optimizer: Optimizer,
        checkpoint: _Path,
        shard: bool = False,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        size_per_shard: float = 1024,
        use_async: bool = False,
    ) -> None:
        """Write the state, the groups and the loss scale. The arguments are ``save_model``'s."""
        single = OPTIMIZER_FILES[not use_async]
        sharded = _layout(single, prefix, size_per_shard) if shard else None
        scale = optimizer.scale_state() if isinstance(optimizer, OptimizerWrapper) else {}
        target = saving.Destination(_path(checkpoint), sharded, use_async)
        with _weights_of(optimizer):
            saving.save_optimizer(_prepared(optimizer), scale, target)

    def load_optimizer(
        self,
        optimizer: Optimizer,
        checkpoint: _Path,
        low_cpu_mem_mode: bool = True,
        num_threads: int = 1,
    ) -> None:
        """Load what ``save_optimizer`` wrote, on any number of ranks and with any plugin."""
        if not isinstance(optimizer, OptimizerWrapper | PreparedOptimizer):
            loading.load_plain_optimizer(optimizer, _path(checkpoint))
            return
        with _weights_of(optimizer):
            settings = loading.load_optimizer(_prepared(optimizer), _path(checkpoint))
        if isinstance(optimizer, OptimizerWrapper):
            optimizer.load_scale_state(settings)

    def save_lr_scheduler(self, lr_scheduler: LRScheduler, checkpoint: _Path) -> None:
        """Write rank 0's scheduler to the file ``checkpoint``."""
        engine = getattr(getattr(lr_scheduler, "optimizer", None), "engine", None)
        saving.save_scheduler(lr_scheduler.state_dict(), engine, _path(checkpoint))

    def load_lr_scheduler(self, lr_scheduler: LRScheduler, checkpoint: _Path) -> None:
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


def _refuse_unboosted(given: object) -> NoReturn:
    raise InvalidInput(f"Pass what booster.boost returned, not the {type(given).__name__}.")


def _engine(model: nn.Module) -> Engine:
    return engine_of(model, "Booster") if is_prepared(model) else _refuse_unboosted(model)


def _prepared(optimizer: object) -> PreparedOptimizer:
    inner = optimizer.optim if isinstance(optimizer, OptimizerWrapper) else optimizer
    return inner if isinstance(inner, PreparedOptimizer) else _refuse_unboosted(optimizer)


@contextmanager
def _as_weights(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the module itself. Between backward and the step, Gemini's read as gradients."""
    with model.as_grads.suspended() if isinstance(model, ZeroDDP) else nullcontext():
        yield model.module if isinstance(model, ModelWrapper) else model


def _weights_of(optimizer: Optimizer) -> AbstractContextManager[object]:
    return _as_weights(optimizer.module) if isinstance(optimizer, ZeroOptimizer) else nullcontext()


def _path(checkpoint: _Path) -> Path:
    if not isinstance(checkpoint, str | os.PathLike) or not os.fspath(checkpoint):
        raise InvalidInput(f"checkpoint is the path of a file or a folder, not {checkpoint!r}.")
    return Path(checkpoint)


def _layout(single: str, prefix: str | None, size_per_shard: float) -> ShardedLayout:
    if not isinstance(size_per_shard, int | float) or size_per_shard <= 0:
        raise InvalidInput(f"size_per_shard={size_per_shard!r} must be a positive number of MiB.")
    if prefix and os.sep in prefix:
        raise InvalidInput(f"prefix={prefix!r} goes in file names, so it cannot hold {os.sep!r}.")
    return ShardedLayout(single, prefix, size_per_shard * 2**20)
