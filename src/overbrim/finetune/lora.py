"""Freezes a model and gives it low-rank adapters."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

import overbrim
from overbrim.errors import InvalidInput
from overbrim.finetune.checks import (
    split_names,
)
from overbrim.finetune.lora_targets import adapted_names, choose_targets

DEFAULT_RANK = 16
NEED_LORA = ("lora_rank", "lora_alpha", "lora_targets", "merge", "quantize")


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: int
    alpha: int
    # None for the default.
    targets: tuple[str, ...] | None

    @staticmethod
    def from_options(options: Mapping[str, Any]) -> Lora | None:
        if not options["lora"]:
            for name in (name for name in NEED_LORA if options.get(name) not in (None, False)):
                flag = name.replace("_", "-")
                raise InvalidInput(f"Options such as --{flag} need --lora. Add it.")
            return None
        rank = options["lora_rank"] or DEFAULT_RANK
        targets = split_names("--lora-targets", options["lora_targets"])
        return Lora(rank=rank, alpha=options.get("lora_alpha") or 2 * rank, targets=targets)

    def choose_targets(self, model: Any) -> dict[str, Any]:
        return choose_targets(model, self.targets, self.rank, self.alpha)

    def apply(self, model: Any, targets: Mapping[str, Any], device: torch.device) -> Any:
        import peft
        from transformers.pytorch_utils import Conv1D

        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.alpha,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
            # A copy, since PEFT adds to the patterns.
            **{name: copy.copy(value) for name, value in targets.items() if value},
        )
        if model.config.model_type == "reformer":  # Its blocks' backward starts from their input.
            model.enable_input_require_grads()
        try:
            with overbrim.lazy_init(), device:
                return peft.get_peft_model(model, config)
        except (AttributeError, TypeError, ValueError) as error:
            fix = "Name other layers with --lora-targets" if self.targets else "Leave --lora out"
            raise InvalidInput(
                f"PEFT cannot adapt this {model.config.model_type} model. {fix}. Cause: {error}"
            ) from error

    def describe(self, model: Any) -> str:
        trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
        names = ", ".join(adapted_names(model))
        return f"LoRA of rank {self.rank} trains {trained:,} parameters, on {names}."
