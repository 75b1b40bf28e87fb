"""Builds MODEL without weights, as ``finetune`` would train it, for ``overbrim plan``."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from overbrim.config import Config
from overbrim.errors import InvalidInput
from overbrim.finetune import architectures
from overbrim.finetune.checks import (
    check_model_name,
    read_config,
    unbuildable_config,
)
from overbrim.finetune.lora import Lora
from overbrim.integrations.pretrained_quantized import declared_kind, take_quantization
from overbrim.platform.extras import require


def meta_model(name: str, trusted: bool, lora: Lora | None, config: Config) -> tuple[Any, Config]:
    """Return the model on the meta device, and ``config`` with the quantization of its files."""
    check_model_name(name)
    described = read_config(name, trusted, "Plan it from Python, with overbrim.plan.")
    declared = take_quantization(name, described)
    described.get_text_config().use_cache = False
    try:
        with torch.device("meta"):
            auto = architectures.auto_class(described)
            model = auto.from_config(described, dtype=torch.float32, trust_remote_code=trusted)
    except Exception as error:  # A constructor may raise anything at sizes that do not agree.
        raise unbuildable_config(name, error) from error
    architectures.restrict_to_text(model)
    if declared is not None:
        stored_kind: Any = declared_kind(declared)
        if lora is None or config.quantize not in (None, stored_kind):
            raise InvalidInput(
                f"{name} is quantized already, so only adapters can be trained on it, as it is. "
                "Give --lora, and leave --quantize out."
            )
        config = replace(config, quantize=stored_kind)
    if lora is not None:
        require("peft", "--lora", "finetune")
        model = lora.apply(model, lora.choose_targets(model), torch.device("meta"))
    return model, config
