"""Which models ``finetune`` and ``plan`` take, and which part of each is trained."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from typing import Any

import torch
import transformers

# These do not predict the next token from the earlier ones, though their configs do not say so.
_NOT_CAUSAL = ("xlnet", "xlm", "cpmant", "prophetnet", "diffusion_gemma", "shieldgemma2")
# These fail on text alone, though their signatures do not say so.
_NEED_IMAGES = ("git", "idefics", "kosmos-2", "pi05", "pix2struct", "vision-encoder-decoder")
# The error with which a model insists on being told which of its tokens are text.
_TOKEN_TYPES = re.compile(r"`(\w*token_type_ids)` is required")


def is_multimodal(config: Any) -> bool:
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    has_parts = config.get_text_config() is not config
    return has_parts or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def auto_class(config: Any) -> Any:
    """A multimodal model keeps its class, so that the output can stand in for the source."""
    if is_multimodal(config):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def restrict_to_text(model: Any) -> None:
    """Freeze all of a multimodal model but its language model, and let it train on text alone."""
    if not is_multimodal(model.config):
        return
    model.requires_grad_(False)
    for part in (model.get_decoder(), model.get_output_embeddings()):
        if part is not None:
            part.requires_grad_(True)
    if hasattr(model.base_model, "vqmodel"):  # Chameleon's lies inside its language model.
        model.base_model.vqmodel.requires_grad_(False)
    if required := _TOKEN_TYPES.search(inspect.getsource(sys.modules[type(model).__module__])):
        hook = functools.partial(_mark_as_text, required[1])
        model.base_model.register_forward_pre_hook(hook, with_kwargs=True)


def _mark_as_text(name: str, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get(name) is None and not kwargs.get("use_cache"):
        return args, kwargs | {name: torch.zeros_like(kwargs["input_ids"])}
    return None


def obstacle(config: Any) -> str | None:
    """Return why the model cannot be trained to predict each token of a text, if it cannot."""
    if not _is_causal(config):
        return f"is a {config.model_type} model, and this command takes causal language models only"
    if _needs_images(config):
        return f"is a {config.model_type} model, which cannot run on text alone"
    return None


def _is_causal(config: Any) -> bool:
    """``AutoModelForCausalLM`` alone is no proof.

    It also builds encoders, which see the token to predict, and the decoders of translation
    models, whose loss does not shift the labels.
    """
    text = config.get_text_config()
    if config.is_encoder_decoder or hasattr(text, "decoder_layers"):
        return False
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return False
    if config.model_type in _NOT_CAUSAL or not getattr(text, "is_causal", True):
        return False
    if getattr(text, "attention_type", None) == "block_sparse":  # BigBird's looks ahead.
        return False
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_decoder = getattr(text, "is_decoder", False)
    if (masked or config.model_type == "bert-generation") and not is_decoder:
        return False
    own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    stock = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return own_code or stock or is_multimodal(config)


def _needs_images(config: Any) -> bool:
    if config.model_type in _NEED_IMAGES:
        return True
    if not is_multimodal(config):
        return False
    forward = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].forward
    arguments = inspect.signature(forward).parameters.values()
    named = (each for each in arguments if each.kind is each.POSITIONAL_OR_KEYWORD)
    return bool({e.name for e in named if e.default is e.empty} - {"self", "input_ids"})
