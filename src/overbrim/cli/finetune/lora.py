"""Freezes a model and gives it low-rank adapters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from typer import Option

import overbrim
from overbrim.cli.arguments import count_option, option, split_names
from overbrim.errors import InvalidInput

_RANK = 16
NEED_LORA = ("lora_rank", "lora_alpha", "lora_targets", "merge", "quantize")

UseLora = Annotated[bool, Option(help="Train low-rank adapters only.")]
LoraRank = Annotated[int | None, count_option(f"Default: {_RANK}.")]
LoraTargets = Annotated[str | None, option("A,B", "Default: every linear layer.")]
Quantize = Annotated[str | None, option("KIND", "With --lora, the lossy nf4, int8 or fp8.")]


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: int
    alpha: int
    # None for every linear layer but the output.
    targets: tuple[str, ...] | None

    @staticmethod
    def from_options(options: Mapping[str, Any]) -> Lora | None:
        if not options["lora"]:
            for name in (name for name in NEED_LORA if options.get(name) not in (None, False)):
                flag = name.replace("_", "-")
                raise InvalidInput(f"Options such as --{flag} need --lora. Add it.")
            return None
        rank = options["lora_rank"] or _RANK
        targets = split_names("--lora-targets", options["lora_targets"])
        return Lora(rank=rank, alpha=options.get("lora_alpha") or 2 * rank, targets=targets)

    def apply(self, model: Any, device: torch.device) -> Any:
        import peft
        from transformers.pytorch_utils import Conv1D

        names = [f".{name}" for name, _ in model.named_modules()]
        for target in self.targets or ():
            # PEFT complains only if every one of them is wrong.
            if not any(name.endswith(f".{target}") for name in names):
                known = {
                    name.rpartition(".")[2]
                    for name, module in model.named_modules()
                    if isinstance(module, torch.nn.Linear | Conv1D)
                }
                raise InvalidInput(
                    f"--lora-targets names {target!r}, which the model does not have. Its linear "
                    f"layers are: {', '.join(sorted(known))}."
                )
        # Frozen parts, such as a vision tower, see no text. Adapters there would never train.
        frozen = [
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d | torch.nn.Conv3d)
            and not module.weight.requires_grad
        ]
        config = peft.LoraConfig(
            exclude_modules=frozen or None,
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.alpha,
            target_modules=list(self.targets) if self.targets else "all-linear",
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        )
        try:
            with overbrim.lazy_init(), device:
                return peft.get_peft_model(model, config)
        except ValueError as error:
            raise InvalidInput(
                f"LoRA cannot adapt these layers. Name others with --lora-targets. Cause: {error}"
            ) from error
