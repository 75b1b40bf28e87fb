"""The Trainer's own loop runs unchanged. These overrides keep it from holding a whole model."""

from __future__ import annotations

import functools
import os
import weakref
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import nn

from overbrim import lazy
from overbrim.checkpoints import export, huggingface
from overbrim.config import Config
from overbrim.engine import engine_of, is_prepared
from overbrim.errors import CheckpointError, Unsupported
from overbrim.integrations import (
    first_call,
    frameworks,
    stock_files,
    stock_loaders,
    unclaimed,
)
from overbrim.integrations.accelerate.accelerator import Accelerator, unwrapped
from overbrim.integrations.accelerate.models import is_managed
from overbrim.integrations.pretrained import from_pretrained
from overbrim.integrations.transformers import checkpoints, options, walks
from overbrim.integrations.transformers.backends import Backend

_ARGUMENTS = "training_args.bin"


class _Overrides(transformers.Trainer):
    """Comes right before the stock class in the order of methods, beneath any subclass."""

    overbrim_config: Config | None = None
    _overbrim_saving_checkpoint = _overbrim_loading = False
    _overbrim_operations: tuple[int | None, Any] = None, 0
    _overbrim_parameters: tuple[int | None, list[nn.Parameter]] = None, []
    # The stock class sets these from the plugins, which Overbrim's Accelerator shows to programs.
    is_deepspeed_enabled = is_fsdp_enabled = property(lambda self: False, lambda self, value: None)

    def _overbrim_overridden(self, name: str) -> bool:
        kinds = type(self).__mro__
        return any(name in vars(kind) for kind in kinds[: kinds.index(_Overrides)])

    # --- Construction ---

    @functools.cached_property
    def _overbrim_backend(self) -> Backend:
        return Backend(self.args)

    def create_accelerator_and_postprocess(self) -> None:
        self._overbrim_backend  # noqa: B018  # It may set the precision, which Accelerate needs.
        options.check_arguments(self.args)
        with patch.object(transformers.trainer, "Accelerator", Accelerator):
            super().create_accelerator_and_postprocess()
        self._overbrim_configure_accelerator()

    def _overbrim_configure_accelerator(self) -> None:
        args, backend = self.args, self._overbrim_backend
        stock = backend.translation.settings if backend.translation else {}
        config = frameworks.combine(self.overbrim_config, stock | {"timeout": args.ddp_timeout})
        setting, fix = f"{args.mixed_precision}=True", "On CPUs, set use_cpu=True."
        frameworks.check_precision(config, self._overbrim_precision(), setting)
        frameworks.check_device_and_ranks(config, args.device, args.world_size, fix)
        if not isinstance(self.accelerator, Accelerator):
            raise Unsupported(
                f"{type(self).__name__} makes a stock Accelerator of its own. Make Overbrim's "
                "there, or start the program with `overbrim run`."
            )
        self.accelerator.overbrim_serve_trainer(config, backend.deepspeed, backend.plugin)

    def _overbrim_precision(self) -> str | None:
        return None if self.args.mixed_precision == "no" else self.args.mixed_precision

    def _validate_args(self) -> None:
        # Every subclass comes here, also one that makes its accelerator without the stock method.
        if not getattr(self.accelerator, "overbrim_serves_trainer", False):
            self._overbrim_configure_accelerator()
        super()._validate_args()
        # The stock Trainer never moves a model of bitsandbytes, which is where others are checked.
        frameworks.check_model(self.model)
        options.check_arguments(self.args)
        options.check_optim(self)
        self._overbrim_backend.check_own(self)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        with options.substituted(self):
            return super().create_optimizer(*args, **kwargs)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """``prepare`` places it. A subclass may call this for a second model, such as a teacher."""
        frameworks.check_model(model)
        if is_managed(model):
            return
        if self.model is not None and model is not self.model:
            self.accelerator.overbrim_models.add(model, device, frozen=False)
            return
        if all(map(lazy.is_lazy, model.parameters())):
            nn.Module.to(model, device)  # It stays lazy. Batches may be sent to ``model.device``.
        # A subclass may call it before any loop begins, as DPO does for its reference's scores.
        first_call.on_first_call(model, functools.partial(_prepare_early, weakref.ref(self)))

    # --- Preparing, on first use ---

    def _overbrim_prepare(self, *, training: bool) -> None:
        if is_managed(self.model) and not is_prepared(self.model):
            return  # A subclass prepared a larger model itself, and is saving this part of it.
        # A model is prepared once, so an early evaluation must reserve optimizer state.
        may_train = self.train_dataset is not None and not is_prepared(self.model)
        if training or may_train:
            self._overbrim_backend.create_optimizer(self)
        optimizers = [] if self.optimizer is None else [unwrapped(self.optimizer)]
        # After model_init, the handler is the last to hold the previous model's memory.
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(self.callback_handler, name, getattr(self, name))
        config = options.config_for(self)
        is_new = not is_prepared(self.model)
        frameworks.prepare_once(self.model, optimizers, config, self._overbrim_precision())
        if is_new:
            self.accelerator.overbrim_set_scale(engine_of(self.model, "Trainer"))
        self._overbrim_prepare_others()

    def _overbrim_prepare_others(self) -> None:
        """References, rewards and teachers get what the trained model leaves of the budget."""
        models = self.accelerator.overbrim_models
        for held in list(vars(self).values()):
            for model in held if isinstance(held, list) else [held]:
                if _is_unplaced(model):
                    models.add(model, self.args.device, frozen=False)
        models.settle()

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._overbrim_prepare(training=True)
        with self._overbrim_backend.scheduling(self):
            return super()._prepare_for_training(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._overbrim_prepare(training=False)
        return super().evaluation_loop(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with walks.skipping_needless_train(model):
            loss = super().training_step(model, inputs, *args, **kwargs)
        # These walk the whole model. Do them while the device is busy, not before the update.
        self._overbrim_operations = id(inputs), super().floating_point_ops(inputs)
        if self.accelerator.sync_gradients and self.args.max_grad_norm:
            self._overbrim_parameters = id(model), list(model.parameters())
        return loss

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        (owner, listed), self._overbrim_parameters = self._overbrim_parameters, (None, [])
        params = iter(listed) if owner == id(model) else model.parameters()
        with walks.answering_once(model, "parameters", params):
            return super()._clip_grad_norm(model)

    def floating_point_ops(self, inputs: Any) -> Any:
        (counted, operations), self._overbrim_operations = self._overbrim_operations, (None, 0)
        return operations if counted == id(inputs) else super().floating_point_ops(inputs)

    # --- Saving ---

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Export the model, with its tokenizer and the arguments. Call it on every rank."""
        args, folder = self.args, self.args.output_dir if output_dir is None else output_dir
        self._overbrim_prepare(training=False)
        if self._overbrim_overridden("_save"):
            # Only the subclass knows the layout. That takes a whole copy on the writer's host.
            super().save_model(output_dir, _internal_call=_internal_call)
            if self._overbrim_saving_checkpoint and args.should_save and output_dir:
                checkpoints.remove_stale_state(Path(folder), self.model, args.save_only_model)
            return
        # A checkpoint has no other copy of the adapters' masters.
        exact = self._overbrim_saving_checkpoint and huggingface.has_adapters(self.model)
        export(folder, self.model, torch.float32 if exact else None)
        if args.should_save:
            if self._overbrim_saving_checkpoint:
                checkpoints.remove_stale_state(Path(folder), self.model, args.save_only_model)
            processor = self.processing_class
            if processor is None:
                processor = getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(args, os.path.join(folder, _ARGUMENTS))
        if args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=args.hub_revision)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with patch.object(self, "_overbrim_saving_checkpoint", True):
            super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder, writes = Path(output_dir), self.args.should_save
        checkpoints.save_training_state(folder, self.model, unwrapped(self.optimizer), writes)
        if writes:
            torch.save(self.lr_scheduler.state_dict(), folder / checkpoints.SCHEDULER)

    # --- Loading ---

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        if not folder.is_dir():
            raise CheckpointError(f"There is no checkpoint at {folder}. Check the path.")
        # ``train`` calls this before there are shards. The weights then come with the optimizer.
        if self._overbrim_loading or not self.is_in_train:
            self._overbrim_prepare(training=False)
            self._overbrim_restore(folder, None)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._overbrim_restore(Path(checkpoint), unwrapped(self.optimizer))

    def _load_scaler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            saved = stock_files.read_scaler_state(Path(checkpoint))
            stock_files.load_scaler_state(self.model, saved)

    def _load_best_model(self) -> None:
        self._overbrim_restore(Path(self.state.best_model_checkpoint), None)

    def _overbrim_restore(self, folder: Path, optimizer: Any) -> None:
        own = None
        if self._overbrim_overridden("_load_from_checkpoint") and not self._overbrim_loading:
            own = functools.partial(self._overbrim_load_as_subclass, folder)
        checkpoints.restore(folder, self.model, optimizer, self.lr_scheduler, own)

    def _overbrim_load_as_subclass(self, folder: Path) -> None:
        """Its method comes before ours, and may call ours, which must then load at once."""
        with patch.object(self, "_overbrim_loading", True):
            self._load_from_checkpoint(str(folder))


def _is_unplaced(model: object) -> bool:
    """Is it a model that the program loaded lazily, and left for a subclass to call?"""
    return huggingface.is_pretrained(model) and all(map(lazy.is_lazy, model.parameters()))  # type: ignore[attr-defined]


def _prepare_early(reference: weakref.ref[_Overrides], model: nn.Module) -> None:
    if (trainer := reference()) is None:
        unclaimed.place(model)
        return
    if model is not trainer.model:  # It is a copy, such as a reference.
        trainer.accelerator.overbrim_models.add(model, trainer.args.device, frozen=False)
    trainer._overbrim_prepare(training=False)


class TrainerMixin(transformers.Trainer):
    """Puts a subclass of ``transformers.Trainer``, such as one of TRL's, on Overbrim.

    It may be listed first or second. The subclass's own methods run as they would, and where they
    call the stock ones they reach Overbrim's.

    Args:
        *args, **kwargs: Those of the subclass.
        overbrim_config: Budgets and placement. None means ``Config()``.

    Raises:
        Unsupported, InvalidInput: As for ``Trainer``.

    Example::

        class SFTTrainer(TrainerMixin, trl.SFTTrainer):
            pass

        SFTTrainer(model, train_dataset=data).train()
    """

    def __new__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(frameworks.with_base(cls, _Overrides))

    def __init__(self, *args: Any, overbrim_config: Config | None = None, **kwargs: Any) -> None:
        self.overbrim_config = overbrim_config
        kinds = type(self).__mro__
        if kinds[kinds.index(TrainerMixin) + 1] is _Overrides:  # The stock class takes no name.
            if args and isinstance(args[0], str):
                args = from_pretrained(args[0]), *args[1:]
            if isinstance(kwargs.get("model"), str):
                kwargs["model"] = from_pretrained(kwargs["model"])
        # A subclass may load models by name: the one to train, a reference, or rewards.
        with stock_loaders.replacing(stock_loaders.for_transformers()):
            super().__init__(*args, **kwargs)


class Trainer(TrainerMixin, _Overrides):
    """``transformers.Trainer`` for a model that overflows its GPU.

    It prepares the model itself, on first use. With several ranks, call ``train``, ``evaluate``
    and ``save_model`` on all of them.

    Args:
        *args, **kwargs: Those of the stock Trainer.
        overbrim_config: Budgets and placement. None means ``Config()``.

    Raises:
        Unsupported: An option cannot be honoured, such as ``auto_find_batch_size``, or a key of
            the ``deepspeed`` or ``fsdp`` config that is translated. The message gives the
            alternative.
        InvalidInput: ``overbrim_config`` is no ``Config``, or contradicts ``bf16`` or ``fp16``.

    Example::

        model = overbrim.from_pretrained("HuggingFaceTB/SmolLM2-135M")
        trainer = Trainer(model, TrainingArguments("out", bf16=True), train_dataset=data)
        trainer.train()
        trainer.save_model()
    """
