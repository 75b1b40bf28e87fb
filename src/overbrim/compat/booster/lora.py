"""``enable_lora``: peft's adapters, on a base that may be quantized."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from overbrim.checkpoints.huggingface import has_adapters
from overbrim.compat.wrappers import ModelWrapper
from overbrim.engine import quantizable_ids
from overbrim.errors import InvalidInput, Unsupported

# On the model, so that a copy of it, or another Booster, knows too.
_MARK = "_booster_quantization"


@dataclass
class BnbQuantizationConfig:
    """How ``enable_lora`` stores the frozen matrices of the blocks: ``Config.quantize``.

    ``load_in_4bit`` means NF4, and ``load_in_8bit`` int8. The plugin's precision replaces the two
    dtypes, and the formats have their own scales, whatever ``bnb_4bit_use_double_quant`` and
    ``llm_int8_threshold`` say. ``enable_lora`` refuses "fp4", and modules to leave out that lie in
    the blocks.

        BnbQuantizationConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    """

    load_in_8bit: bool = False
    llm_int8_threshold: float = 6.0
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str | None = None
    bnb_4bit_use_double_quant: bool = False
    bnb_4bit_compute_dtype: Any = "fp16"
    torch_dtype: Any = None
    skip_modules: Sequence[str] | None = None
    keep_in_fp32_modules: Sequence[str] | None = None


def _format(config: BnbQuantizationConfig, model: nn.Module) -> str:
    if not isinstance(config, BnbQuantizationConfig):
        raise InvalidInput(
            "bnb_quantization_config is a colossalai.quantization.BnbQuantizationConfig, not a "
            f"{type(config).__name__}."
        )
    if config.load_in_4bit == config.load_in_8bit:
        raise InvalidInput("Set one of load_in_4bit and load_in_8bit in BnbQuantizationConfig.")
    if config.keep_in_fp32_modules:
        raise Unsupported(
            "keep_in_fp32_modules cannot be honoured. Leave it out: what the model's class "
            "declares stays in fp32."
        )
    quantized = quantizable_ids(model)
    for name, param in model.named_parameters():
        skipped = any(f".{each}." in f".{name}." for each in config.skip_modules or ())
        if skipped and id(param) in quantized:
            raise Unsupported(
                f"skip_modules names {name}, and all frozen matrices in the repeated blocks are "
                "quantized. Leave it out; layers outside the blocks are always skipped."
            )
    if config.load_in_8bit:
        return "int8"
    if config.bnb_4bit_quant_type is None:
        warnings.warn(
            "The base is stored as nf4, where ColossalAI's default was fp4. Set "
            "bnb_4bit_quant_type='nf4' to confirm that.",
            stacklevel=3,
        )
    elif config.bnb_4bit_quant_type != "nf4":
        raise Unsupported(
            f"bnb_4bit_quant_type={config.bnb_4bit_quant_type!r} is not supported. Choose 'nf4'."
        )
    return "nf4"


def enable_lora(
    model: nn.Module,
    pretrained_dir: str | os.PathLike[str] | None = None,
    lora_config: Any = None,
    bnb_quantization_config: BnbQuantizationConfig | None = None,
    quantize: bool = False,
) -> nn.Module:
    """Return a ``PeftModel`` with new adapters, or those in ``pretrained_dir``, for ``boost``.

    ``boost`` stores the frozen base as ``bnb_quantization_config`` says, or with only ``quantize``,
    as NF4. A model that is boosted already raises ``InvalidInput``.
    """
    try:
        import peft
    except ImportError:
        raise Unsupported("enable_lora needs peft: pip install peft") from None
    if isinstance(model, ModelWrapper):
        raise InvalidInput("This model is boosted already. Call enable_lora before boost.")
    if pretrained_dir is None and not isinstance(lora_config, peft.LoraConfig):
        raise InvalidInput(
            "enable_lora needs a peft.LoraConfig as lora_config, or saved adapters' folder as "
            "pretrained_dir."
        )
    quantization = bnb_quantization_config
    if quantize and quantization is None:
        quantization = BnbQuantizationConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    kind = None if quantization is None else _format(quantization, model)
    adapted: nn.Module
    if pretrained_dir is None:
        adapted = peft.get_peft_model(model, lora_config)  # type: ignore[arg-type]
    else:
        adapted = peft.PeftModel.from_pretrained(model, pretrained_dir, is_trainable=True)
    setattr(adapted, _MARK, kind)
    return adapted


def quantization_settings(model: nn.Module) -> dict[str, str]:
    """Return the fields of ``Config`` that ``enable_lora`` asked for."""
    kinds = {vars(module)[_MARK] for module in model.modules() if _MARK in vars(module)}
    if len(kinds) > 1:
        raise Unsupported("The parts of this model are quantized differently. Boost each alone.")
    return {"quantize": kinds.pop()} if any(kinds) else {}


def add_to_optimizer(model: nn.Module, optimizer: Optimizer) -> None:
    """In an optimizer from before ``enable_lora``, each adapter joins its base layer's group."""
    if not any(_MARK in vars(module) for module in model.modules()):
        return
    groups = {id(param): group for group in optimizer.param_groups for param in group["params"]}
    for layer in model.modules():
        # peft's name for the layer that is adapted, and for the one that is trained as a copy.
        base = getattr(layer, "base_layer", None) or getattr(layer, "original_module", None)
        held = [groups[id(p)] for p in (base.parameters() if base else ()) if id(p) in groups]
        for param in layer.parameters() if held else ():
            if param.requires_grad and id(param) not in groups:
                groups[id(param)] = held[0]
                held[0]["params"].append(param)


def base_names(model: nn.Module, keys: Sequence[str]) -> dict[str, str]:
    """Return, for a ``PeftModel``, the name of each of these tensors in its base model."""
    if not (has_adapters(model) and hasattr(model, "get_base_model")):
        return {}
    return {key: key.removeprefix("base_model.model.").replace(".base_layer.", ".") for key in keys}
