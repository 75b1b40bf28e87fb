"""The Trainer's own loop runs unchanged. These overrides keep it from holding a whole model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from overbrim.checkpoints import export, huggingface
from overbrim.config import Config
from overbrim.engine.init.inspection import check_config
from overbrim.engine.init.prepare import is_prepared
from overbrim.errors import CheckpointError
from overbrim.integrations.frameworks import check_device_and_ranks, check_precision, prepare_once
from overbrim.integrations.transformers import checkpoints, optim_names, refusals
from overbrim.integrations.transformers.accelerator import Accelerator, unwrapped

_ARGUMENTS = "training_args.bin"


class TrainerMixin(transformers.Trainer):
    """Puts a subclass of ``transformers.Trainer``, such as one of TRL's, on Overbrim.

    It derives from that class, so that its overrides also apply when it is listed second.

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

    def __init__(self, *args: Any, overbrim_config: Config | None = None, **kwargs: Any) -> None:
        if overbrim_config is not None:
            check_config(overbrim_config)
        refusals.check_model(args[0] if args else kwargs.get("model"))
        self.overbrim_config = overbrim_config
        self._overbrim_saving_checkpoint = False
        self._overbrim_operations: tuple[int | None, Any] = None, 0
        super().__init__(*args, **kwargs)

    # --- Construction ---

    def create_accelerator_and_postprocess(self) -> None:
        args, config = self.args, self.overbrim_config
        refusals.check_arguments(args)
        check_precision(config, self._overbrim_precision(), f"{args.mixed_precision}=True")
        check_device_and_ranks(config, args.device, args.world_size, "On CPUs, set use_cpu=True.")
        super().create_accelerator_and_postprocess()
        refusals.check_launch(self.accelerator)
        # The Trainer offers no choice of class. All Accelerators of a process share their state.
        self.accelerator: Any = Accelerator(**self._overbrim_accelerator_options)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        options: dict[str, Any] = super()._build_accelerator_args(**kwargs)
        self._overbrim_accelerator_options = options
        return options

    def _overbrim_precision(self) -> str | None:
        return None if self.args.mixed_precision == "no" else self.args.mixed_precision

    def _validate_args(self) -> None:
        super()._validate_args()
        optim_names.check_name(self)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        with optim_names.substituted(self):
            return super().create_optimizer(*args, **kwargs)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        refusals.check_model(model)  # It may come from model_init. ``prepare`` places it.

    # --- Preparing, on first use ---

    def _overbrim_prepare(self, *, training: bool) -> None:
        # A model is prepared once, so an early evaluation must reserve optimizer state.
        may_train = self.train_dataset is not None and not is_prepared(self.model)
        if training or may_train:
            self.create_optimizer()
        optimizers = [] if self.optimizer is None else [unwrapped(self.optimizer)]
        # After model_init, the handler is the last to hold the previous model's memory.
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(self.callback_handler, name, getattr(self, name))
        config = optim_names.config_for(self)
        prepare_once(self.model, optimizers, config, self._overbrim_precision())

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._overbrim_prepare(training=True)
        return super()._prepare_for_training(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._overbrim_prepare(training=False)
        return super().evaluation_loop(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(model, inputs, *args, **kwargs)
        # Counting walks the whole model. Do it while the device is busy, not before the update.
        self._overbrim_operations = id(inputs), super().floating_point_ops(inputs)
        return loss

    def floating_point_ops(self, inputs: Any) -> Any:
        (counted, operations), self._overbrim_operations = self._overbrim_operations, (None, 0)
        return operations if counted == id(inputs) else super().floating_point_ops(inputs)

    # --- Saving ---

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Export the model, with its tokenizer and the arguments. Call it on every rank."""
        args, folder = self.args, self.args.output_dir if output_dir is None else output_dir
        self._overbrim_prepare(training=False)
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
        self._overbrim_saving_checkpoint = True
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            self._overbrim_saving_checkpoint = False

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
        if not self.is_in_train:
            self._overbrim_prepare(training=False)
            checkpoints.restore(folder, self.model, None)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        checkpoints.restore(folder, self.model, unwrapped(self.optimizer))
        if (folder / checkpoints.SCHEDULER).is_file():
            self.lr_scheduler.load_state_dict(checkpoints.read(folder / checkpoints.SCHEDULER))

    def _load_scaler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            checkpoints.restore_loss_scale(Path(checkpoint), self.model)

    def _load_best_model(self) -> None:
        checkpoints.restore(Path(self.state.best_model_checkpoint), self.model, None)


class Trainer(TrainerMixin):
    """``transformers.Trainer`` for a model that overflows its GPU.

    It prepares the model itself, on first use. With several ranks, call ``train``, ``evaluate``
    and ``save_model`` on all of them.

    Args:
        *args, **kwargs: Those of the stock Trainer.
        overbrim_config: Budgets and placement. None means ``Config()``.

    Raises:
        Unsupported: An option cannot be honoured, such as ``deepspeed``, ``fsdp`` or a quantized
            model. The message gives the alternative.
        InvalidInput: ``overbrim_config`` is no ``Config``, or contradicts ``bf16`` or ``fp16``.

    Example::

        model = overbrim.from_pretrained("HuggingFaceTB/SmolLM2-135M")
        trainer = Trainer(model, TrainingArguments("out", bf16=True), train_dataset=data)
        trainer.train()
        trainer.save_model()
    """
