"""Translate the DeepSpeed or FSDP config of a Trainer into its arguments."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from accelerate import DeepSpeedPlugin
from torch.optim import Optimizer

from overbrim.errors import InvalidInput
from overbrim.integrations.backends import deepspeed_optim, fsdp, launch_variables
from overbrim.integrations.backends.arguments import ARGUMENTS, take_backends
from overbrim.integrations.backends.deepspeed import describe_loop
from overbrim.integrations.backends.translation import Translation, refuse_backend


class Backend:
    """What one Trainer was told to ask of DeepSpeed or FSDP, if anything.

    Making it edits the arguments, and prints what was done.
    """

    def __init__(self, args: Any) -> None:
        if args.parallelism_config is not None:
            refuse_backend("parallelism_config")
        launched, launched_fsdp = launch_variables.plugins()
        self.deepspeed = take_backends(args)
        self.plugin, loop = None, []
        self.translation: Translation | None = None
        if self.deepspeed is not None:
            self.translation = self.deepspeed.translate(args.mixed_precision)
            batch = args.per_device_train_batch_size, args.gradient_accumulation_steps
            loop = describe_loop(*batch, args.max_grad_norm)
            self.plugin = launched or DeepSpeedPlugin(launch_variables.with_zero(args.deepspeed))
        elif launched_fsdp is not None:
            self.translation = fsdp.translate(vars(launched_fsdp))
        elif vars(args).get("overbrim_fsdp"):
            self.translation = fsdp.translate(args.fsdp_config)
        if self.translation is not None:
            _set_precision(args, self.translation.precision_for(args.mixed_precision))
            self.translation.say(loop)

    def has(self, section: str) -> bool:
        return self.deepspeed is not None and bool(self.deepspeed.get(section))

    def check_own(self, trainer: Any) -> None:
        """Call this as the Trainer is made, while an optimizer that it has is the program's."""
        own = {
            "optimizer": trainer.optimizer or trainer.optimizer_cls_and_kwargs,
            "scheduler": trainer.lr_scheduler,
        }
        for section in (name for name, given in own.items() if given and self.has(name)):
            raise InvalidInput(
                f"Both the program and the DeepSpeed config choose the {section}. Remove one."
            )

    def create_optimizer(self, trainer: Any) -> None:
        """Give the Trainer the config's optimizer, or else the one that it makes itself."""
        if not self.has("optimizer"):
            trainer.create_optimizer()
        elif trainer.optimizer is None:
            assert self.deepspeed is not None
            args = trainer.args
            autos = {key.rpartition(".")[2]: getattr(args, name) for key, name in ARGUMENTS.items()}
            autos["betas"] = args.adam_beta1, args.adam_beta2
            # As under DeepSpeed, this is one group: biases and norms decay too.
            trained = [param for param in trainer.model.parameters() if param.requires_grad]
            trainer.optimizer = deepspeed_optim.make_optimizer(self.deepspeed, trained, autos)

    @contextmanager
    def scheduling(self, trainer: Any) -> Iterator[None]:
        """Inside the block, the Trainer keeps its optimizer and makes the config's scheduler."""

        def create_scheduler(num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
            assert self.deepspeed is not None
            inner = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
            warmup = trainer.args.get_warmup_steps(num_training_steps)
            trainer.lr_scheduler = deepspeed_optim.make_scheduler(
                self.deepspeed, inner, trainer.args.learning_rate, warmup, num_training_steps
            )
            return trainer.lr_scheduler

        methods: dict[str, Any] = {"create_optimizer": lambda *args, **kwargs: trainer.optimizer}
        if self.has("scheduler"):
            methods["create_scheduler"] = create_scheduler
        with patch.multiple(trainer, **methods):
            yield


def _set_precision(args: Any, precision: str) -> None:
    if precision != args.mixed_precision:
        args.mixed_precision = precision
        args.bf16, args.fp16 = precision == "bf16", precision == "fp16"
