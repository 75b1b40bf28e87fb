"""The strategy prepares the LightningModule itself, where others wrap it and move it."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric

from overbrim.config import Config
from overbrim.engine import engine_of, forward_without_call, is_prepared
from overbrim.errors import Unsupported
from overbrim.integrations import frameworks, stock_files
from overbrim.integrations.lightning import checkpoints
from overbrim.integrations.lightning.checkpoints import ShownWeights
from overbrim.integrations.lightning.parallel_strategy import RankStrategy
from overbrim.integrations.lightning.precision import EnginePrecision
from overbrim.lazy import is_lazy, lazy_init

_LAZY_ENTRIES = ("state_dict", "optimizer_states")
_REFUSED_CALLBACKS = {
    "StochasticWeightAveraging": "it keeps a whole copy of the model",
    "WeightAveraging": "it keeps a whole copy of the model",
    "ModelPruning": "it replaces parameters during training",
}


class OverbrimStrategy(RankStrategy):
    """A Lightning strategy that shards and offloads the module, on any number of devices.

    It starts ranks as ``ddp`` does, and prepares the module itself. A checkpoint is a folder.

    Args:
        config: Budgets and placement. None means ``Config()``.

    Raises:
        InvalidInput: ``config`` is no ``Config``, or contradicts the Trainer's ``precision``.
        Unsupported: The Trainer has an option that cannot be honoured, such as
            ``sync_batchnorm``. This comes when the Trainer is made, or when a run starts.

    Example::

        trainer = lightning.Trainer(strategy=OverbrimStrategy(), precision="bf16-mixed")
        trainer.fit(module, loader)
        overbrim.export("out", module)
    """

    strategy_name = "overbrim"

    def __init__(self, config: Config | None = None) -> None:
        self.config = config = frameworks.combine(config, {})
        super().__init__()
        if config is not None:
            # It rules the program's own collectives too, so is never shortened.
            self.timeout = max(self.timeout, timedelta(seconds=config._timeout_seconds()))
        self._shown = self._shown_on_load = ShownWeights({})
        self._set_up = False
        self._pending_load: tuple[Mapping[str, Any], bool] | None = None

    @property
    def precision_plugin(self) -> Any:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        if plugin is not None and not isinstance(plugin, EnginePrecision):
            plugin = EnginePrecision(plugin)
            setting = f"precision={plugin.precision!r}"
            frameworks.check_precision(self.config, plugin.requested, setting)
        self._precision_plugin = plugin

    # --- Setting up ---

    def setup_environment(self) -> None:
        self._refuse_options()
        super().setup_environment()
        fix = "Set devices and num_nodes to match the launch."
        frameworks.check_device_and_ranks(self.config, self.root_device, self.world_size, fix)
        self._set_up, self._pending_load = False, None
        self._run_name = self.broadcast(secrets.token_hex(8))

    def _refuse_options(self) -> None:
        callbacks = self.lightning_module.trainer.callbacks
        kinds = {kind.__name__ for callback in callbacks for kind in type(callback).__mro__}
        refused = {name: reason for name, reason in _REFUSED_CALLBACKS.items() if name in kinds}
        if self._layer_sync is not None:
            refused["sync_batchnorm"] = "it replaces modules at the start and end of each fit"
        if type(self.checkpoint_io) is not TorchCheckpointIO:
            refused[type(self.checkpoint_io).__name__] = "Overbrim writes the weights itself"
        for name, reason in refused.items():
            raise Unsupported(f"OverbrimStrategy does not support {name}: {reason}. Remove it.")

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """``configure_model`` and ``Trainer.init_module`` build without allocating."""
        with lazy_init(), self.precision_plugin.tensor_init_context():
            yield

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        self.model_to_device()
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        else:
            self._prepare(self._optimizers_for_later(trainer))
        self.setup_precision_plugin()
        self._set_up = True
        for callback in trainer.callbacks:
            # It restores the groups that it had added, which the optimizer's state needs first.
            if isinstance(callback, BaseFinetuning) and trainer.state.fn == TrainerFn.FITTING:
                BaseFinetuning.on_fit_start(callback, trainer, self.lightning_module)
        if self._pending_load is not None:
            pending, self._pending_load = self._pending_load, None
            self.load_model_state_dict(*pending)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        self._prepare(self.optimizers)
        # Lightning's wrappers copy an optimizer's class, which has changed.
        self.optimizers: list[Optimizer] = list(self.optimizers)

    def _prepare(self, optimizers: list[Optimizer]) -> None:
        # It computes the lazy tensors within reach of the module, and so of its trainer.
        checkpoint: Any = {} if self._pending_load is None else self._pending_load[0]
        hidden = {key: checkpoint.pop(key) for key in _LAZY_ENTRIES if key in checkpoint}
        try:
            requested = self.precision_plugin.requested
            frameworks.prepare_once(self.lightning_module, optimizers, self.config, requested)
        finally:
            checkpoint.update(hidden)

    def _optimizers_for_later(self, trainer: Any) -> list[Optimizer]:
        """A model is prepared once, so ``validate`` leaves room for a ``fit`` that may follow."""
        model = self.lightning_module
        may_fit = trainer.state.fn == TrainerFn.VALIDATING and not is_prepared(model)
        trainable = [param for param in model.parameters() if param.requires_grad]
        if not (may_fit and trainable and is_overridden("configure_optimizers", model)):
            return []
        try:
            super().setup_optimizers(trainer)
            return self.optimizers
        except Exception:  # It may need the training data. If it is broken, fit will say so.
            return [torch.optim.AdamW(trainable)]
        finally:
            self._reset_optimizers_and_schedulers()

    def model_to_device(self) -> None:
        """``prepare`` places parameters and buffers. Metrics keep their state elsewhere."""
        model, where = self.lightning_module, self.root_device
        _update_properties(model, device=where, dtype=self.precision_plugin.module_dtype)
        for module in model.modules():
            if isinstance(module, Metric) and module.device != where:
                module.to(where)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Lightning bypasses the root's ``__call__``, whose hooks tell the engine of a forward."""
        model = self.lightning_module
        with forward_without_call(model, args, kwargs):
            return super().training_step(*args, **kwargs)

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return engine_of(self.lightning_module, "").no_sync()

    def teardown(self) -> None:
        """As the stock one, but the model stays where it is."""
        parts = self.cluster_environment, self.precision_plugin, self.accelerator
        for part in (*parts, self.checkpoint_io):
            part.teardown()

    # --- Checkpoints. Hooks see lazy weights, and no optimizer state. ---

    def lightning_module_state_dict(self) -> dict[str, Any]:
        engine_of(self.lightning_module, "save_checkpoint")
        state = stock_files.deferred_state_dict(self.lightning_module, exact=True)
        self._shown = ShownWeights(state)
        return state

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise Unsupported("OverbrimStrategy does not support storage_options. Remove them.")
        shown, self._shown = self._shown, ShownWeights({})
        added = shown.additions(checkpoint.get("state_dict"))
        if self._has_failed_alone():
            checkpoints.write_alone(self, checkpoint, filepath)
        elif self.broadcast(added is None):
            checkpoints.write_stock(self, checkpoint, filepath)
        else:
            checkpoints.write(self, checkpoint | {"state_dict": added or {}}, filepath)

    def load_checkpoint(self, checkpoint_path: Any, **options: Any) -> dict[str, Any]:
        checkpoint = checkpoints.read(self, checkpoint_path, **options)
        if (state := checkpoint.get(checkpoints.STATE_KEY)) is not None:
            self._shown_on_load = ShownWeights(weights := checkpoints.saved_weights(state))
            checkpoint["state_dict"] = weights | checkpoint["state_dict"]
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        model, state = self.lightning_module, checkpoint.get(checkpoints.STATE_KEY)
        if not self._set_up:
            self._pending_load = checkpoint, strict  # There are no shards to load into yet.
            return
        weights = checkpoint["state_dict"]
        if state is None:
            if any(map(is_lazy, weights.values())):  # from a folder of FSDP
                _load_lazy(model, weights, model.trainer.ckpt_path, strict)
            else:
                model.load_state_dict(weights, strict=strict)
            return
        shown, self._shown_on_load = self._shown_on_load, ShownWeights({})
        added = shown.additions(weights)
        as_saved = added is not None and (strict or _names(model) == shown.keys())
        resuming = model.trainer.state.fn == TrainerFn.FITTING
        optimizers = self.optimizers if resuming and checkpoint.get("optimizer_states") else []
        frameworks.load_state(state, model, optimizers, weights=as_saved)
        if as_saved:
            model.load_state_dict(added, strict=False)
        else:
            _load_lazy(model, weights, state.parent, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if checkpoints.STATE_KEY not in checkpoint:
            checkpoints.load_stock_state(self, checkpoint)


def _load_lazy(model: torch.nn.Module, weights: Any, source: object, strict: bool) -> None:
    stock_files.check_weights(model, weights, source, strict=strict)
    stock_files.load_weights(model, weights)


def _names(model: torch.nn.Module) -> set[str]:
    """Return the keys that a folder would have for this model: a tied weight has its first."""
    state = model.state_dict(keep_vars=True)
    others = {key for key, value in state.items() if not isinstance(value, torch.nn.Parameter)}
    return others | dict(model.named_parameters()).keys()
